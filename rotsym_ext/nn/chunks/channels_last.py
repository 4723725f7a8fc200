"""Batch norm in training mode on channels-last maps, as precise as it is in the usual layout.

torch's CPU kernel for this layout sums a channel's values one by one in float32, which is off by 5e-4 on 128 views of
64×64 pixels. Here it sums each column of the maps as a channel of its own, so each sum is short.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch_norm import BatchNormCall, Statistics, TrainingBatchNorms


def precise_batch_norm() -> TrainingBatchNorms:
    return TrainingBatchNorms(_normalise)


def _normalise(_: int, call: BatchNormCall) -> Tensor:
    maps = call.input
    if maps.ndim != 4 or maps.is_contiguous() or not maps.is_contiguous(memory_format=torch.channels_last):
        return F.batch_norm(*call)
    channels = maps.shape[1]
    means, variances = torch.batch_norm_update_stats(_by_columns(maps.detach()), None, None, 0.0)
    between, mean = torch.var_mean(means.view(-1, channels), 0, correction=0)
    statistics = Statistics(maps.numel() // channels, mean, variances.view(-1, channels).mean(0) + between)
    statistics.update_running(call)
    return _Normalise.apply(maps, call.weight, call.bias, mean, statistics.variance, call.eps)


def _by_columns(maps: Tensor) -> Tensor:
    """(N, C, H, W) as (N * H, W * C)."""
    return maps.permute(0, 2, 3, 1).flatten(2).flatten(0, 1)


class _Normalise(torch.autograd.Function):
    """Takes the maps' own mean and variance, and differentiates through them."""

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(maps, weight, mean, variance)
        ctx.eps = eps
        return F.batch_norm(maps, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        maps, weight, mean, variance = ctx.saved_tensors
        scale = (variance + ctx.eps).rsqrt()
        backward, needed = torch.ops.aten.native_batch_norm_backward, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # torch's own has a derivative
            return *backward(grad, maps, weight, None, None, mean, scale, True, ctx.eps, needed), None, None, None
        channels, width = maps.shape[1], maps.shape[3]
        columns = _by_columns(grad).contiguous(), _by_columns(maps), None, None, None
        sums = backward(*columns, mean.repeat(width), scale.repeat(width), True, ctx.eps, (False, True, True))
        of_weight, of_bias = (each.view(-1, channels).sum(0) for each in sums[1:])
        of_maps = None
        if needed[0]:
            gain = scale if weight is None else scale * weight
            share = -gain * (channels / maps.numel())
            of_maps = F.batch_norm(maps, mean, variance, share * of_weight, share * of_bias, eps=ctx.eps)
            of_maps.addcmul_(grad, gain[:, None, None])
        return of_maps, of_weight if needed[1] else None, of_bias if needed[2] else None, None, None, None
