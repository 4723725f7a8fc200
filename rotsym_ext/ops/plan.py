"""Native plans, made once for each combination of shapes and options."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .checks import check_bound, check_images, check_shapes, check_tensors, check_whole_canvas, split_inputs
from .geometry import canvas_size, view_maps
from .options import Options, Views, view_count


@functools.lru_cache(maxsize=64)
def native_views(shape: torch.Size, views: Views) -> tuple[_native.Canvas, list[_native.View]]:
    check_images(shape, views)
    _, channels, height, width = shape
    maps = [_native.View(*row, *col) for row, col in view_maps(height, width, views)]
    return _native.Canvas(channels, height, width, *canvas_size(height, width, views), views.fill), maps


@functools.lru_cache(maxsize=256)
def _plan(shapes: tuple[torch.Size, ...], options: Options) -> _native.Plan:
    check_shapes(shapes, options)
    images, weights, _, readout = split_inputs(shapes)
    canvas, views = native_views(images, options.views)
    check_bound(images[2], images[3], options)
    if options.views.fill is None:  # otherwise the kernels skip the blank canvas
        check_whole_canvas(images[2], images[3], options.views)
    groups = options.groups
    layers = [
        _native.Layer(inputs, outputs // groups, size, stride)
        for (outputs, inputs, size, _), stride in zip(weights, options.strides, strict=True)
    ]
    return _native.Plan(canvas, views, layers, groups, readout[0] // groups, options.bound, options.per_view)


def checked_plan(inputs: Sequence[Tensor], options: Options) -> _native.Plan:
    """The plan for a call, or an error that says why there is none."""
    check_tensors(inputs)
    return _plan(tuple([tensor.shape for tensor in inputs]), options)


def turned_shape(shape: Sequence[int], views: Views) -> tuple[int, ...]:
    """What `rotate` makes of images of this shape, or an error that says why it cannot."""
    check_images(shape, views)
    batch, channels, height, width = shape
    check_whole_canvas(height, width, views)
    return batch, view_count(views), channels, *canvas_size(height, width, views)


def values_shape(inputs: Sequence[Tensor], options: Options) -> tuple[int, ...]:
    batch, heads = inputs[0].shape[0], inputs[-1].shape[0]
    return (batch, view_count(options.views), heads) if options.per_view else (batch, heads)


def check_winners(grad: Tensor, indices: Tensor, inputs: Sequence[Tensor], options: Options) -> None:
    """The backward op's own arguments fit the forward call."""
    images, shape = inputs[0], values_shape(inputs, options)
    expected = (shape, images.dtype, images.device), ((*shape, 3), torch.int64, images.device)
    got = (grad.shape, grad.dtype, grad.device), (indices.shape, indices.dtype, indices.device)
    if got != expected:
        raise ValueError(f"expected a gradient and indices like {expected}, got {got}")
