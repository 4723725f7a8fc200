"""What follows each band's convolution: a non-linearity, then perhaps pooling. All are 1-Lipschitz."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .grids import Shape


class _Modulus(torch.autograd.Function):
    """`abs` without its guard against overflow, which takes most of its time on a CPU."""

    generate_vmap_rule = True

    @staticmethod
    def forward(response: Tensor) -> Tensor:
        return torch.add(*torch.view_as_real(response).square().unbind(-1)).sqrt_()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)
        ctx.save_for_forward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        response, size = ctx.saved_tensors
        return response * (gradient / _nonzero(size))

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        response, size = ctx.saved_tensors
        return (response.conj() * tangent).real / _nonzero(size)


def _nonzero(size: Tensor) -> Tensor:
    return size.clamp(min=torch.finfo(size.dtype).tiny ** 0.5)


def modulus(response: Tensor) -> Tensor:
    """The modulus of values whose squares neither overflow nor underflow."""
    if response.is_cpu and not torch.compiler.is_compiling():
        return _Modulus.apply(response)
    return response.abs()


def tanh(response: Tensor) -> Tensor:
    return response.abs().tanh()


def log(response: Tensor) -> Tensor:
    return response.abs().log1p()


def relu(response: Tensor) -> Tensor:
    return response.real.relu()


# Each gives a value and its conjugate the same output, so mirrored bands need computing only once.
NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {f.__name__: f for f in (modulus, tanh, log, relu)}
# These keep only a band's envelope, which varies no faster than the band is wide.
ENVELOPES = (modulus, tanh, log)
POOLINGS = ("average", "max")


def pool(signals: Tensor, dims: Shape, kind: str, size: int) -> Tensor:
    """Slide a periodic window of `size` samples along each of `dims`.

    A sample can be the maximum of `size` windows along each axis, so the maximum is divided by the root of that.
    """
    combine, divisor = (torch.maximum, size**0.5) if kind == "max" else (torch.add, size)
    for dim in dims:
        signals = functools.reduce(combine, (signals.roll(size // 2 - step, dim) for step in range(size))) / divisor
    return signals
