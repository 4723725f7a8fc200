"""Calls into the CUDA kernels. All memory comes from torch, and nothing synchronises."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _native
from ..options import Options, Views
from ..plan import native_views, turned_shape, values_shape
from . import cudnn
from .buffers import addresses, dense, empty_gradients, narrowed
from .fallback import unrotate as unrotate
from .fallback import unrotate_backward as unrotate_backward
from .gpu import Gpu, gpu_at


def forward(
    plan: _native.Plan, inputs: Sequence[Tensor], options: Options, gpu: Gpu | None = None
) -> tuple[Tensor, Tensor]:
    data, shape = dense(inputs), values_shape(inputs, options)
    images = data[0]
    gpu = gpu or gpu_at(images.get_device())
    values, indices = images.new_empty(shape), images.new_empty((*shape, 3), dtype=torch.int64)
    if not shape[0]:
        return narrowed(values, inputs[0].dtype), indices
    schedule = gpu.forward_schedule(plan, images)
    if schedule is None:
        cudnn.forward(plan, data, values, indices, options, gpu)
    else:
        workspace = images.new_empty(schedule.workspace_bytes, dtype=torch.uint8)
        gpu.launch(gpu.kernels.forward, images, schedule, addresses(data), *addresses([values, indices, workspace]))
    return narrowed(values, inputs[0].dtype), indices


def backward(
    plan: _native.Plan,
    grad: Tensor,
    indices: Tensor,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    options: Options,
    gpu: Gpu | None = None,
) -> list[Tensor]:
    """Contiguous gradients for the inputs that are `needed`."""
    if not grad.shape[0]:
        return [tensor.new_zeros(tensor.shape) for tensor, need in zip(inputs, needed, strict=True) if need]
    grad, *data = dense([grad, *inputs])
    images, indices = data[0], indices.contiguous()
    gpu = gpu or gpu_at(images.get_device())
    schedule = gpu.backward_schedule(plan, images)
    grads = empty_gradients(data, needed)
    image_grad = None if grads[0] is None else grads[0].zero_().view(-1)

    # Atomic additions to the images' gradient come in any order. Torch's own `index_put_` can keep one.
    terms = offsets = None
    if image_grad is not None and torch.are_deterministic_algorithms_enabled():
        terms = images.new_zeros(schedule.terms)
        offsets = torch.arange(schedule.terms, device=images.device).remainder_(images.numel())

    workspace = images.new_empty(schedule.workspace_bytes, dtype=torch.uint8)
    sources, targets = (
        (addresses(data), *addresses([grad, indices])),
        (addresses(grads), addresses([terms, offsets])),
    )
    gpu.launch(gpu.kernels.backward, images, schedule, *sources, *targets, workspace.data_ptr())
    if image_grad is not None and terms is not None and offsets is not None:
        image_grad.index_put_((offsets,), terms, accumulate=True)
    return [narrowed(tensor, inputs[0].dtype) for tensor in grads if tensor is not None]


def _turn(images: Tensor, turned: Tensor, views: Views, backward: bool, gpu: Gpu | None) -> None:
    gpu = gpu or gpu_at(images.get_device())
    flags, data = (backward, images.dtype is torch.float64), addresses([images, turned])
    gpu.launch(gpu.kernels.rotate, images, *native_views(images.shape, views), images.shape[0], *flags, *data)


def rotate(images: Tensor, views: Views, gpu: Gpu | None = None) -> Tensor:
    (data,) = dense([images])
    turned = data.new_empty(turned_shape(images.shape, views))
    _turn(data, turned, views, False, gpu)
    return narrowed(turned, images.dtype)


def rotate_backward(grad: Tensor, shape: torch.Size, views: Views, gpu: Gpu | None = None) -> Tensor:
    (data,) = dense([grad])
    images = data.new_zeros(shape)
    if torch.are_deterministic_algorithms_enabled():
        # Turning the pixels' own numbers gives a table for `index_add_`, which keeps an order. Fill reads -1.
        numbers = torch.arange(shape[2] * shape[3], dtype=torch.float64, device=grad.device).view(1, 1, *shape[2:])
        table = rotate(numbers, views if views.fill is None else views._replace(fill=-1.0), gpu).flatten().long()
        terms = data.transpose(1, 2).flatten(2).masked_fill(table < 0, 0)
        spread = torch.arange(len(table), device=grad.device) % numbers.numel()
        images.flatten(2).index_add_(2, torch.where(table < 0, spread, table), terms)
    else:
        _turn(images, data, views, True, gpu)
    return narrowed(images, grad.dtype)
