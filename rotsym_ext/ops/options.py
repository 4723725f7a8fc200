"""The ops' options, checked and brought into the one form that the registered ops take."""

import itertools
import math
import numbers
from collections.abc import Iterable
from typing import NamedTuple

MAX_ANGLES = 4096
MAX_STRIDE = 1024
_FLAT_ANGLES = "angles must be a count or a flat sequence of degrees, each of which is applied to every image"

Angles = int | Iterable[float]
Fill = float | str  # a number, or "edge"


class Views(NamedTuple):
    """How images are turned. A `fill` of None reads the nearest pixel."""

    angles: tuple[float, ...]
    flip: bool
    expand: bool
    fill: float | None


class Options(NamedTuple):
    """The fields of `Views`, and then how the network runs on them."""

    angles: tuple[float, ...]
    flip: bool
    expand: bool
    fill: float | None
    bound: int
    strides: tuple[int, ...]
    groups: int
    per_view: bool


def view_count(views: Views | Options) -> int:
    return len(views.angles) * (2 if views.flip else 1)


def whole(name: str, value: object, least: int, most: int = 2**31 - 1) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be a whole number, got {value!r}")
        value = int(value)
    if not least <= value <= most:
        limit = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return value


def _degrees(angles: Angles) -> tuple[float, ...]:
    if isinstance(angles, (int, numbers.Integral)):
        count = whole("the number of angles", angles, 1, MAX_ANGLES)
        return tuple([360 * a / count for a in range(count)])
    if isinstance(angles, (str, bytes)) or not isinstance(angles, Iterable):
        raise TypeError(f"angles must be a count or a sequence of degrees, got {angles!r}")
    if getattr(angles, "ndim", 1) != 1:
        raise ValueError(f"{_FLAT_ANGLES}; got an array of shape {tuple(getattr(angles, 'shape', ()))}")
    listed = list(itertools.islice(angles, MAX_ANGLES + 1))
    if len(listed) > MAX_ANGLES:
        raise ValueError(f"the number of angles must be at most {MAX_ANGLES}, got more")
    for angle in listed:
        if isinstance(angle, (list, tuple)) or getattr(angle, "ndim", 0) > 0:
            raise ValueError(f"{_FLAT_ANGLES}; got {angle!r} as one of them")
    return tuple([float(angle) for angle in listed])


def parse_views(angles: Angles, flip: bool, expand: bool, fill: Fill) -> Views:
    if isinstance(fill, (float, numbers.Real)):
        return Views(_degrees(angles), bool(flip), bool(expand), float(fill))
    if isinstance(fill, str) and fill == "edge":
        return Views(_degrees(angles), bool(flip), bool(expand), None)
    raise ValueError(f'fill must be a number or "edge", got {fill!r}')


def parse_strides(strides: Iterable[int] | None, depth: int) -> tuple[int, ...]:
    if strides is None:
        return (1,) * depth
    if not isinstance(strides, Iterable):
        raise TypeError(f"strides must be a sequence with one stride per layer, got {strides!r}")
    parsed = tuple([whole("a stride", stride, 1, MAX_STRIDE) for stride in strides])
    if len(parsed) != depth:
        raise ValueError(f"expected one stride for each of the {depth} layers, got {len(parsed)}")
    return parsed


def parse_options(
    views: Views, depth: int, bound: int, strides: Iterable[int] | None, groups: int, per_view: bool
) -> Options:
    return Options(
        *views, whole("bound", bound, 0), parse_strides(strides, depth), whole("groups", groups, 1), bool(per_view)
    )


def check_finite(angles: Iterable[float]) -> None:
    for angle in angles:
        if not math.isfinite(angle):
            raise ValueError(f"angles must be finite, got {angle}")
