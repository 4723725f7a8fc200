"""`unrotate` in plain PyTorch: its definition, and its path on devices without kernels and in ONNX."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..geometry import ONE, canvas_size, coordinates, inverse_maps, resample
from ..options import Angles, Views
from .options import Unrotation, check_all_views, check_dtype, parse_size, parse_unrotation, unrotated_shape


def _counted(height: int, width: int, views: Views, device: torch.device) -> Tensor:
    """(V, 1, H, W): the views whose canvas covers a pixel, or all where none does."""
    (rows, cols), maps = canvas_size(height, width, views), inverse_maps(height, width, views)
    y = coordinates([row for row, _ in maps], (height, width), device)
    x = coordinates([col for _, col in maps], (height, width), device)
    covered = (y >= 0) & (y < rows * ONE) & (x >= 0) & (x < cols * ONE)
    return (covered | (covered.sum(0) == 0))[:, None]


def at_winners(every: Tensor, winners: Tensor, first: int, otherwise: float) -> Tensor:
    """Picks from (N, V, K, H, W), which holds the views from `first` on. A winner of -1 gives `otherwise`."""
    return every.gather(1, (winners[:, None].long() - first).clamp(min=0))[:, 0].masked_fill(winners < 0, otherwise)


def turn_back(
    maps: Tensor, height: int, width: int, options: Unrotation, winners: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """What the registered op returns. With known `winners`, the maximum is their values."""
    height, width = int(height), int(width)
    check_dtype(maps)
    unrotated_shape([int(side) if i else side for i, side in enumerate(maps.shape)], height, width, options)
    views, reduce, first = options
    chunk = slice(first, first + int(maps.shape[1]))
    data = maps if maps.dtype == torch.float64 else maps.float()
    every = resample(data, inverse_maps(height, width, views)[chunk], (height, width), views)
    no_winners = maps.new_zeros((maps.shape[0], 0), dtype=torch.int32)
    if reduce is None:
        return every.to(maps.dtype), no_winners
    counted = _counted(height, width, views, maps.device)
    if reduce == "mean":
        return (every.masked_fill(~counted[chunk], 0).sum(1) / counted.sum(0)).to(maps.dtype), no_winners
    if winners is None:
        best = every.masked_fill(~counted[chunk], -math.inf).amax(1, keepdim=True)
        wins = counted[chunk] & ((every == best) | every.isnan())
        winners = (wins.int().argmax(1) + first).masked_fill(counted[chunk].sum(0) == 0, -1).int()
    return at_winners(every, winners, first, -math.inf).to(maps.dtype), winners


def unrotate(maps: Tensor, size: Sequence[int], angles: Angles = 8, **options: Any) -> Tensor:
    """The twin of `rotsym_ext.unrotate`, with the same options."""
    parsed = parse_unrotation(angles, **options)
    check_all_views(maps, parsed.views)
    return turn_back(maps, *parse_size(size), parsed)[0]
