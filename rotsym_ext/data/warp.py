"""Smooth turns and other affine warps of images (N, C, H, W), about their centres."""

import math

import torch
from torch import Tensor


def turn(images: Tensor, degrees: float, mode: str = "bilinear") -> Tensor:
    """Turn counter-clockwise. Reflection fills the corners."""
    if degrees == 0:
        return images
    return warp(images, rotations(images.new_full((images.shape[0],), math.radians(degrees))), mode=mode)


def rotations(radians: Tensor) -> Tensor:
    """The matrices (N, 2, 2) by which `warp` turns images counter-clockwise."""
    cos, sin = radians.cos(), radians.sin()
    return torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2)


def warp(
    images: Tensor, matrices: Tensor, shifts: Tensor | None = None, mode: str = "bilinear", padding: str = "reflection"
) -> Tensor:
    """The pixel at (x, y) reads its image at (x, y) @ matrices + shifts, where the longer side runs from -1 to 1.

    `shifts` is (N, 1, 2). `mode` and `padding` are those of `grid_sample`.
    """
    count, _, height, width = images.shape
    side = max(height, width)
    steps = [(2 * torch.arange(n, device=images.device, dtype=images.dtype) - (n - 1)) / side for n in (width, height)]
    points = torch.stack(torch.meshgrid(*steps, indexing="xy"), dim=-1).view(1, -1, 2).expand(count, -1, -1)
    shifts = images.new_zeros(count, 1, 2) if shifts is None else shifts
    grid = torch.baddbmm(shifts, points, matrices).view(-1, height, width, 2)
    if height != width:
        grid = grid * grid.new_tensor([side / width, side / height])
    return torch.nn.functional.grid_sample(images, grid, mode, padding, align_corners=False)
