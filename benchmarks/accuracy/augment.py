"""The peers' augmentation, which shares no code with the estimator's."""

import math

import torch
from torch import Tensor, nn

MAX_SHIFT = 0.03


def augment(images: Tensor, flip: bool) -> Tensor:
    """Turned by any angle, shifted a little, and with `flip` mirrored half of the time."""
    count, device = len(images), images.device
    angle = torch.rand(count, device=device) * math.tau
    mirror = torch.randint(2, (count,), device=device) * 2 - 1 if flip else 1
    x, y = (torch.rand(2, count, device=device) * 2 - 1) * 2 * MAX_SHIFT  # the grid spans 2
    maps = torch.stack([mirror * angle.cos(), -angle.sin(), x, mirror * angle.sin(), angle.cos(), y], 1)
    grid = nn.functional.affine_grid(maps.view(count, 2, 3), list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
