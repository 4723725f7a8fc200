"""Fit images of any shape into one square."""

import functools
import math
from typing import NamedTuple

import numpy as np

_STRIP_VALUES = 2**19  # a strip of an image stays in the cache while it is converted and filtered
_BLOCK_LENGTH = 2**13  # longer axes have their taps in several blocks, each without its rows of zeros
_BLOCK_TARGETS, _DENSE_SIDE = 32, 64  # so do larger squares, with about this many of their pixels in a block
_FADE = 1 / 16  # of a square's side, over which an image's edge passes into the ground


class _Block(NamedTuple):
    """Part of a banded matrix: the taps by which some pixels of an axis reach some pixels of the square."""

    targets: slice
    sources: slice
    taps: np.ndarray


def fit_square(pixels: np.ndarray, side: int, span: float | None = None) -> np.ndarray:
    """Scale (C, H, W) until its longer side is `side`, and centre it on a square of its border's median.

    The result is float32, and no copy of the whole image is made on the way. Centring is exact to a fraction of a
    pixel, so the result commutes with quarter turns and mirrors. Resizing and then padding by whole pixels would not.

    With a `span`, that many pixels make the side, and the image's edge fades into the ground around it.
    """
    channels, height, width = pixels.shape
    longest = span or max(height, width)
    if height == width == side == longest:
        return pixels.astype(np.float32, order="C")
    channel_step, row_step, column_step = map(abs, pixels.strides)
    if row_step < column_step:  # strips follow the order in memory
        return fit_square(pixels.swapaxes(1, 2), side, span).swapaxes(1, 2).copy()
    ground = border_median(pixels)
    order = (1, 2, 0) if channel_step < column_step else (1, 0, 2)
    rows = pixels.transpose(order)
    # Filtering only the differences from the ground keeps a plain image exactly plain.
    ground_row = np.broadcast_to(ground, pixels.shape).transpose(order)[0].copy()
    down, across = (_taps(length, side, longest, span is not None) for length in (height, width))
    top, bottom = down[0].targets.start, down[-1].targets.stop  # the other rows of the square are ground
    count = max(_STRIP_VALUES // ground_row.size, 1)
    shrunk = np.zeros((bottom - top, ground_row.size), dtype=np.float32)
    for targets, sources, taps in down:
        block, sums = rows[sources], shrunk[targets.start - top : targets.stop - top]
        for start in range(0, len(block), count):
            strip = block[start : start + count].astype(np.float32, order="C")
            strip -= ground_row
            reach = _reach(taps[:, start : start + count]) if len(block) > count else slice(None)
            sums[reach] += taps[reach, start : start + count] @ strip.reshape(len(strip), -1)
    planes = shrunk.reshape(-1, *ground_row.shape).transpose(np.argsort(order)).reshape(-1, width)
    square = np.zeros((channels, side, side), dtype=np.float32)
    for targets, sources, taps in across:
        square[:, top:bottom, targets] += (planes[:, sources] @ taps.T).reshape(channels, bottom - top, -1)
    square += ground
    return square


def border_median(pixels: np.ndarray) -> np.ndarray:
    """float32 (C, 1, 1)."""
    border = np.concatenate([pixels[:, 0], pixels[:, -1], pixels[..., 0], pixels[..., -1]], axis=1, dtype=np.float32)
    return np.median(border, axis=1, overwrite_input=True)[:, None, None]


def fade(distance: np.ndarray, side: float) -> np.ndarray:
    """The weight of an image's edge against the ground, at a distance outside the image, on a square of this side."""
    return np.clip(1 - distance / max(_FADE * side, 2), 0, 1)


def source_position(position: float, side: int, length: int, longest: float) -> float:
    """Where a row or column of the square lies along an axis of `length` pixels in the image that was fitted.

    `longest` is the number of the image's pixels that the square's side covers.
    """
    return (position - (side - 1) / 2) * (longest / side) + (length - 1) / 2


def square_position(position: np.ndarray, side: int, length: int, longest: float) -> np.ndarray:
    """The inverse of `source_position`."""
    return (position - (length - 1) / 2) * (side / longest) + (side - 1) / 2


def _reach(taps: np.ndarray) -> slice:
    """The rows from the first to the last that is not zero."""
    reached = np.flatnonzero(taps.any(axis=1))
    return slice(reached[0], reached[-1] + 1) if len(reached) else slice(0)


@functools.lru_cache(maxsize=16)
def _taps(length: int, side: int, longest: float, faded: bool) -> list[_Block]:
    """An anti-aliasing triangle filter, (side, length). Each row sums to the share of it that the image covers."""
    step = longest / side
    radius = max(step, 1)
    centres = (np.arange(side) - (side - 1) / 2) * step
    covered = np.clip((length / 2 - np.abs(centres)) / step + 0.5, 0, 1)
    if faded:
        edge = centres.clip(-(length - 1) / 2, (length - 1) / 2)
        centres, covered = edge, fade(np.abs(centres - edge) / step, side)
    blocks, totals = [], np.zeros(side)
    count = _BLOCK_LENGTH if side <= _DENSE_SIDE else min(math.ceil(_BLOCK_TARGETS * radius), _BLOCK_LENGTH)
    for start in range(0, length, count):
        sources = np.arange(start, min(start + count, length)) - (length - 1) / 2
        targets = _reach(((sources[0] - radius < centres) & (centres < sources[-1] + radius))[:, None])
        taps = np.abs((sources / radius).astype(np.float32) - (centres[targets, None] / radius).astype(np.float32))
        taps = np.maximum(1 - taps, 0)
        totals[targets] += taps.sum(axis=1)
        blocks.append(_Block(targets, slice(start, start + len(sources)), taps))
    scales = (covered / np.maximum(totals, 1e-9)).astype(np.float32)
    for targets, _, taps in blocks:
        taps *= scales[targets, None]
    return blocks
