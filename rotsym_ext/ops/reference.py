"""The ops in plain PyTorch: their definition, and their path on devices without kernels and in ONNX."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import (
    check_images,
    check_last_map,
    check_shapes,
    check_tensors,
    check_whole_canvas,
    join_inputs,
    split_inputs,
)
from .geometry import sample
from .options import Angles, LayerOptions, Options, Views, layer_options, parse_options, parse_views
from .unrotation.reference import unrotate as unrotate


class Maxima(NamedTuple):
    """Each head's highest score, and its (view, row, column) in the last map."""

    values: Tensor
    indices: Tensor


def turn(images: Tensor, views: Views) -> Tensor:
    """(N, V, C, rows, cols)"""
    check_images(images.shape, views)
    height, width = int(images.shape[2]), int(images.shape[3])
    check_whole_canvas(height, width, views)
    return sample(images, views)


def activate(maps: Tensor, layer: LayerOptions) -> Tensor:
    if layer.slope == 1:
        return maps
    return F.leaky_relu(maps, layer.slope) if layer.slope else maps.relu()


def pool(maps: Tensor, layer: LayerOptions) -> Tensor:
    if layer.pool is None:
        return maps
    return F.max_pool2d(maps, 2) if layer.pool == "max" else F.avg_pool2d(maps, 2)


def run_layer(maps: Tensor, weight: Tensor, bias: Tensor, layer: LayerOptions, groups: int) -> Tensor:
    size = weight.shape[-1]
    maps = F.conv2d(F.pad(maps, ((size - 1) // 2, size // 2) * 2), weight, bias, layer.stride, groups=groups)
    return pool(activate(maps, layer), layer)


def scores(inputs: Sequence[Tensor], options: Options) -> Tensor:
    """(N, V, groups * heads, rows, cols)"""
    check_tensors(inputs)
    check_shapes([tensor.shape for tensor in inputs], options)
    images, weights, biases, readout = split_inputs(inputs)
    check_last_map(images.shape[2], images.shape[3], options)
    views = turn(images, options.views)
    maps = views.flatten(0, 1)
    for r, (weight, bias, layer) in enumerate(zip(weights, biases, layer_options(options), strict=True)):
        maps = run_layer(maps, weight, bias, layer, options.groups if r else 1)
    return F.conv2d(maps, readout[:, :, None, None], groups=options.groups).unflatten(0, views.shape[:2])


def maxima(inputs: Sequence[Tensor], options: Options) -> Maxima:
    return maxima_of(scores(inputs, options), options)


def maxima_of(maps: Tensor, options: Options) -> Maxima:
    bound = options.bound
    rows, cols = maps.shape[3] - 2 * bound, maps.shape[4] - 2 * bound
    values, position = maps[..., bound : bound + rows, bound : bound + cols].flatten(3).max(3)
    if options.per_view:
        view = torch.arange(maps.shape[1], device=maps.device)[:, None].expand_as(position)
    else:
        values, view = values.max(1)
        position = position.gather(1, view[:, None])[:, 0]
    return Maxima(values, torch.stack([view, position // cols + bound, position % cols + bound], -1))


def values_at(inputs: Sequence[Tensor], indices: Tensor, options: Options) -> Tensor:
    """The scores at known winners, differentiable to any order."""
    maps = scores(inputs, options).transpose(1, 2)
    view, row, col = indices.unbind(-1)
    flat = (view * maps.shape[3] + row) * maps.shape[4] + col
    if options.per_view:
        return maps.flatten(2).gather(2, flat.transpose(1, 2)).transpose(1, 2)
    return maps.flatten(2).gather(2, flat[..., None])[..., 0]


def rotate(images: Tensor, angles: Angles = 8, **options: Any) -> Tensor:
    """The twin of `rotsym_ext.rotate`, with the same options."""
    check_tensors([images])
    return turn(images, parse_views(angles, **options))


def rotate_conv_max(
    images: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], readout: Tensor, **options: Any
) -> Maxima:
    """The twin of `rotsym_ext.rotate_conv_max`, with the same options."""
    return maxima(join_inputs(images, weights, biases, readout), parse_options(len(weights), **options))


def score_maps(
    images: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], readout: Tensor, **options: Any
) -> Tensor:
    """The twin of `rotsym_ext.score_maps`, with the same options."""
    return scores(join_inputs(images, weights, biases, readout), parse_options(len(weights), **options))
