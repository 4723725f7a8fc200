"""Calls into the CPU kernels, which run on torch's own threads."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _native
from ..options import Options, Views
from ..plan import maps_shape, native_views, turned_shape, values_shape
from ..torch_internals import PARALLEL_FOR
from ..unrotation.options import Unrotation, unrotated_shape, winners_shape
from ..unrotation.plan import native_unrotation
from .buffers import addresses, dense, empty_gradients, narrowed

ACTIVATION_BUDGET = 128 << 20  # the bytes that one call may save for its backward pass

if _target := os.environ.get("ROTSYM_CPU_TARGET"):
    _native.set_cpu_target(_target)


def runner(data: Tensor) -> _native.CpuRunner:
    return _native.CpuRunner(PARALLEL_FOR, torch.get_num_threads(), data.dtype is torch.float64)


def activation_bytes(plan: _native.Plan, images: Tensor) -> int:
    """The size of the `activations` that a call should get; zero where recomputing them is faster."""
    return runner(images).activation_bytes(plan, images.shape[0], ACTIVATION_BUDGET)


def _memory(activations: Tensor | None) -> tuple[int, int]:
    return (0, 0) if activations is None else (activations.data_ptr(), activations.nbytes)


def forward(
    plan: _native.Plan, inputs: Sequence[Tensor], options: Options, activations: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    data, shape = dense(inputs), values_shape(inputs, options)
    values, indices = data[0].new_empty(shape), data[0].new_empty((*shape, 3), dtype=torch.int64)
    runner(values).forward(plan, shape[0], addresses(data), values.data_ptr(), indices.data_ptr(), _memory(activations))
    return narrowed(values, inputs[0].dtype), indices


def score_maps(
    plan: _native.Plan, inputs: Sequence[Tensor], options: Options, activations: Tensor | None = None
) -> Tensor:
    data = dense(inputs)
    maps = data[0].new_empty(maps_shape(inputs, options))
    runner(maps).forward(plan, len(maps), addresses(data), maps.data_ptr(), 0, _memory(activations))
    return narrowed(maps, inputs[0].dtype)


def backward(
    plan: _native.Plan,
    grad: Tensor,
    indices: Tensor | None,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    options: Options,
    activations: Tensor | None = None,
) -> list[Tensor]:
    """Contiguous gradients for the inputs that are `needed`. Without `indices`, `grad` is that of all scores."""
    grad, *data = dense([grad, *inputs])
    indices = None if indices is None else indices.contiguous()
    grads = empty_gradients(data, needed)
    grad_at, indices_at = addresses([grad, indices])
    runner(grad).backward(
        plan, grad.shape[0], addresses(data), grad_at, indices_at, addresses(grads), _memory(activations)
    )
    dtype = inputs[0].dtype
    return [narrowed(tensor, dtype) for tensor in grads if tensor is not None]


def rotate(images: Tensor, views: Views) -> Tensor:
    canvas, maps = native_views(images.shape, views)
    (data,) = dense([images])
    turned = data.new_empty(turned_shape(images.shape, views))
    runner(data).rotate(canvas, maps, images.shape[0], data.data_ptr(), turned.data_ptr())
    return narrowed(turned, images.dtype)


def rotate_backward(grad: Tensor, shape: torch.Size, views: Views) -> Tensor:
    canvas, maps = native_views(shape, views)
    (data,) = dense([grad])
    images = data.new_empty(shape)
    runner(data).rotate_backward(canvas, maps, shape[0], data.data_ptr(), images.data_ptr())
    return narrowed(images, grad.dtype)


def unrotate(maps: Tensor, height: int, width: int, options: Unrotation) -> tuple[Tensor, Tensor]:
    shape = unrotated_shape(maps.shape, height, width, options)
    (data,) = dense([maps])
    results, winners = data.new_empty(shape), data.new_empty(winners_shape(shape, options), dtype=torch.int32)
    call = native_unrotation(maps.shape, height, width, options)
    runner(data).unrotate(*call, False, shape[0], data.data_ptr(), results.data_ptr(), winners.data_ptr())
    return narrowed(results, maps.dtype), winners


def unrotate_backward(grad: Tensor, winners: Tensor, shape: Sequence[int], options: Unrotation) -> Tensor:
    """The gradient of maps of this shape."""
    (data,), winners = dense([grad]), winners.contiguous()
    maps = data.new_empty(shape)
    call = native_unrotation(shape, grad.shape[-2], grad.shape[-1], options)
    runner(data).unrotate(*call, True, shape[0], maps.data_ptr(), data.data_ptr(), winners.data_ptr())
    return narrowed(maps, grad.dtype)
