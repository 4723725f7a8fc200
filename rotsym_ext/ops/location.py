"""From the op's indices back to the input image."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import whole_number
from .geometry import ONE, view_maps
from .options import Angles, parse_pools, parse_strides, parse_views


class Location(NamedTuple):
    """Where evidence lies. The centre of the image's top left pixel is at x = y = 0, and y points down."""

    x: Tensor
    y: Tensor
    angle: Tensor
    mirrored: Tensor


def locate(
    indices: Tensor,
    image_size: Sequence[int],
    kernel_sizes: Sequence[int],
    *,
    angles: Angles = 8,
    flip: bool = False,
    expand: bool = True,
    strides: Iterable[int] | None = None,
    pools: Iterable[str | None] | None = None,
) -> Location:
    """The centres of the receptive fields at `indices`, in the pixels of an image of size (height, width).

    The options are those that the op was called with. `angle` is the winning view's: the image, mirrored first
    if `mirrored`, was turned that many degrees counter-clockwise. A centre may lie outside the image.
    """
    if indices.shape[-1:] != (3,) or indices.dtype != torch.int64:
        raise ValueError(f"indices must be int64 of shape (..., 3), got {indices.dtype} of {tuple(indices.shape)}")
    if len(image_size) != 2:
        raise ValueError(f"image_size must be (height, width), got {tuple(image_size)}")
    views = parse_views(angles, flip, expand)
    height, width = (whole_number("a side of image_size", side, 1) for side in image_size)
    maps = torch.tensor(view_maps(height, width, views), dtype=torch.float64) / ONE
    view, centre = indices[..., 0].cpu(), indices[..., 1:].cpu().double()
    if ((view < 0) | (view >= len(maps))).any():
        raise ValueError(f"indices name view {int(view.max())}, but angles and flip give only {len(maps)} views")
    depth = len(kernel_sizes)
    layers = zip(kernel_sizes, parse_strides(strides, depth), parse_pools(pools, depth) or (0,) * depth, strict=True)
    for size, stride, pool in reversed(list(layers)):
        if pool:
            centre = 2 * centre + 0.5
        centre = centre * stride + (0.0 if size % 2 else 0.5)
    # The maps hold half a pixel more, which turns their floor into rounding.
    source = maps[view, :, 0] + (maps[view, :, 1:] * centre[..., None, :]).sum(-1) - 0.5
    y, x = source.round(decimals=6).float().to(indices.device).unbind(-1)
    angle = torch.tensor(views.angles)[view % len(views.angles)]
    return Location(x, y, angle.to(indices.device), indices[..., 0] >= len(views.angles))
