"""Find missing pixels, and fill them from their surroundings."""

import numpy as np

_SWEEPS = 4  # of relaxation, on each level of the pyramid
# Programs write the lowest or highest number of a float type, to five digits or more, where they have no value.
_FLOAT32_LIMIT = (3.4028e38, 3.4029e38)
_FLOAT64_LIMIT = 1.7976e308


def fits_float32(values: np.ndarray) -> bool:
    """Whether every value is finite in float32. No copy is made."""
    return _within(values, float(np.finfo(np.float32).max))


def fill_missing(samples: np.ndarray, missing: np.ndarray | None = None) -> np.ndarray:
    """Fill the missing pixels of (C, H, W) smoothly from the others of their channel, in a float32 copy.

    Missing are NaN, infinities, the limits of float32 and float64, and where `missing`, (H, W) or (C, H, W), is true.
    If there are none, `samples` itself is returned. The fill stays within the range of the measured pixels, and
    commutes with quarter turns and mirrors. Raises ValueError if a channel has no measured pixel.
    """
    if not _within(samples, _FLOAT32_LIMIT[0]):
        missing = _markers(samples) if missing is None else _markers(samples) | missing
    if missing is None or not missing.any():
        return samples
    missing = np.broadcast_to(missing, samples.shape)
    empty = missing.all(axis=(1, 2))
    if empty.any():
        part = "the image" if empty.all() else f"channel {empty.argmax() + 1}"
        raise ValueError(
            f"has NaN, infinite, masked or no-data values throughout: {part} has nothing but missing pixels"
        )
    filled = np.zeros(samples.shape, np.float32)
    for plane, stored, holes in zip(filled, samples, missing, strict=True):
        with np.errstate(over="ignore"):
            np.copyto(plane, stored, casting="unsafe", where=~holes)
        if not fits_float32(plane):
            raise ValueError("has values too large for float32")
        if holes.any():
            _inpaint(plane, (~holes).astype(np.float32))
    return filled


def _within(values: np.ndarray, limit: float) -> bool:
    return values.dtype.kind != "f" or (-limit <= float(values.min()) and float(values.max()) <= limit)


def _markers(samples: np.ndarray) -> np.ndarray:
    markers = ~np.isfinite(samples)
    if samples.itemsize >= 4:
        size = np.abs(samples)
        markers |= (size >= _FLOAT32_LIMIT[0]) & (size <= np.array([_FLOAT32_LIMIT[1]]))
        markers |= size >= np.array([_FLOAT64_LIMIT])
    return markers


def _inpaint(plane: np.ndarray, weights: np.ndarray) -> None:
    """Approximate the harmonic fill of the pixels of zero weight, in place, by one coarse-to-fine multigrid pass."""
    holes = weights == 0
    if not holes.any():
        return
    coarse_weights = _restrict(_restrict(weights).T).T
    coarse = _restrict(_restrict(plane * weights).T).T
    np.divide(coarse, coarse_weights, out=coarse, where=coarse_weights > 0)
    _inpaint(coarse, coarse_weights)
    height, width = plane.shape
    np.copyto(plane, _prolong(_prolong(coarse.T, width).T, height), where=holes)
    for _ in range(_SWEEPS):
        np.copyto(plane, _smooth(_smooth(plane).T).T, where=holes)


def _restrict(fine: np.ndarray) -> np.ndarray:
    """Halve the rows. Coarse rows lie between pairs, or on every other row of an odd number: symmetric either way."""
    if len(fine) % 2 == 0:
        return fine[::2] / 2 + fine[1::2] / 2
    if len(fine) == 1:
        return fine.copy()
    coarse, between = fine[::2] / 2, fine[1::2] / 4
    coarse[:-1] += between
    coarse[1:] += between
    return coarse


def _prolong(coarse: np.ndarray, rows: int) -> np.ndarray:
    """Interpolate linearly from the rows that `_restrict` gave."""
    fine = np.empty_like(coarse, shape=(rows, coarse.shape[1]))
    if rows % 2:
        fine[::2] = coarse
        fine[1::2] = coarse[:-1] / 2 + coarse[1:] / 2
    else:
        fine[0], fine[-1] = coarse[0], coarse[-1]
        fine[1:-1:2] = 0.75 * coarse[:-1] + 0.25 * coarse[1:]
        fine[2::2] = 0.25 * coarse[:-1] + 0.75 * coarse[1:]
    return fine


def _smooth(plane: np.ndarray) -> np.ndarray:
    """The filter (1, 2, 1) / 4 down the rows, with the edge repeated."""
    quarter = plane / 4
    smooth = plane / 2
    smooth[1:] += quarter[:-1]
    smooth[:-1] += quarter[1:]
    smooth[0] += quarter[0]
    smooth[-1] += quarter[-1]
    return smooth
