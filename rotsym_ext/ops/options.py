"""The ops' options, checked and brought into the one form that the registered ops take."""

import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..arguments import whole_number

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
    """The views, and how the network runs on them."""

    views: Views
    bound: int
    strides: tuple[int, ...]
    groups: int
    per_view: bool


# The registered ops take each field as an argument. A new one needs a default there, for programs exported without it.
_SCHEMA_TYPES = {
    bool: "bool",
    int: "int",
    float | None: "float?",
    tuple[int, ...]: "int[]",
    tuple[float, ...]: "float[]",
}


def schema(kind: type[Views | Options]) -> str:
    """The fields, as arguments in an op's schema."""
    fields = kind.__annotations__.items()
    return ", ".join(schema(Views) if hint is Views else f"{_SCHEMA_TYPES[hint]} {name}" for name, hint in fields)


def as_arguments(options: Options) -> tuple[Any, ...]:
    return (*options.views, *options[1:])


def as_views(arguments: Sequence[Any]) -> Views:
    return Views(*_hashable(arguments))


def as_options(arguments: Sequence[Any]) -> Options:
    """The inverse of `as_arguments`."""
    count = len(Views._fields)
    return Options(as_views(arguments[:count]), *_hashable(arguments[count:]))


def _hashable(arguments: Sequence[Any]) -> list[Any]:
    return [tuple(argument) if isinstance(argument, list) else argument for argument in arguments]


def view_count(views: Views) -> int:
    return len(views.angles) * (2 if views.flip else 1)


def _degrees(angles: Angles) -> tuple[float, ...]:
    if isinstance(angles, (int, numbers.Integral)):
        count = whole_number("the number of angles", angles, 1, MAX_ANGLES)
        return tuple([360 * a / count for a in range(count)])
    if isinstance(angles, (str, bytes)) or not isinstance(angles, Iterable):
        raise TypeError(f"angles must be a count or a sequence of degrees, got {angles!r}")
    if getattr(angles, "ndim", 1) != 1:
        raise ValueError(f"{_FLAT_ANGLES}; got an array of shape {tuple(getattr(angles, 'shape', ()))}")
    listed = list(itertools.islice(angles, MAX_ANGLES + 1))
    if len(listed) > MAX_ANGLES:
        raise ValueError(f"the number of angles must be at most {MAX_ANGLES}, got more")
    for angle in listed:
        if isinstance(angle, (int, float)):  # the compiler's symbolic numbers too, which have no `ndim` to ask for
            continue
        if isinstance(angle, (list, tuple)) or getattr(angle, "ndim", 0) > 0:
            raise ValueError(f"{_FLAT_ANGLES}; got {angle!r} as one of them")
    return tuple([float(angle) for angle in listed])


def parse_views(angles: Angles = 8, flip: bool = False, expand: bool = True, fill: Fill = 0.0) -> Views:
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
    parsed = tuple([whole_number("a stride", stride, 1, MAX_STRIDE) for stride in strides])
    if len(parsed) != depth:
        raise ValueError(f"expected one stride for each of the {depth} layers, got {len(parsed)}")
    return parsed


def parse_options(
    depth: int,
    bound: int = 0,
    strides: Iterable[int] | None = None,
    groups: int = 1,
    per_view: bool = False,
    **views: Any,
) -> Options:
    """From the keywords of `rotate_conv_max`, for a network of `depth` layers."""
    return Options(
        parse_views(**views),
        whole_number("bound", bound, 0),
        parse_strides(strides, depth),
        whole_number("groups", groups, 1),
        bool(per_view),
    )


def check_finite(angles: Iterable[float]) -> None:
    for angle in angles:
        if not math.isfinite(angle):
            raise ValueError(f"angles must be finite, got {angle}")
