"""The registered ops by the reference, for a GPU without kernels. It takes and gives what the other back ends do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ... import _native
from .. import reference
from ..options import Options, Views
from ..unrotation.options import Unrotation
from ..unrotation.reference import turn_back
from .buffers import dense, narrowed


@contextmanager
def as_a_kernel(device: torch.device) -> Iterator[None]:
    """Nothing is recorded or cast. In inference mode, torch 2.11's `vjp` would give zeros."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def forward(plan: _native.Plan, inputs: Sequence[Tensor], options: Options) -> tuple[Tensor, Tensor]:
    with as_a_kernel(inputs[0].device):
        values, indices = reference.maxima(dense(inputs), options)
    return narrowed(values, inputs[0].dtype).contiguous(), indices.contiguous()


def score_maps(plan: _native.Plan, inputs: Sequence[Tensor], options: Options) -> Tensor:
    with as_a_kernel(inputs[0].device):
        maps = reference.scores(dense(inputs), options)
    return narrowed(maps, inputs[0].dtype).contiguous()


def pull_back(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], needed: Sequence[bool], grad: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the inputs that are `needed`. torch.func also works below autograd, where ops run."""

    def of_chosen(*chosen: Tensor) -> Tensor:
        rest = iter(chosen)
        return function(*[next(rest) if need else tensor for tensor, need in zip(inputs, needed, strict=True)])

    chosen = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    return torch.func.vjp(of_chosen, *chosen)[1](grad) if chosen else ()


def gradients(
    grad: Tensor, indices: Tensor | None, inputs: Sequence[Tensor], needed: Sequence[bool], options: Options
) -> tuple[Tensor, ...]:
    """At known winners, or else at every score."""
    if indices is None:
        return pull_back(lambda *tensors: reference.scores(tensors, options), inputs, needed, grad)
    return pull_back(lambda *tensors: reference.values_at(tensors, indices, options), inputs, needed, grad)


def backward(
    plan: _native.Plan,
    grad: Tensor,
    indices: Tensor | None,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    options: Options,
) -> list[Tensor]:
    grad, *data = dense([grad, *inputs])
    with as_a_kernel(grad.device):
        grads = gradients(grad, indices, data, needed, options)
    return [narrowed(tensor, inputs[0].dtype).contiguous() for tensor in grads]


def rotate(images: Tensor, views: Views) -> Tensor:
    return reference.turn(images, views).contiguous()


def rotate_backward(grad: Tensor, shape: torch.Size, views: Views) -> Tensor:
    (data,) = dense([grad])
    with as_a_kernel(grad.device):
        (images,) = torch.func.vjp(lambda images: reference.turn(images, views), data.new_zeros(shape))[1](data)
    return narrowed(images, grad.dtype).contiguous()


def unrotate(maps: Tensor, height: int, width: int, options: Unrotation) -> tuple[Tensor, Tensor]:
    with as_a_kernel(maps.device):
        results, winners = turn_back(maps, height, width, options)
    return results.contiguous(), winners.contiguous()


def unrotate_backward(grad: Tensor, winners: Tensor, shape: Sequence[int], options: Unrotation) -> Tensor:
    (data,), (height, width) = dense([grad]), grad.shape[-2:]
    with as_a_kernel(grad.device):
        pull = torch.func.vjp(lambda maps: turn_back(maps, height, width, options, winners)[0], data.new_zeros(shape))[
            1
        ]
        (maps,) = pull(data)
    return narrowed(maps, grad.dtype).contiguous()
