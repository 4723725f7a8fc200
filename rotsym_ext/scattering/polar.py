"""The polar layout's filters: a low-pass disc, then for each octave a band in each direction."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .grids import Shape, frequencies, grid_dims
from .splines import partition, spline

WAVELETS = ("gabor", "sector")

# A Gabor band's envelope is an egg in the frequency plane, with its blunt end over the origin. Lengths are in cycles
# per 2**octave pixels. A cubic one is 1 long, so it fits a grid 2**octave times coarser than the pixels.
_CENTRE, _HALF_LENGTH, _FINEST_HALF_LENGTH = 0.25, 0.5, 0.62
_HALF_WIDTH_TIMES_DIRECTIONS, _LARGEST_HALF_WIDTH = 5.3, 0.45
# The egg's width is multiplied by this for each unit of length.
_TAPER = 0.4
# The weights of the bands against the low-pass filter, which decide where one takes over from another.
_GAIN, _FINEST_GAIN = 1.4, 1.2


def polar_filters(shape: Shape, degree: int, scales: int, directions: int, wavelet: str) -> Tensor:
    """`(1 + scales * directions, *shape)`, which sum to 1."""
    # An even side's last bin is both the frequency -1/2 and +1/2. It gets an extra sample here and then the mean of
    # the two, without which mirrors and quarter turns would not map bands onto bands.
    axes = [torch.cat([frequencies(side) / side, torch.full([1 - side % 2], 0.5)]) for side in shape]
    *vertical, rightward = torch.meshgrid(*axes, indexing="ij")
    upward = -vertical[0] if vertical else torch.zeros_like(rightward)
    radius, angle = torch.hypot(upward, rightward), torch.atan2(upward, rightward)

    # With `degree` knots an octave, ring j rises through the octave below 2**-(j + 2) cycles per pixel and falls
    # through the one above, whatever the degree. So the low-pass filter ends where a grid 2**scales times coarser does.
    knots = max(degree, 1)
    octaves = -torch.log2(4 * radius).clamp(min=-scales - 1)
    rings = partition(octaves * knots + (knots - 1) / 2, degree, scales + 1, periodic=False, shifts_per_part=knots)

    filters = rings.new_empty(1 + scales * directions, *radius.shape)
    filters[0] = rings[-1]
    if wavelet == "sector":
        sectors = partition(angle / (2 * torch.pi) * directions, degree if vertical else 0, directions, periodic=True)
        torch.mul(rings[:-1, None], sectors, out=filters[1:].unflatten(0, (scales, directions)))
    else:
        for band, values in zip(filters[1:], _gabor_bands(radius, angle, degree, scales, directions), strict=True):
            band.copy_(values)
        filters /= filters.sum(0)
    return _fold_last_bins(filters, shape)


def _gabor_bands(radius: Tensor, angle: Tensor, degree: int, scales: int, directions: int) -> Iterator[Tensor]:
    """Directional derivatives of waves under a spline envelope.

    A band crosses frequency 0 as a plane, so it is smooth there and its kernel is more compact. A sector, which is 0
    all around the origin, rings for several wavelengths, and the mean of its modulus says less about an image.
    """
    half_width = min(_HALF_WIDTH_TIMES_DIRECTIONS / directions, _LARGEST_HALF_WIDTH)
    density = _HALF_WIDTH_TIMES_DIRECTIONS / (directions * half_width)
    # Up to degree 3 the envelope keeps its support, and from there on its spread, as it tends to a bell.
    stretch = min((degree + 1) / 2, math.sqrt(degree + 1))
    peak = spline(radius.new_zeros(1), degree)
    for octave in range(scales):
        gain, half_length = (_GAIN, _HALF_LENGTH) if octave else (_FINEST_GAIN, _FINEST_HALF_LENGTH)
        reach = radius * 2**octave if octave else radius.clamp(max=0.5)  # the finest bands run on to the corners
        for direction in range(directions):
            turned = angle - 2 * math.pi * direction / directions
            along, across = reach * turned.cos(), reach * turned.sin()
            offset = (along - _CENTRE).clamp(-2, 2)  # beyond every envelope, and short of overflow
            distance = (offset / half_length).square() + (across / (half_width * _TAPER**offset)).square()
            yield gain * density / peak * along * spline(distance * stretch, degree)


def _fold_last_bins(filters: Tensor, shape: Shape) -> Tensor:
    for dim, side in zip(grid_dims(shape), shape, strict=True):
        if side % 2 == 0:
            filters.select(dim, side // 2).add_(filters.select(dim, side)).div_(2)
        filters = filters.narrow(dim, 0, side)
    return filters.contiguous()
