"""Random distortions of square images. What falls outside is a reflection, so no corner is blank."""

import math

import torch
from torch import Tensor

from ...data.warp import rotations, warp

# Small, because a centred cell, galaxy or digit tells much by where its parts lie.
MAX_SHIFT = 0.025
# In standard units, since stains, lamps and seasons vary. Contrast stays: it may be all that parts two classes, which a
# network would then learn to measure against the ground's noise.
MAX_BRIGHTNESS, MAX_TINT = 0.3, 0.1
FADE_RADIUS = 0.15


def distort(images: Tensor, generator: torch.Generator, flip: bool, oblique: float, stretch: float) -> Tensor:
    """Give the share `oblique` of the images a random angle, a stretch and a shift, and with `flip` mirror half.

    Interpolation blurs, and turning crops the corners, so the others are only shifted, together, by whole pixels.
    """
    count = math.ceil(oblique * len(images))
    turned, plain = images[:count], images[count:]
    angles, stretches, shifts = (2 * _uniform(turned, 7, generator) - 1).split([1, 4, 2], dim=1)
    stretches = stretch * stretches.reshape(-1, 2, 2)
    stretches.diagonal(dim1=1, dim2=2).add_(1)
    turned = warp(turned, stretches @ rotations(math.pi * angles[:, 0]), 2 * MAX_SHIFT * shifts[:, None])
    side = images.shape[-1]
    for axis, draw in zip((2, 3), 2 * _uniform(images, 2, generator)[0] - 1, strict=True):
        sources = torch.arange(side, device=images.device) + (MAX_SHIFT * side * draw).round().long()
        plain = plain.index_select(axis, sources.clamp(0, side - 1))
    images = torch.cat([turned, plain])
    if flip:
        images[::2] = images[::2].flip(3)
    return images


def jitter(images: Tensor, generator: torch.Generator) -> Tensor:
    """Change each standardised image's brightness and tint a little."""
    draws = 2 * _uniform(images, 1 + images.shape[1], generator)[..., None, None] - 1
    return images + (MAX_BRIGHTNESS * draws[:, :1] + MAX_TINT * draws[:, 1:])


def fade_patch(images: Tensor, generator: torch.Generator) -> Tensor:
    """Fade a random spot of each image to zero, so that no one part decides. A sharp edge would draw false shapes."""
    side = images.shape[-1]
    offsets = torch.arange(side, device=images.device) / (side - 1) - _uniform(images, 2, generator)[..., None]
    rows, columns = (-0.5 * (offsets / FADE_RADIUS).square()).exp().unbind(1)
    return images * (1 - rows[:, None, :, None] * columns[:, None, None, :])


def _uniform(images: Tensor, count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(len(images), count, generator=generator, device=images.device, dtype=images.dtype)
