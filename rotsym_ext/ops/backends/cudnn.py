"""The forward pass through cuDNN, for networks too wide or deep for the fused kernel.

It works through the images, views and rows in chunks of bounded size, channels last. Each layer computes only what
the bound needs, and nothing is kept for the backward pass. Our own kernels rotate the images, round all channels up to
quads, apply each bias and ReLU, and take the maxima.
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
from .. import torch_internals
from ..checks import split_inputs
from ..options import Options, view_count
from .buffers import addresses
from .gpu import Gpu

CHUNK_BYTES = 1 << 27  # of the largest map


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


def forward(
    plan: _native.Plan, inputs: Sequence[Tensor], values: Tensor, indices: Tensor, options: Options, gpu: Gpu
) -> None:
    """Fills `values` and `indices`."""
    kernels, groups, view_total = gpu.kernels, options.groups, view_count(options.views)
    images, weights, biases, readout = split_inputs(padded := _padded(inputs, groups, kernels.round_to_quads))
    doubles, channels = images.dtype is torch.float64, weights[0].shape[1]
    tf32 = gpu.uses_tf32(plan, images)

    def launch(kernel: Callable[..., None], *arguments: Any) -> None:
        gpu.launch(kernel, images, plan, doubles, *arguments)

    launch(kernels.pad_filters, addresses(inputs), addresses(padded))
    argmax = indices.new_zeros(values.numel() * kernels.argmax_words(plan, doubles))
    pixel_bytes = max(channels, *(len(w) for w in (*weights, readout))) * images.element_size()
    bands, at_once = _bands(gpu, plan, options.bound, CHUNK_BYTES // pixel_bytes)
    chunks = _spans(0, len(images), max(1, at_once // view_total)), _spans(0, view_total, at_once), bands
    with torch.autocast(images.device.type, enabled=False):
        for (first, end), views, band in itertools.product(*chunks):
            maps = images.new_empty((end - first) * (views[1] - views[0]), *band.box.shape, channels)
            launch(kernels.rotate_nhwc, end - first, views, band.box, images[first].data_ptr(), maps.data_ptr())
            maps = maps.permute(0, 3, 1, 2)
            layers = zip(weights, biases, options.strides, band.paddings, strict=True)
            for r, (weight, bias, stride, padding) in enumerate(layers):
                maps = _convolve(maps, weight, stride, padding, groups if r else 1, tf32)
                launch(kernels.apply_epilogue, r, maps.numel() // len(bias), *addresses([maps, bias]))
            maps = _convolve(maps, readout, 1, (0, 0, 0, 0), groups, tf32)
            launch(kernels.update_argmax, (first, end), views, (0, groups), band.rows, *addresses([maps, argmax]))
    launch(kernels.read_argmax, values.numel(), *addresses([argmax, values, indices]))
