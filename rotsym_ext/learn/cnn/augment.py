"""Random distortions of square images. What falls outside is a reflection, so no corner is blank."""

import math

import torch
from torch import Tensor

from ...data.warp import rotations, warp

MAX_STRETCH = 0.18
# Small, because a centred cell, galaxy or digit tells much by where its parts lie.
MAX_SHIFT = 0.025
FADE_RADIUS = 0.15
# Interpolation blurs, and turning crops the corners, so one image in this many is shown as it is.
PLAIN_EVERY = 8


def distort(images: Tensor, generator: torch.Generator, flip: bool) -> Tensor:
    """Give each image a random angle, a slight stretch and shift, and with `flip` perhaps a mirror."""
    draws = 2 * _uniform(images, 8, generator) - 1
    draws[PLAIN_EVERY - 1 :: PLAIN_EVERY, :-1] = 0
    angles, stretches, shifts, mirrors = draws.split([1, 4, 2, 1], dim=1)
    stretches = MAX_STRETCH * stretches.reshape(-1, 2, 2)
    stretches.diagonal(dim1=1, dim2=2).add_(1)
    maps = stretches @ rotations(math.pi * angles[:, 0])
    if flip:
        maps[:, 0] *= 1 - 2 * (mirrors < 0)
    return warp(images, maps, 2 * MAX_SHIFT * shifts[:, None])


def fade_patch(images: Tensor, generator: torch.Generator) -> Tensor:
    """Fade a random spot of each image to zero, so that no one part decides. A sharp edge would draw false shapes."""
    side = images.shape[-1]
    offsets = torch.arange(side, device=images.device) / (side - 1) - _uniform(images, 2, generator)[..., None]
    rows, columns = (-0.5 * (offsets / FADE_RADIUS).square()).exp().unbind(1)
    return images * (1 - rows[:, None, :, None] * columns[:, None, None, :])


def _uniform(images: Tensor, count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(len(images), count, generator=generator, device=images.device, dtype=images.dtype)
