"""The network through cuDNN: for stored scores, and for the maxima of networks too wide or deep for the fused kernel.

It works through the images, views and rows in chunks of bounded size, channels last. Each layer computes only what
the bound needs, and nothing is kept for the backward pass. Our own kernels rotate the images, round all channels up to
quads, apply each bias and activation, and take the maxima.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _native
from .. import reference, torch_internals
from ..checks import split_inputs
from ..options import Options, layer_options, view_count
from .buffers import addresses
from .cuda_sampling import Part, add_turned_back, turn
from .fallback import as_a_kernel, pull_back
from .gpu import Gpu

CHUNK_BYTES = 1 << 27  # of the largest map or, in the dense backward pass, of all


def _spans(begin: int, end: int, most: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + most, end)) for first in range(begin, end, most))


def _convolve(maps: Tensor, weight: Tensor, stride: int, padding: Sequence[int], groups: int, tf32: bool) -> Tensor:
    """Channels last, in the given precision, and by the same deterministic algorithm in every process."""
    left, right, top, bottom = padding
    # cuDNN pads both sides alike. Padding that is too short to give one more output does no harm.
    if not (0 <= left - right < stride and 0 <= top - bottom < stride):
        maps, top, left = F.pad(maps, padding), 0, 0
    dtype, cudnn = maps.dtype, torch.backends.cudnn.enabled and torch.backends.cudnn.is_available()
    if not (cudnn or tf32) and torch.backends.cuda.matmul.fp32_precision == "tf32":
        maps, weight = maps.double(), weight.double()  # cuBLAS then does the work, and obeys that setting alone
    maps = torch_internals.convolution(
        maps,
        weight,
        bias=None,
        stride=(stride, stride),
        padding=(top, left),
        dilation=(1, 1),
        transposed=False,
        output_padding=(0, 0),
        groups=groups,
        benchmark=False,
        deterministic=True,
        cudnn_enabled=cudnn,
        allow_tf32=tf32,
    )
    return maps.to(dtype).contiguous(memory_format=torch.channels_last)


def _padded(inputs: Sequence[Tensor], groups: int, in_quads: Callable[[int], int]) -> list[Tensor]:
    """The images as they are, and room for the parameters that `pad_filters` writes."""
    images, weights, _, readout = split_inputs(inputs)
    like: dict[str, Any] = {"dtype": images.dtype, "device": images.device}
    shapes = [(groups * in_quads(len(w) // groups), in_quads(w.shape[1]), *w.shape[2:]) for w in (*weights, readout)]
    shapes[-1] += (1, 1)
    *filters, last = (torch.empty(shape, memory_format=torch.channels_last, **like) for shape in shapes)
    return [images, *filters, *(torch.empty(shape[0], **like) for shape in shapes[:-1]), last]


class _Band(NamedTuple):
    rows: tuple[int, int]  # of the last map
    box: Any  # of the canvas
    paddings: list[list[int]]  # of each layer


@functools.lru_cache(maxsize=256)
def _bands(gpu: Gpu, plan: _native.Plan, bound: int, most_pixels: int) -> tuple[list[_Band], int]:
    """Bands of rows that cover a view, and how many views of one band have at most `most_pixels` together."""
    rows = gpu.kernels.last_map(plan)[0] - 2 * bound

    def pixels(height: int) -> int:
        top = bound + (rows - height) // 2
        return math.prod(gpu.kernels.band(plan, (top, top + height))[0].shape)

    height = max(1, bisect.bisect_right(range(1, rows + 1), most_pixels, key=pixels))
    bands = [_Band(span, *gpu.kernels.band(plan, span)) for span in _spans(bound, bound + rows, height)]
    return bands, max(1, most_pixels // pixels(height))


class _Chunk(NamedTuple):
    images: tuple[int, int]
    views: tuple[int, int]
    band: _Band

    @property
    def part(self) -> Part:
        return Part(self.views, self.band.box)

    def of(self, maps: Tensor) -> Tensor:
        """Its part of (N, V, heads, rows, cols)."""
        return maps[slice(*self.images), slice(*self.views), :, slice(*self.band.rows)]

    def turned(self, images: Tensor, options: Options, gpu: Gpu) -> Tensor:
        """(images × views, channels in quads, rows, cols), channels last."""
        some, channels = images[slice(*self.images)], gpu.kernels.round_to_quads(images.shape[1])
        maps = images.new_empty(len(some) * len(range(*self.views)), *self.band.box.shape, channels)
        turn(some, maps, options.views, self.part, gpu, nhwc=True)
        return maps.permute(0, 3, 1, 2)


def _chunks(plan: _native.Plan, images: Tensor, channels: int, options: Options, gpu: Gpu) -> Iterator[_Chunk]:
    """For a pass that holds this many channels for each pixel of the canvas."""
    bands, at_once = _bands(gpu, plan, options.bound, CHUNK_BYTES // (channels * images.element_size()))
    views = view_count(options.views)
    spans = _spans(0, len(images), max(1, at_once // views)), _spans(0, views, at_once)
    return itertools.starmap(_Chunk, itertools.product(*spans, bands))


def _launch(kernel: Callable[..., None], plan: _native.Plan, images: Tensor, gpu: Gpu, *arguments: Any) -> None:
    gpu.launch(kernel, images, plan, images.dtype is torch.float64, *arguments)


def _scores(
    plan: _native.Plan, inputs: Sequence[Tensor], options: Options, gpu: Gpu
) -> Iterator[tuple[_Chunk, Tensor]]:
    """Each chunk's scores, channels last, with each group's heads rounded up to quads."""
    kernels, groups = gpu.kernels, options.groups
    images, weights, biases, readout = split_inputs(padded := _padded(inputs, groups, kernels.round_to_quads))
    tf32, widest = gpu.uses_tf32(plan, images), max(weights[0].shape[1], *(len(w) for w in (*weights, readout)))
    _launch(kernels.pad_filters, plan, images, gpu, addresses(inputs), addresses(padded))
    for chunk in _chunks(plan, images, widest, options, gpu):
        maps = chunk.turned(images, options, gpu)
        layers = zip(weights, biases, layer_options(options), chunk.band.paddings, strict=True)
        with torch.autocast(images.device.type, enabled=False):
            for r, (weight, bias, layer, padding) in enumerate(layers):
                maps = _convolve(maps, weight, layer.stride, padding, groups if r else 1, tf32)
                _launch(
                    kernels.apply_epilogue, plan, images, gpu, r, maps.numel() // len(bias), *addresses([maps, bias])
                )
                maps = reference.pool(maps, layer)
            maps = _convolve(maps, readout, 1, (0, 0, 0, 0), groups, tf32)
        yield chunk, maps


def forward(
    plan: _native.Plan, inputs: Sequence[Tensor], values: Tensor, indices: Tensor, options: Options, gpu: Gpu
) -> None:
    """Fills `values` and `indices`."""
    kernels, images = gpu.kernels, inputs[0]
    argmax = indices.new_zeros(values.numel() * kernels.argmax_words(plan, images.dtype is torch.float64))
    for chunk, scores in _scores(plan, inputs, options, gpu):
        ranges = chunk.images, chunk.views, (0, options.groups), chunk.band.rows
        _launch(kernels.update_argmax, plan, images, gpu, *ranges, *addresses([scores, argmax]))
    _launch(kernels.read_argmax, plan, images, gpu, values.numel(), *addresses([argmax, values, indices]))


def score_maps(plan: _native.Plan, inputs: Sequence[Tensor], maps: Tensor, options: Options, gpu: Gpu) -> None:
    """Fills `maps`."""
    for chunk, scores in _scores(plan, inputs, options, gpu):
        target = chunk.of(maps).unflatten(2, (options.groups, -1))
        target.copy_(scores.unflatten(1, (options.groups, -1))[:, :, : target.shape[3]].unflatten(0, target.shape[:2]))


def score_maps_backward(
    plan: _native.Plan,
    grad: Tensor,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    options: Options,
    gpu: Gpu,
) -> None:
    """Fills those of `grads` that are there. Each chunk is recomputed, and differentiated by torch."""
    images, groups, tf32 = inputs[0], options.groups, gpu.uses_tf32(plan, inputs[0])
    totals, needed = [total.zero_() for total in grads if total is not None], [total is not None for total in grads]

    def network(band: _Band, *tensors: Tensor) -> Tensor:
        maps, weights, biases, readout = split_inputs(tensors)
        layers = zip(weights, biases, layer_options(options), band.paddings, strict=True)
        for r, (weight, bias, layer, padding) in enumerate(layers):
            maps = _convolve(maps, weight, layer.stride, padding, groups if r else 1, tf32) + bias[:, None, None]
            maps = reference.pool(reference.activate(maps, layer), layer)
        return _convolve(maps, readout[:, :, None, None], 1, (0, 0, 0, 0), groups, tf32)

    _, weights, _, readout = split_inputs(inputs)
    for chunk in _chunks(plan, images, images.shape[1] + sum(map(len, [*weights, readout])), options, gpu):
        with as_a_kernel(images.device):
            tensors = [chunk.turned(images, options, gpu)[:, : images.shape[1]], *inputs[1:]]
            parts = pull_back(functools.partial(network, chunk.band), tensors, needed, chunk.of(grad).flatten(0, 1))
        for total, part in zip(totals, parts, strict=True):
            if total is grads[0]:
                add_turned_back(part.contiguous(), total[slice(*chunk.images)], options.views, chunk.part, gpu)
            else:
                total += part
