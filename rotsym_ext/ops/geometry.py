"""The canvas, where each of its pixels reads the image in each view, and the sampler in plain PyTorch.

A view is a pair of affine maps in fixed-point integers. The reference and every kernel evaluate these same
integers, so no back end or dtype can round to another pixel. csrc/core/sampler.h is the kernels' sampler.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import FRACTION_BITS
from .options import Views, check_finite

ONE = 1 << FRACTION_BITS
MAX_SIDE = 32768  # keeps the maps within 64 bits and an image plane within 31
TIE_MARGIN = round(1e-9 * ONE)  # a coordinate this little above a half still rounds down


class Affine(NamedTuple):
    """Pixel (row, col) reads the coordinate `(origin + per_row * row + per_col * col) / ONE`.

    Coordinates count from the source's outer edge, so their floor is the nearest pixel.
    """

    origin: int
    per_row: int
    per_col: int


Maps = Sequence[tuple[Affine, Affine]]  # for each view, to the source's row and column


def canvas_size(height: int, width: int, views: Views) -> tuple[int, int]:
    """Rows and columns of each view. The sizes may be symbolic."""
    side = (height + width + abs(height - width)) // 2  # max() would make a compiled graph depend on which is larger
    if views.expand:
        side += 2 * math.ceil(((height * height + width * width) ** 0.5 - side) / 2)
    elif all(angle % 180 == 0 for angle in views.angles):
        return height, width
    return side, side


def _margin(views: Views) -> int:
    """How far to move a coordinate to break its ties. Bilinear sampling has none."""
    return 0 if views.bilinear else TIE_MARGIN + 1


def _centred(per_row: int, per_col: int, target: tuple[int, int], size: int, shift: int) -> Affine:
    """Takes the target's centre to that of `size` pixels. Steps are even, so a centre's half pixel is exact."""
    origin = (size * ONE - per_row * (target[0] - 1) - per_col * (target[1] - 1)) // 2
    return Affine(origin + shift, per_row, per_col)


def view_maps(height: int, width: int, views: Views) -> Maps:
    """From a canvas pixel to the image."""
    check_finite(views.angles)
    canvas, margin = canvas_size(height, width, views), _margin(views)

    def reverse(axis: Affine, size: int) -> Affine:
        # The floor of a whole number is on the other side once the axis is reversed.
        return Affine(size * ONE - (0 if views.bilinear else 1) - axis.origin, -axis.per_row, -axis.per_col)

    maps = []
    for angle in views.angles:
        # Quarter turns come first and are exact: turning the input by one then only permutes the views.
        quarters, rest = divmod(angle % 360, 90)
        radians = math.radians(round(rest, 10))  # 360 * a / t and the angle 90° on differ in their last bits
        cos, sin = 2 * round(math.cos(radians) * (ONE // 2)), 2 * round(math.sin(radians) * (ONE // 2))
        h, w = (width, height) if quarters % 2 else (height, width)
        row, col = _centred(cos, sin, canvas, h, -margin), _centred(-sin, cos, canvas, w, -margin)
        for _ in range(int(quarters)):
            row, col, h, w = col, reverse(row, h), w, h
        maps.append((row, col))
    if views.flip:
        maps += [(row, reverse(col, width)) for row, col in maps]
    return maps


def inverse_maps(height: int, width: int, views: Views) -> Maps:
    """From an image pixel to the canvas. Ties round down on the canvas, which a quarter turn of the input spares."""
    (rows, cols), shift = canvas_size(height, width, views), -_margin(views)
    return [
        (
            _centred(row.per_row, col.per_row, (height, width), rows, shift),
            _centred(row.per_col, col.per_col, (height, width), cols, shift),
        )
        for row, col in view_maps(height, width, views)
    ]


def coordinates(axes: Sequence[Affine], target: tuple[int, int], device: torch.device) -> Tensor:
    """(len(axes), *target), in fixed point."""
    origin, per_row, per_col = torch.tensor(axes, device=device)[..., None, None].unbind(1)
    rows, cols = torch.arange(target[0], device=device), torch.arange(target[1], device=device)
    return origin + per_row * rows[:, None] + per_col * cols


def _offsets(index: Tensor, size: Tensor | int, pitch: Tensor | int, views: Views) -> Tensor:
    """The boundary rule along one axis. An offset so negative that no other axis makes up for it reads the fill."""
    if views.reflect:
        index = index - index // (2 * size) * (2 * size)
        return torch.minimum(index, 2 * size - 1 - index) * pitch
    inside = index.clamp(min=0).clamp(max=size - 1)
    return inside * pitch if views.fill is None else (inside * pitch).masked_fill(inside != index, -ONE)


def _nearest(
    maps: Maps, source: tuple[int, int], target: tuple[int, int], views: Views, device: torch.device
) -> Tensor:
    i = coordinates([row for row, _ in maps], target, device) // ONE
    j = coordinates([col for _, col in maps], target, device) // ONE
    return _offsets(i, source[0], source[1], views) + _offsets(j, source[1], 1, views)


def source_table(height: int, width: int, views: Views, device: torch.device) -> Tensor:
    """(V, rows, cols) offsets of the nearest pixels in a flattened image; `height * width` stands for the fill."""
    table = _nearest(view_maps(height, width, views), (height, width), canvas_size(height, width, views), views, device)
    return table.masked_fill(table < 0, height * width)


class _Axis(NamedTuple):
    """One axis of a source, for bilinear sampling. With a `sign` of -1 its taps are taken in falling order."""

    map: Affine
    sign: int
    size: int
    pitch: int


def _turned_axes(row: _Axis, col: _Axis) -> tuple[_Axis, _Axis]:
    """The axes of an image after the view's mirror and quarter turns. Blending along these rounds alike in each."""
    if row.map.per_row * row.map.per_col < 0 or row.map.per_row == 0:
        row, col = col, row
    row, col = [axis._replace(sign=-1 if (axis.map.per_col or axis.map.per_row) < 0 else 1) for axis in (row, col)]
    return row, col


def _linear_taps(axes: Sequence[_Axis], target: tuple[int, int], views: Views, like: Tensor) -> tuple[Tensor, ...]:
    """Along one axis of each view: the two taps' offsets, and the second's weight."""
    sign, size, pitch = torch.tensor([axis[1:] for axis in axes], device=like.device)[..., None, None].unbind(1)
    fixed = sign * (coordinates([axis.map for axis in axes], target, like.device) - ONE // 2)
    whole = fixed // ONE
    unit = ONE if like.dtype == torch.float64 else 1 << 24  # so that 1 - weight is exact
    weight = ((fixed - whole * ONE) // (ONE // unit)).to(like.dtype) / unit
    return _offsets(sign * whole, size, pitch, views), _offsets(sign * (whole + 1), size, pitch, views), weight[:, None]


def _lerp(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    """Exact between equal values and at a weight of zero, also beside NaN and infinity."""
    step = second - first
    blend = torch.where(step == 0, first + weight * step, (1 - weight) * first + weight * second)
    return torch.where(weight == 0, first, blend)


def resample(sources: Tensor, maps: Maps, target: tuple[int, int], views: Views) -> Tensor:
    """(N, V, C, *target) from (N, C, H, W) sources, or from (N, V, C, H, W), which are one for each view."""
    height, width, dtype = int(sources.shape[-2]), int(sources.shape[-1]), sources.dtype
    pixels = sources.flatten(-2)
    if views.bilinear and dtype != torch.float64:
        pixels = pixels.float()
    if views.channel_fills:
        fills = torch.tensor(views.channel_fills, dtype=pixels.dtype, device=pixels.device)
        pixels = torch.cat([pixels, fills[:, None].expand_as(pixels[..., :1])], -1)
    elif views.fill is not None:
        pixels = F.pad(pixels, (0, 1), value=views.fill)
    first = None
    if sources.ndim == 5:
        first = torch.arange(len(maps), device=pixels.device)[:, None, None] * pixels.shape[3]
        pixels = pixels.transpose(1, 2).flatten(2)

    def read(offsets: Tensor) -> Tensor:
        table = offsets.masked_fill(offsets < 0, height * width)
        table = table if first is None else table + first
        return pixels.index_select(2, table.flatten()).unflatten(2, table.shape).transpose(1, 2)

    if not views.bilinear:
        return read(_nearest(maps, (height, width), target, views, pixels.device))
    axes = [(_Axis(row, 1, height, width), _Axis(col, 1, width, 1)) for row, col in maps]
    if first is None:
        axes = [_turned_axes(row, col) for row, col in axes]
    top, bottom, down = _linear_taps([row for row, _ in axes], target, views, pixels)
    left, right, across = _linear_taps([col for _, col in axes], target, views, pixels)
    upper = _lerp(read(top + left), read(top + right), across)
    lower = _lerp(read(bottom + left), read(bottom + right), across)
    return _lerp(upper, lower, down).to(dtype)


def sample(images: Tensor, views: Views) -> Tensor:
    """(N, V, C, rows, cols) from (N, C, H, W)."""
    height, width = int(images.shape[2]), int(images.shape[3])
    return resample(images, view_maps(height, width, views), canvas_size(height, width, views), views)
