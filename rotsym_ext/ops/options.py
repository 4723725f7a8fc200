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
Fill = float | str | Iterable[float]  # a number, "edge", "reflect", or one number a channel
INTERPOLATIONS = ("nearest", "bilinear")
POOLS = (None, "max", "avg")  # `Options.pools` holds positions in this


class Views(NamedTuple):
    """How images are turned.

    A `fill` of None repeats the image's edge or, with `reflect`, mirrors the image. `channel_fills` override a number.
    """

    angles: tuple[float, ...]
    flip: bool
    expand: bool
    fill: float | None
    bilinear: bool = False
    reflect: bool = False
    channel_fills: tuple[float, ...] = ()


class Options(NamedTuple):
    """The views, and how the network runs on them. Empty `slopes` stand for ReLUs, and empty `pools` for none."""

    views: Views
    bound: int
    strides: tuple[int, ...]
    groups: int
    per_view: bool
    slopes: tuple[float, ...] = ()
    pools: tuple[int, ...] = ()


class LayerOptions(NamedTuple):
    stride: int
    slope: float
    pool: str | None


def layer_options(options: Options) -> list[LayerOptions]:
    depth = len(options.strides)
    slopes, pools = options.slopes or (0.0,) * depth, options.pools or (0,) * depth
    return [LayerOptions(options.strides[r], slopes[r], POOLS[pools[r]]) for r in range(depth)]


# The registered ops take each field as an argument. Exported programs hold those by position, so a new field goes last
# in `_ARGUMENTS`, and has a default.
_ARGUMENTS = (
    *("angles", "flip", "expand", "fill", "bound", "strides", "groups", "per_view"),
    *("bilinear", "reflect", "channel_fills", "slopes", "pools"),
)
_SCHEMA_TYPES = {
    bool: "bool",
    int: "int",
    float | None: "float?",
    tuple[int, ...]: "int[]",
    tuple[float, ...]: "float[]",
}
_FIELDS = (*Views._fields, *Options._fields[1:])
_FIELD_OF_ARGUMENT = tuple(map(_FIELDS.index, _ARGUMENTS))
_DEFAULTS = {**Views._field_defaults, **Options._field_defaults}


def schema(kind: type[Views | Options]) -> str:
    """The fields, as arguments in an op's schema."""
    hints = {**Views.__annotations__, **kind.__annotations__}
    defaults = {name: f"={[] if value == () else value}" for name, value in _DEFAULTS.items()}
    return ", ".join(
        f"{_SCHEMA_TYPES[hints[name]]} {name}{defaults.get(name, '')}" for name in _ARGUMENTS if name in hints
    )


def as_arguments(options: Options) -> tuple[Any, ...]:
    fields = (*options.views, *options[1:])
    return tuple([fields[position] for position in _FIELD_OF_ARGUMENT])


def as_views(arguments: Sequence[Any]) -> Views:
    return Views(*_hashable(arguments))


def as_options(arguments: Sequence[Any]) -> Options:
    """The inverse of `as_arguments`. The dispatcher leaves out last arguments that have their defaults."""
    given = dict(_DEFAULTS)
    given.update(zip(_ARGUMENTS, _hashable(arguments), strict=False))
    fields, count = [given[name] for name in _FIELDS], len(Views._fields)
    return Options(Views(*fields[:count]), *fields[count:])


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


def parse_views(
    angles: Angles = 8, flip: bool = False, expand: bool = True, fill: Fill = 0.0, interpolation: str = "nearest"
) -> Views:
    if interpolation not in INTERPOLATIONS:
        raise ValueError(f'interpolation must be "nearest" or "bilinear", got {interpolation!r}')
    turns, bilinear = (_degrees(angles), bool(flip), bool(expand)), interpolation == "bilinear"
    if isinstance(fill, (float, numbers.Real)):
        return Views(*turns, float(fill), bilinear)
    if isinstance(fill, str) and fill in ("edge", "reflect"):
        return Views(*turns, None, bilinear, fill == "reflect")
    if hasattr(fill, "tolist"):  # an array, such as the channels' means
        return parse_views(*turns, fill.tolist(), interpolation)
    if isinstance(fill, (list, tuple)) and fill and all(isinstance(one, (float, numbers.Real)) for one in fill):
        return Views(*turns, 0.0, bilinear, False, tuple([float(one) for one in fill]))
    raise ValueError(f'fill must be a number, one number for each channel, "edge" or "reflect", got {fill!r}')


def _per_layer(name: str, entries: Any, depth: int) -> list[Any]:
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise TypeError(f"{name}s must be a sequence with one {name} per layer, got {entries!r}")
    listed = list(entries)
    if len(listed) != depth:
        raise ValueError(f"expected one {name} for each of the {depth} layers, got {len(listed)}")
    return listed


def parse_strides(strides: Iterable[int] | None, depth: int) -> tuple[int, ...]:
    if strides is None:
        return (1,) * depth
    return tuple([whole_number("a stride", stride, 1, MAX_STRIDE) for stride in _per_layer("stride", strides, depth)])


def parse_slope(slope: float) -> float:
    if not isinstance(slope, (float, numbers.Real)):
        raise TypeError(f"a slope must be a number, got {slope!r}")
    if not 0 <= slope <= 1:
        raise ValueError(f"a slope must be from 0 (ReLU) to 1 (no activation), got {slope}")
    return float(slope)


def parse_slopes(slopes: Iterable[float] | None, depth: int) -> tuple[float, ...]:
    return () if slopes is None else tuple([parse_slope(slope) for slope in _per_layer("slope", slopes, depth)])


def parse_pools(pools: Iterable[str | None] | None, depth: int) -> tuple[int, ...]:
    listed = [] if pools is None else _per_layer("pool", pools, depth)
    for pool in listed:
        if pool not in POOLS:
            raise ValueError(f'a pool must be None, "max" or "avg", got {pool!r}')
    return tuple([POOLS.index(pool) for pool in listed])


def parse_options(
    depth: int,
    bound: int = 0,
    strides: Iterable[int] | None = None,
    groups: int = 1,
    per_view: bool = False,
    slopes: Iterable[float] | None = None,
    pools: Iterable[str | None] | None = None,
    **views: Any,
) -> Options:
    """From the keywords of `rotate_conv_max`, for a network of `depth` layers."""
    return Options(
        parse_views(**views),
        whole_number("bound", bound, 0),
        parse_strides(strides, depth),
        whole_number("groups", groups, 1),
        bool(per_view),
        parse_slopes(slopes, depth),
        parse_pools(pools, depth),
    )


def check_finite(angles: Iterable[float]) -> None:
    for angle in angles:
        if not math.isfinite(angle):
            raise ValueError(f"angles must be finite, got {angle}")
