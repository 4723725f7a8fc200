"""Native plans, made once for each combination of shapes and options."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .checks import (
    check_images,
    check_last_map,
    check_shapes,
    check_tensors,
    check_whole_canvas,
    last_map_size,
    split_inputs,
)
from .geometry import canvas_size, view_maps
from .options import Options, Views, layer_options, view_count


@functools.lru_cache(maxsize=64)
def native_views(shape: torch.Size, views: Views) -> tuple[_native.Canvas, list[_native.View]]:
    check_images(shape, views)
    _, channels, height, width = shape
    maps = [_native.View(*row, *col) for row, col in view_maps(height, width, views)]
    if views.fill is None:
        boundary, fills = _native.Boundary.reflect if views.reflect else _native.Boundary.edge, [0.0]
    else:
        boundary, fills = _native.Boundary.constant, list(views.channel_fills) or [views.fill]
    rows, cols = canvas_size(height, width, views)
    return _native.Canvas(channels, height, width, rows, cols, boundary, fills, views.bilinear), maps


@functools.lru_cache(maxsize=256)
def _plan(shapes: tuple[torch.Size, ...], options: Options, dense: bool) -> _native.Plan:
    check_shapes(shapes, options)
    images, weights, _, readout = split_inputs(shapes)
    canvas, views = native_views(images, options.views)
    check_last_map(images[2], images[3], options)
    if dense or options.views.fill is None:  # otherwise the kernels skip the blank canvas
        check_whole_canvas(images[2], images[3], options.views)
    groups = options.groups
    layers = [
        _native.Layer(
            inputs, outputs // groups, size, layer.stride, layer.slope, getattr(_native.Pool, layer.pool or "none")
        )
        for (outputs, inputs, size, _), layer in zip(weights, layer_options(options), strict=True)
    ]
    output = (0, True, _native.Output.maps) if dense else (options.bound, options.per_view, _native.Output.maximum)
    return _native.Plan(canvas, views, layers, groups, readout[0] // groups, *output)


def checked_plan(inputs: Sequence[Tensor], options: Options, dense: bool = False) -> _native.Plan:
    """The plan for the maxima or, if `dense`, for all scores; or an error that says why there is none."""
    check_tensors(inputs)
    return _plan(tuple([tensor.shape for tensor in inputs]), options, dense)


def turned_shape(shape: Sequence[int], views: Views) -> tuple[int, ...]:
    """What `rotate` makes of images of this shape, or an error that says why it cannot."""
    check_images(shape, views)
    batch, channels, height, width = shape
    check_whole_canvas(height, width, views)
    return batch, view_count(views), channels, *canvas_size(height, width, views)


def values_shape(inputs: Sequence[Tensor], options: Options) -> tuple[int, ...]:
    batch, heads = inputs[0].shape[0], inputs[-1].shape[0]
    return (batch, view_count(options.views), heads) if options.per_view else (batch, heads)


def maps_shape(inputs: Sequence[Tensor], options: Options) -> tuple[int, ...]:
    batch, _, height, width = inputs[0].shape
    return batch, view_count(options.views), inputs[-1].shape[0], *last_map_size(height, width, options)


def check_maps_gradient(grad: Tensor, inputs: Sequence[Tensor], options: Options) -> None:
    """The dense backward op's own argument fits the forward call."""
    expected, got = (
        (maps_shape(inputs, options), inputs[0].dtype, inputs[0].device),
        (grad.shape, grad.dtype, grad.device),
    )
    if got != expected:
        raise ValueError(f"expected a gradient like {expected}, got {got}")


def check_winners(grad: Tensor, indices: Tensor, inputs: Sequence[Tensor], options: Options) -> None:
    """The backward op's own arguments fit the forward call."""
    images, shape = inputs[0], values_shape(inputs, options)
    expected = (shape, images.dtype, images.device), ((*shape, 3), torch.int64, images.device)
    got = (grad.shape, grad.dtype, grad.device), (indices.shape, indices.dtype, indices.device)
    if got != expected:
        raise ValueError(f"expected a gradient and indices like {expected}, got {got}")
