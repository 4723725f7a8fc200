"""Cut an object out of its field."""

import math

import numpy as np

from .entries import Place, coordinate
from .picture import Picture, UnusableError, check_size
from .resize import border_median, fade

_MARGIN = 1.5  # pixels past the outermost centres: coordinates may count from 1, or from a pixel's corner
_ANY_FIELD = 512  # a side that may be cut from a field however small


def window(size: float) -> int:
    return math.floor(size + 0.5)


def cut(field: Picture, place: Place, size: float) -> Picture:
    """The square of whole pixels that is nearest to `size` around `place`.

    Beyond the field it fades to the median of its own border, so the object stays centred and no edge is drawn.
    """
    channels, height, width = field.samples.shape
    if not (-_MARGIN <= place.x <= width - 1 + _MARGIN and -_MARGIN <= place.y <= height - 1 + _MARGIN):
        raise UnusableError(
            f"x {coordinate(place.x)}, y {coordinate(place.y)} lies outside this {width}×{height} image; "
            "x is the column and y the row, in pixels"
        )
    side = window(size)
    if side > max(2 * max(height, width), _ANY_FIELD):
        raise UnusableError(
            f"size {side} is far larger than this {width}×{height} image; give the side to cut out, not an area"
        )
    check_size(channels, side, side)
    top, left = (
        min(max(math.ceil(centre - side / 2), 1 - side), length - 1)
        for centre, length in ((place.y, height), (place.x, width))
    )
    if field.bottom_up:
        top = height - top - side
    inside = field.samples[:, max(top, 0) : top + side, max(left, 0) : left + side]
    if inside.shape[1:] == (side, side):
        return field._replace(samples=inside)
    ground = border_median(inside)
    square = inside - ground
    for axis, start in ((1, top), (2, left)):
        wanted = np.arange(side) + min(start, 0)
        nearest = wanted.clip(0, inside.shape[axis] - 1)
        weights = fade(np.abs(wanted - nearest), side).astype(np.float32)
        square = square.take(nearest, axis) * (weights[:, None] if axis == 1 else weights)
    return field._replace(samples=square + ground)
