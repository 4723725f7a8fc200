"""Smooth turns and random distortions of square images. What falls outside is a reflection, so no corner is blank."""

import math

import torch
from torch import Tensor

MAX_STRETCH = 0.18
# Small, because a centred cell, galaxy or digit tells much by where its parts lie.
MAX_SHIFT = 0.025
FADE_RADIUS = 0.15
# Interpolation blurs, and turning crops the corners, so one image in this many is shown as it is.
PLAIN_EVERY = 8


def turn(images: Tensor, degrees: float) -> Tensor:
    """Turn (N, C, side, side) images counter-clockwise about their centre."""
    if degrees == 0:
        return images
    radians = images.new_full((images.shape[0],), math.radians(degrees))
    return _resample(images, _rotations(radians), images.new_zeros(images.shape[0], 1, 2))


def distort(images: Tensor, generator: torch.Generator, flip: bool) -> Tensor:
    """Give each image a random angle, a slight stretch and shift, and with `flip` perhaps a mirror."""
    draws = 2 * _uniform(images, 8, generator) - 1
    draws[PLAIN_EVERY - 1 :: PLAIN_EVERY, :-1] = 0
    angles, stretches, shifts, mirrors = draws.split([1, 4, 2, 1], dim=1)
    stretches = MAX_STRETCH * stretches.reshape(-1, 2, 2)
    stretches.diagonal(dim1=1, dim2=2).add_(1)
    maps = stretches @ _rotations(math.pi * angles[:, 0])
    if flip:
        maps[:, 0] *= 1 - 2 * (mirrors < 0)
    return _resample(images, maps, 2 * MAX_SHIFT * shifts[:, None])


def fade_patch(images: Tensor, generator: torch.Generator) -> Tensor:
    """Fade a random spot of each image to zero, so that no one part decides. A sharp edge would draw false shapes."""
    side = images.shape[-1]
    offsets = torch.arange(side, device=images.device) / (side - 1) - _uniform(images, 2, generator)[..., None]
    rows, columns = (-0.5 * (offsets / FADE_RADIUS).square()).exp().unbind(1)
    return images * (1 - rows[:, None, :, None] * columns[:, None, None, :])


def _rotations(radians: Tensor) -> Tensor:
    """(N, 2, 2): a point (x, y) of the turned image, from its centre, lay at (x, y) @ this before the turn."""
    cos, sin = radians.cos(), radians.sin()
    return torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2)


def _uniform(images: Tensor, count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(images.shape[0], count, generator=generator, device=images.device, dtype=images.dtype)


def _resample(images: Tensor, maps: Tensor, shifts: Tensor) -> Tensor:
    """The pixel at (x, y), on a square from -1 to 1, reads the image at (x, y) @ maps + shifts."""
    side = images.shape[-1]
    steps = (2 * torch.arange(side, device=images.device, dtype=images.dtype) - (side - 1)) / side
    points = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1).view(1, -1, 2)
    grid = torch.baddbmm(shifts, points.expand(images.shape[0], -1, -1), maps).view(-1, side, side, 2)
    return torch.nn.functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
