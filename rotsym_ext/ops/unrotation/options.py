"""What `unrotate` accepts. Nothing reaches native code without passing these checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...arguments import whole_number
from ..checks import DTYPES, check_images, check_whole_canvas
from ..geometry import canvas_size
from ..options import Angles, Views, as_views, parse_views, view_count


class Unrotation(NamedTuple):
    """How maps are turned back. They may be a chunk of the views, from the view `first` on."""

    views: Views
    reduce: str | None
    first: int = 0


def as_fields(options: Unrotation) -> tuple[Any, ...]:
    """The last arguments of the registered ops."""
    return options.reduce, options.first, *options.views


def as_unrotation(fields: Sequence[Any]) -> Unrotation:
    return Unrotation(as_views(fields[2:]), *fields[:2])


def parse_unrotation(
    angles: Angles = 8,
    flip: bool = False,
    expand: bool = True,
    interpolation: str = "bilinear",
    reduce: str | None = "mean",
) -> Unrotation:
    _check_reduce(reduce)
    return Unrotation(parse_views(angles, flip, expand, "edge", interpolation), reduce)


def _check_reduce(reduce: object) -> None:
    if reduce is not None and reduce not in ("mean", "max"):
        raise ValueError(f'reduce must be "mean", "max" or None, got {reduce!r}')


def parse_size(size: Any) -> tuple[int, int]:
    """Sides may be symbolic, or the tensors that a trace makes of them, so `unrotated_shape` checks their range."""
    if not isinstance(size, Sequence) or isinstance(size, str) or len(size) != 2:
        raise ValueError(f"size must be the images' (height, width), such as images.shape[-2:], got {size!r}")
    height, width = [
        side if type(side) in (int, torch.SymInt, Tensor) else whole_number("a side of size", side, 1) for side in size
    ]
    return height, width


def check_all_views(maps: Tensor, views: Views) -> None:
    if not isinstance(maps, Tensor):
        raise TypeError(f"maps must be a tensor, got {type(maps).__name__}")
    count = view_count(views)
    if maps.ndim != 5:
        hint = f"; for a batch of flattened views use maps.unflatten(0, (-1, {count}))" if maps.ndim == 4 else ""
        raise ValueError(f"maps must have shape (N, V, K, rows, cols), got {tuple(maps.shape)}{hint}")
    if maps.shape[1] != count:
        raise ValueError(
            f"maps of shape {tuple(maps.shape)} hold {maps.shape[1]} views, but angles and flip give {count}"
        )


def check_dtype(maps: Tensor) -> None:
    if maps.dtype not in DTYPES:
        raise TypeError(
            f"maps must be floating point (16, 32 or 64 bits), got {maps.dtype}; convert them with .float()"
        )


def unrotated_shape(shape: Sequence[int], height: int, width: int, options: Unrotation) -> tuple[int, ...]:
    """What `unrotate` makes of maps of this shape, or an error that says why it cannot."""
    views, first = options.views, options.first
    _check_reduce(options.reduce)
    if views.fill is not None or views.reflect:
        raise ValueError("unrotate repeats the canvas's edge, and takes no fill")
    if len(shape) != 5 or not 0 <= first < first + shape[1] <= view_count(views):
        raise ValueError(f"maps of shape {tuple(shape)} are no chunk of {view_count(views)} views from view {first} on")
    batch, count, channels, rows, cols = shape
    if channels == 0:
        raise ValueError(f"maps must have at least one channel, got shape {tuple(shape)}")
    if height < 1 or width < 1:
        raise ValueError(f"each side of size must be at least 1, got ({height}, {width})")
    check_images((batch, channels, height, width), views)
    check_whole_canvas(height, width, views)
    canvas = canvas_size(height, width, views)
    # Symbolic sizes are left to the kernels, which see the real ones: a guard would limit exported programs.
    known = all(isinstance(side, int) for side in (rows, cols, *canvas))
    if known and rows * cols >= 2**31:
        raise ValueError(f"maps must have fewer than 2³¹ pixels, got {rows}×{cols}")
    if known and (rows, cols) != canvas:
        raise ValueError(
            f"maps are {rows}×{cols}, but a {height}×{width} image turns on a canvas of {canvas[0]}×{canvas[1]} with "
            f"expand={views.expand}. Pass the options that made the views, and resize maps that a stride has shrunk"
        )
    return (batch, count, channels, height, width) if options.reduce is None else (batch, channels, height, width)


def winners_shape(results: Sequence[int], options: Unrotation) -> tuple[int, ...]:
    return tuple(results) if options.reduce == "max" else (results[0], 0)


def maps_shape(results: Sequence[int], count: int, options: Unrotation) -> tuple[int, ...]:
    """The inverse of `unrotated_shape`, for a chunk of `count` views."""
    return results[0], count, results[-3], *canvas_size(results[-2], results[-1], options.views)


def check_gradient(grad: Tensor, winners: Tensor, count: int, options: Unrotation) -> None:
    """The backward op's arguments fit a forward call."""
    check_dtype(grad)
    if grad.ndim < 4:
        raise ValueError(f"expected a gradient of 4 or 5 dimensions, got shape {tuple(grad.shape)}")
    shape = unrotated_shape(maps_shape(grad.shape, count, options), grad.shape[-2], grad.shape[-1], options)
    expected = shape, winners_shape(shape, options), torch.int32, grad.device
    if (got := (grad.shape, winners.shape, winners.dtype, winners.device)) != expected:
        raise ValueError(f"expected a gradient and winners like {expected}, got {got}")
