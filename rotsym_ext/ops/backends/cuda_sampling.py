"""Calls into the CUDA kernels that turn images and maps, and their adjoints."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..geometry import canvas_size
from ..options import Views, view_count
from ..plan import native_views, turned_shape
from ..unrotation.options import Unrotation, unrotated_shape, winners_shape
from ..unrotation.plan import native_unrotation
from .buffers import addresses, dense, narrowed
from .gpu import Gpu, gpu_at

GradAddresses = tuple[int, int, int]  # the fields of a `SourceGrad`
NO_GRAD = (0, 0, 0)


class Part(NamedTuple):
    """A range of the views, cropped to a box of the canvas."""

    views: tuple[int, int]
    box: Any

    @classmethod
    def whole(cls, shape: Sequence[int], views: Views, gpu: Gpu) -> "Part":
        return cls((0, view_count(views)), gpu.kernels.Box(*canvas_size(shape[2], shape[3], views)))


@contextmanager
def adding_to(grad: Tensor | None, samples: int, views: Views) -> Iterator[GradAddresses]:
    """Where a kernel adds the gradient of its source, through so many samples.

    Atomic additions come in any order. Where that is forbidden the kernel lists its terms, for torch's `index_put_`.
    """
    taps = 4 if views.bilinear else 1
    if grad is None or not torch.are_deterministic_algorithms_enabled():
        yield NO_GRAD if grad is None else (grad.data_ptr(), 0, taps)
        return
    terms = grad.new_zeros(samples * taps)
    offsets = torch.arange(len(terms), device=grad.device).remainder_(grad.numel())
    yield terms.data_ptr(), offsets.data_ptr(), taps
    grad.view(-1).index_put_((offsets,), terms, accumulate=True)


def turn(images: Tensor, turned: Tensor, views: Views, part: Part, gpu: Gpu, nhwc: bool = False) -> None:
    room = images.new_empty(len(views.channel_fills), dtype=torch.float64)
    call = *native_views(images.shape, views), *part, len(images), images.dtype is torch.float64
    gpu.launch(gpu.kernels.rotate, images, *call, nhwc, *addresses([images, turned, room]))


def add_turned_back(grad: Tensor, image_grad: Tensor, views: Views, part: Part, gpu: Gpu) -> None:
    """The adjoint of `turn`."""
    call = *native_views(image_grad.shape, views), *part, len(image_grad), grad.dtype is torch.float64
    with adding_to(image_grad, grad.numel(), views) as target:
        gpu.launch(gpu.kernels.rotate_backward, grad, *call, grad.data_ptr(), target)


def rotate(images: Tensor, views: Views, gpu: Gpu | None = None) -> Tensor:
    (data,), gpu = dense([images]), gpu or gpu_at(images.get_device())
    turned = data.new_empty(turned_shape(images.shape, views))
    turn(data, turned, views, Part.whole(images.shape, views, gpu), gpu)
    return narrowed(turned, images.dtype)


def rotate_backward(grad: Tensor, shape: torch.Size, views: Views, gpu: Gpu | None = None) -> Tensor:
    (data,), gpu = dense([grad]), gpu or gpu_at(grad.get_device())
    images = data.new_zeros(shape)
    add_turned_back(data, images, views, Part.whole(shape, views, gpu), gpu)
    return narrowed(images, grad.dtype)


def _unrotate(
    maps: Tensor, results: Tensor, winners: Tensor, options: Unrotation, maps_grad: GradAddresses, gpu: Gpu | None
) -> None:
    gpu = gpu or gpu_at(maps.get_device())
    call = native_unrotation(maps.shape, results.shape[-2], results.shape[-1], options)
    room = maps.new_empty(len(call.views) * gpu.kernels.VIEW_BYTES, dtype=torch.uint8)
    data = len(maps), maps.dtype is torch.float64, *addresses([maps, results, winners, room])
    gpu.launch(gpu.kernels.unrotate, maps, *call, *data, maps_grad)


def unrotate(
    maps: Tensor, height: int, width: int, options: Unrotation, gpu: Gpu | None = None
) -> tuple[Tensor, Tensor]:
    (data,), shape = dense([maps]), unrotated_shape(maps.shape, height, width, options)
    results, winners = data.new_empty(shape), data.new_empty(winners_shape(shape, options), dtype=torch.int32)
    _unrotate(data, results, winners, options, NO_GRAD, gpu)
    return narrowed(results, maps.dtype), winners


def unrotate_backward(
    grad: Tensor, winners: Tensor, shape: Sequence[int], options: Unrotation, gpu: Gpu | None = None
) -> Tensor:
    """The gradient of maps of this shape."""
    (data,) = dense([grad])
    maps = data.new_zeros(shape)
    with adding_to(maps, maps.shape[:3].numel() * grad.shape[-2:].numel(), options.views) as target:
        _unrotate(maps, data, winners.contiguous(), options, target, gpu)
    return narrowed(maps, grad.dtype)
