"""Turn images with any channels and scale of values into the RGB that a pretrained network expects."""

import math

import numpy as np
import torch
from torch import Tensor

_TAIL = 0.001  # of the pixels, at each end, which do not count towards the range
_OVERSHOOT = 0.5  # of the range, past which pixels are clipped
_COLOUR_RATIO = 4  # three channels whose ranges are this alike are colours, and share one
_SAMPLE_VALUES = 2**22


def value_ranges(images: np.ndarray) -> Tensor:
    """(2, C): each channel's black, and its distance to white.

    They are round in binary, so that 8-bit photographs stay as they are, and subsets of one set mostly agree.
    """
    step = math.ceil(math.sqrt(images.size / _SAMPLE_VALUES))
    sample = np.moveaxis(images[:, :, ::step, ::step], 1, 0).reshape(images.shape[1], -1).astype(np.float64)
    low, high = np.quantile(sample, [_TAIL, 1 - _TAIL], axis=1)
    plain = low == high  # but for sparse specks
    low, high = np.where(plain, sample.min(1), low), np.where(plain, sample.max(1), high)
    if len(low) == 3 and (high - low).max() <= _COLOUR_RATIO * (high - low).min():
        low, high = np.full(3, low.min()), np.full(3, high.max())
    span = 2 ** np.ceil(np.log2(np.where(high > low, high - low, 1)) - 0.01)
    return torch.from_numpy(np.stack([np.floor(4 * low / span + 0.01) * span / 4, span])).float()


def as_colours(images: Tensor, ranges: Tensor) -> Tensor:
    """(N, 3, H, W), in about 0 to 1. Each colour is the mean of a third of the channels, so one channel gives grey."""
    black, span = ranges[..., None, None]
    values = ((images - black) / span).clamp(-_OVERSHOOT, 1 + _OVERSHOOT)
    count = len(black)
    return torch.stack([values[:, n * count // 3 : math.ceil((n + 1) * count / 3)].mean(1) for n in range(3)], dim=1)
