"""Calls into the CUDA kernels. All memory comes from torch, and nothing synchronises."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _native
from ..options import Options
from ..plan import maps_shape, values_shape
from . import cudnn
from .buffers import addresses, dense, empty_gradients, narrowed
from .cuda_sampling import adding_to, rotate, rotate_backward, unrotate, unrotate_backward
from .gpu import Gpu, gpu_at

__all__ = ["backward", "forward", "rotate", "rotate_backward", "score_maps", "unrotate", "unrotate_backward"]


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


def score_maps(plan: _native.Plan, inputs: Sequence[Tensor], options: Options, gpu: Gpu | None = None) -> Tensor:
    data = dense(inputs)
    maps = data[0].new_empty(maps_shape(inputs, options))
    cudnn.score_maps(plan, data, maps, options, gpu or gpu_at(maps.get_device()))
    return narrowed(maps, inputs[0].dtype)


def backward(
    plan: _native.Plan,
    grad: Tensor,
    indices: Tensor | None,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    options: Options,
    gpu: Gpu | None = None,
) -> list[Tensor]:
    """Contiguous gradients for the inputs that are `needed`. Without `indices`, `grad` is that of all scores."""
    if not grad.shape[0]:
        return [tensor.new_zeros(tensor.shape) for tensor, need in zip(inputs, needed, strict=True) if need]
    grad, *data = dense([grad, *inputs])
    images, grads = data[0], empty_gradients(data, needed)
    gpu = gpu or gpu_at(images.get_device())
    if indices is None:
        cudnn.score_maps_backward(plan, grad, data, grads, options, gpu)
    else:
        schedule, indices = gpu.backward_schedule(plan, images), indices.contiguous()
        workspace = images.new_empty(schedule.workspace_bytes, dtype=torch.uint8)
        sources = addresses(data), *addresses([grad, indices])
        with adding_to(None if grads[0] is None else grads[0].zero_(), schedule.image_samples, options.views) as target:
            gpu.launch(gpu.kernels.backward, images, schedule, *sources, addresses(grads), target, workspace.data_ptr())
    return [narrowed(tensor, inputs[0].dtype) for tensor in grads if tensor is not None]
