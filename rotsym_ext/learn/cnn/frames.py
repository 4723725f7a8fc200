"""The square frames that the network takes, and the central crop of them that it looks at."""

import math

import numpy as np
import torch
from torch import Tensor

from ...data.preprocessing import MAX_SIDE

MIN_SIZE = 12
USUAL_SIZE = 64
FINEST_SIZE = 160  # unless more is asked for
_SMALLEST_CROP = 0.25  # that should still have the full resolution
_COPY_VALUES = 2**28  # of the training set, if it must be copied to float32 squares
_FEW_VALUES, _FEW_RANGE = 2**23, (16, 256)


def frame_side(images: np.ndarray, crop: float | None, max_size: int | None) -> int:
    """The side at which training images (n, C, H, W) are held. It leaves a crop its detail, where memory allows."""
    count, channels, height, width = images.shape
    side, size = max(height, width), max_size or USUAL_SIZE
    if not (height == width <= MAX_SIDE and images.dtype == np.float32):
        wanted = min(size / (crop or _SMALLEST_CROP), MAX_SIDE)
        affordable = math.sqrt(_COPY_VALUES / (count * channels))
        side = min(side, max(math.ceil(min(wanted, affordable)), size))
    return int(max(side, MIN_SIZE))


def few_of(images: Tensor) -> Tensor:
    """Evenly spaced images, enough for statistics of their pixels."""
    wanted = np.clip(_FEW_VALUES // images[0].numel(), *_FEW_RANGE)
    return images[torch.linspace(0, len(images) - 1, min(int(wanted), len(images))).round().long()]


def zoom(frames: Tensor, crop: float, size: int) -> Tensor:
    """The central share `crop` of each side of (N, C, side, side), resampled to `size` by a triangle filter.

    The filter is symmetric about the centre, so this commutes with quarter turns and mirrors at any side and crop.
    """
    side = frames.shape[-1]
    if crop == 1 and size == side:
        return frames
    step = crop * side / size
    radius = max(step, 1.0)
    margin = max(math.floor((side - crop * side) / 2 - radius), 0)
    sources = torch.arange(margin, side - margin, device=frames.device, dtype=frames.dtype) - (side - 1) / 2
    targets = (torch.arange(size, device=frames.device, dtype=frames.dtype) - (size - 1) / 2) * step
    taps = (1 - (sources[:, None] - targets).abs() / radius).relu()
    taps = taps / taps.sum(0)
    return taps.T @ (frames[..., margin : side - margin, margin : side - margin] @ taps)
