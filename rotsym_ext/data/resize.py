"""Fit images of any shape into one square."""

import functools

import numpy as np

_STRIP_VALUES = 2**19  # a strip of an image stays in the cache while it is converted and filtered


def fit_square(pixels: np.ndarray, side: int) -> np.ndarray:
    """Scale (C, H, W) until its longer side is `side`, and centre it on a square of its border's median.

    The result is float32, and no copy of the whole image is made on the way. Centring is exact to a fraction of a
    pixel, so the result commutes with quarter turns and mirrors. Resizing and then padding by whole pixels would not.
    """
    channels, height, width = pixels.shape
    if height == width == side:
        return pixels.astype(np.float32, order="C")
    channel_step, row_step, column_step = map(abs, pixels.strides)
    if row_step < column_step:  # strips follow the order in memory
        return fit_square(pixels.swapaxes(1, 2), side).swapaxes(1, 2).copy()
    border = np.concatenate([pixels[:, 0], pixels[:, -1], pixels[..., 0], pixels[..., -1]], axis=1, dtype=np.float32)
    ground = np.median(border, axis=1)[:, None, None]
    order = (1, 2, 0) if channel_step < column_step else (1, 0, 2)
    rows = pixels.transpose(order)
    # Filtering only the differences from the ground keeps a plain image exactly plain.
    ground_row = np.broadcast_to(ground, pixels.shape).transpose(order)[0].copy()
    taps, count = _taps(height, side, max(height, width)), max(_STRIP_VALUES // ground_row.size, 1)
    shrunk = np.zeros((side, ground_row.size), dtype=np.float32)
    for start in range(0, height, count):
        strip = rows[start : start + count].astype(np.float32, order="C")
        strip -= ground_row
        reached = np.flatnonzero(taps[:, start : start + count].any(axis=1))
        reach = slice(reached[0], reached[-1] + 1)
        shrunk[reach] += taps[reach, start : start + count] @ strip.reshape(len(strip), -1)
    planes = shrunk.reshape(side, *ground_row.shape).transpose(np.argsort(order)).reshape(-1, width)
    return (planes @ _taps(width, side, max(height, width)).T).reshape(channels, side, side) + ground


def source_position(position: float, side: int, length: int, longest: int) -> float:
    """Where a row or column of the square lies along an axis of `length` pixels in the image that was fitted."""
    return (position - (side - 1) / 2) * (longest / side) + (length - 1) / 2


def square_position(position: np.ndarray, side: int, length: int, longest: int) -> np.ndarray:
    """The inverse of `source_position`."""
    return (position - (length - 1) / 2) * (side / longest) + (side - 1) / 2


@functools.lru_cache(maxsize=4)
def _taps(length: int, side: int, longest: int) -> np.ndarray:
    """(side, length): an anti-aliasing triangle filter. Each row sums to the share of it that the image covers."""
    step = longest / side
    centres = (np.arange(side, dtype=np.float32) - (side - 1) / 2) * step
    sources = np.arange(length, dtype=np.float32) - (length - 1) / 2
    taps = np.maximum(1 - np.abs(sources - centres[:, None]) / max(step, 1), 0)
    covered = np.clip((length / 2 - np.abs(centres)) / step + 0.5, 0, 1)
    return taps * (covered / np.maximum(taps.sum(axis=1), 1e-9))[:, None]
