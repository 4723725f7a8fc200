"""Bring one training set to one scale of values, or say which of its images are on another."""

import math
from collections.abc import Sequence

import numpy as np

from .value_range import Encoding, Extremes, ValueRange

# A set is on two scales if its peaks fall into two clusters with this gap, which their backgrounds show too, and with
# medians this far apart.
_GAP, _APART = 3.0, 8.0
# Unless they are this far apart, a cluster may be a few odd images, or dark frames, whose contrast is fainter still.
_CERTAIN, _FEW, _FLATTER = 100.0, 2, 5.0


def unify_scales(images: np.ndarray, rows: dict[Encoding, np.ndarray], names: Sequence[str]) -> ValueRange:
    """Bring the `rows` of each encoding, in place, to the scale of the commonest one."""
    extremes = Extremes.in_batches(images)
    usual, *others = sorted(rows, key=lambda encoding: -len(rows[encoding]))
    reference = ValueRange.of(extremes.at(rows[usual]), usual)
    for encoding in others:
        part = rows[encoding]
        middle = part[np.argsort(extremes.peak[part])[[len(part) // 2]]]
        (factor,) = reference.factors(extremes.at(middle), encoding).tolist()
        if np.isnan(factor):
            raise _mixture(extremes, names, part, encoding, rows[usual], usual)
        for array in (images, *extremes):
            array[part] *= factor
    check_one_scale(images, extremes, usual, names)
    return ValueRange.of(extremes, usual)


def check_one_scale(images: np.ndarray, extremes: Extremes, encoding: Encoding, names: Sequence[str]) -> None:
    """Refuse a set of which one part is the other times a large factor: in its peaks, contrast and background alike.

    A class of dim objects has the background of the others, and a dark frame lacks their contrast.
    """
    rows = np.flatnonzero(extremes.low < extremes.high)
    peaks = extremes.peak
    if len(rows) < 2 or encoding.is_8_bit or (encoding.full is None and peaks.max() <= 1.5):
        return  # the type gives the scale, or all are fractions
    rows = rows[np.argsort(peaks[rows])]
    steps = peaks[rows[1:]] / peaks[rows[:-1]]
    for cut in np.flatnonzero(steps >= _GAP) + 1:
        parts = rows[:cut], rows[cut:]
        dim, bright = (np.median([_magnitudes(images, extremes, row) for row in _sample(part)], 0) for part in parts)
        peak, contrast, background = bright / dim
        odd, usual = sorted(parts, key=len)
        explained = peak < _CERTAIN and (len(odd) <= _FEW or contrast >= _FLATTER * peak)
        if peak >= _APART and background >= _GAP and not explained:
            raise _mixture(extremes, names, odd, encoding, usual, encoding)


def _mixture(
    extremes: Extremes, names: Sequence[str], odd: np.ndarray, given: Encoding, usual: np.ndarray, encoding: Encoding
) -> ValueError:
    name = names[odd.min()] + (f" (and {len(odd) - 1:,} more)" if len(odd) > 1 else "")
    others = f"{len(usual):,} images such as {names[usual.min()]}"
    return ValueRange.of(extremes.at(usual), encoding).refusal(name, extremes.at(odd), given, others)


def _magnitudes(images: np.ndarray, extremes: Extremes, row: int) -> tuple[float, float, float]:
    sizes = np.abs(images[row], dtype=np.float64)
    low, high = extremes.low[row], extremes.high[row]
    return max(-low, high), high - low, float(np.quantile(sizes[sizes > 0], 0.1))


def _sample(rows: np.ndarray) -> np.ndarray:
    return rows[:: math.ceil(len(rows) / 32)]
