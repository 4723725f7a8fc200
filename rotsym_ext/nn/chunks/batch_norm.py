"""Batch norm in training mode over all views together, while the module sees one chunk of them at a time.

A layer's statistics depend on those of the layers before it. So each layer takes a pass over the chunks that stops at
that layer. Likewise the gradient of a layer's statistics depends on those of the layers after it, and takes a pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class BatchNormCall(NamedTuple):
    """The arguments of `F.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


class TrainingBatchNorms(TorchFunctionMode):
    """Hands each call of batch norm in training mode to `normalise`, with its number."""

    def __init__(self, normalise: Callable[[int, BatchNormCall], Tensor]) -> None:
        super().__init__()
        self._normalise, self.count = normalise, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and (call := BatchNormCall(*args, **kwargs or {})).training:
            self.count += 1
            return self._normalise(self.count - 1, call)
        return func(*args, **kwargs or {})


@dataclass
class Statistics:
    """Of `count` values in each channel. `grads` are those of the mean and the variance, once they are known."""

    count: int
    mean: Tensor
    variance: Tensor
    grads: Sequence[Tensor] = ()

    @classmethod
    def of(cls, maps: Tensor) -> "Statistics":
        precise = maps.to(torch.promote_types(maps.dtype, torch.float32))
        variance, mean = torch.var_mean(precise, [0, *range(2, maps.ndim)], correction=0)
        return cls(maps.numel() // maps.shape[1], mean, variance)

    def __add__(self, other: "Statistics") -> "Statistics":
        count = self.count + other.count
        share, step = other.count / count, other.mean - self.mean
        variance = self.variance.lerp(other.variance, share) + share * (1 - share) * step.square()
        return Statistics(count, self.mean + share * step, variance)

    def normalise(self, call: BatchNormCall) -> Tensor:
        maps, shape = call.input, (-1, *[1] * (call.input.ndim - 2))
        if self.grads and maps.requires_grad:  # each value also moved the statistics, and through them all chunks
            values, mean, (of_mean, of_variance) = maps.detach(), self.mean.detach(), self.grads
            slope, offset = (2 * of_variance / self.count).view(shape), (of_mean / self.count).view(shape)
            maps = maps.view_as(maps)
            maps.register_hook(lambda grad: grad + offset.addcmul(values - mean.view(shape), slope).to(grad.dtype))
        scale = (self.variance + call.eps).rsqrt() * (1 if call.weight is None else call.weight)
        shift = (0 if call.bias is None else call.bias) - self.mean * scale
        return shift.view(shape).addcmul(maps, scale.view(shape)).to(maps.dtype)

    def update_running(self, call: BatchNormCall) -> None:
        if call.running_mean is not None and call.running_var is not None:
            unbiased = self.variance.detach() * (self.count / (self.count - 1))
            call.running_mean.lerp_(self.mean.detach().to(call.running_mean.dtype), call.momentum)
            call.running_var.lerp_(unbiased.to(call.running_var.dtype), call.momentum)


class Reached(BaseException):
    """Ends a pass at the first layer whose statistics are unknown. No `except Exception` of the module's stops it."""

    def __init__(self, statistics: Statistics) -> None:
        self.statistics = statistics


def with_statistics(layers: list[Statistics], update_running: bool = False) -> TrainingBatchNorms:
    """A context in which batch norm uses these statistics, and raises `Reached` where they run out."""

    def normalise(index: int, call: BatchNormCall) -> Tensor:
        if index == len(layers):
            raise Reached(Statistics.of(call.input))
        if update_running:
            layers[index].update_running(call)
        return layers[index].normalise(call)

    return TrainingBatchNorms(normalise)
