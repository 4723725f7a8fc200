"""What the ops accept. Nothing reaches native code without passing these."""

import bisect
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .._native import MAX_KERNEL
from ..arguments import whole_number
from .geometry import MAX_SIDE, canvas_size
from .options import MAX_ANGLES, MAX_STRIDE, POOLS, Options, Views, layer_options, parse_slope, parse_views

MAX_LAYERS = 4096
MAX_CHANNELS = 65536
MAX_THIN_SIDE = 4096  # of an image of any aspect ratio, where its whole canvas is computed
MAX_ASPECT = 128  # of a longer one
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

Shape = Sequence[int]
T = TypeVar("T")


def split_inputs(inputs: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T], T]:
    """Images, weights, biases and readout, from the flat list that the registered ops take."""
    depth = len(inputs) // 2 - 1
    return inputs[0], inputs[1 : 1 + depth], inputs[1 + depth : -1], inputs[-1]


def _name(position: int, count: int) -> str:
    depth = count // 2 - 1
    return ["images", *(f"{kind}[{r}]" for kind in ("weights", "biases") for r in range(depth)), "readout"][position]


def join_inputs(images: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], readout: Tensor) -> list[Tensor]:
    if isinstance(weights, Tensor) or isinstance(biases, Tensor):
        raise TypeError("weights and biases must be sequences with one tensor per layer, got a single tensor")
    if len(weights) != len(biases) or not len(weights):
        raise ValueError(f"expected one bias per weight and at least one layer, got {len(biases)} and {len(weights)}")
    inputs = [images, *weights, *biases, readout]
    for position, tensor in enumerate(inputs):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{_name(position, len(inputs))} must be a tensor, got {type(tensor).__name__}")
    return inputs


def check_tensors(inputs: Sequence[Tensor]) -> None:
    """One floating-point dtype and one device."""
    dtype, device = inputs[0].dtype, inputs[0].device
    if dtype not in DTYPES:
        raise TypeError(f"images must be floating point (16, 32 or 64 bits), got {dtype}; convert them with .float()")
    for position, tensor in enumerate(inputs):
        if tensor.dtype is not dtype:
            raise TypeError(f"{_name(position, len(inputs))} must have the images' dtype {dtype}, got {tensor.dtype}")
        if tensor.device != device:
            name = _name(position, len(inputs))
            raise ValueError(f"{name} must be on the images' device {device}, got {tensor.device}")


def check_images(shape: Shape, views: Views) -> None:
    if len(shape) != 4:
        hint = {2: "; use images[None, None]", 3: "; use images[:, None] for a batch of grey images"}
        raise ValueError(f"images must have shape (N, C, H, W), got {tuple(shape)}{hint.get(len(shape), '')}")
    if 0 in shape[1:]:
        raise ValueError(f"images must have at least one channel, row and column, got shape {tuple(shape)}")
    # A symbolic side is left to the kernels, which see the real one: a guard would limit exported programs.
    if any(isinstance(side, int) and side > MAX_SIDE for side in shape[2:]):
        raise ValueError(f"images may be at most {MAX_SIDE} pixels on a side, got {shape[2]}×{shape[3]}")
    whole_number("the number of angles", len(views.angles), 1, MAX_ANGLES)
    if views.channel_fills and len(views.channel_fills) != shape[1]:
        raise ValueError(f"fill has {len(views.channel_fills)} numbers, but the images have {shape[1]} channels")


def check_whole_canvas(height: int, width: int, views: Views) -> None:
    """For work on every pixel of the canvas, which a thin image would make vastly more than itself."""
    if not (isinstance(height, int) and isinstance(width, int)):
        return
    longer, shorter = max(height, width), min(height, width)
    rows, cols = canvas_size(height, width, views)
    if longer > max(MAX_THIN_SIDE, MAX_ASPECT * shorter) and rows == cols:
        raise ValueError(
            f"a {height}×{width} image turns on a canvas of {rows}×{cols}, {rows * cols // (height * width)} times its "
            f"own pixels; past {MAX_THIN_SIDE} pixels, one side may be at most {MAX_ASPECT} times the other. Cut it "
            "into shorter pieces, or use angles 0 and 180 with expand=False"
        )


def check_shapes(shapes: Sequence[Shape], options: Options) -> None:
    """The shapes of `join_inputs`, against each other and the options."""
    if len(shapes) != 2 * whole_number("the number of layers", len(options.strides), 1, MAX_LAYERS) + 2:
        raise ValueError(f"{len(options.strides)} layers need images, a weight and a bias each, and a readout")
    images, weights, biases, readout = split_inputs(shapes)
    check_images(images, options.views)
    _check_layer_options(options)
    groups = whole_number("groups", options.groups, 1)
    channels = images[1]
    for r, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        if len(weight) != 4 or weight[2] != weight[3] or 0 in weight:
            raise ValueError(f"weights[{r}] must have shape (outputs, inputs, M, M), got {tuple(weight)}")
        if weight[1] != channels:
            raise ValueError(_channel_mismatch(r, weight, channels, images))
        if weight[0] % groups:
            raise ValueError(f"weights[{r}] has {weight[0]} outputs, which do not split into {groups} groups")
        if tuple(bias) != (weight[0],):
            raise ValueError(f"biases[{r}] must have shape ({weight[0]},), got {tuple(bias)}")
        channels = weight[0] // groups
        if weight[2] > MAX_KERNEL or channels > MAX_CHANNELS or weight[1] > MAX_CHANNELS:
            limits = f"kernels of size {MAX_KERNEL} and {MAX_CHANNELS} channels"
            raise ValueError(f"weights[{r}] has shape {tuple(weight)}, past the limits of {limits}")
    if len(readout) != 2 or readout[1] != channels or readout[0] == 0 or readout[0] % groups:
        heads = "heads" if groups == 1 else f"{groups} groups × heads"
        raise ValueError(f"readout must have shape ({heads}, {channels}), got {tuple(readout)}")
    if readout[0] // groups > MAX_CHANNELS:
        raise ValueError(f"readout may have at most {MAX_CHANNELS} heads, got {readout[0] // groups}")


def _check_layer_options(options: Options) -> None:
    """What parsing has checked already, unless the call came through `torch.ops`."""
    if any(len(entries) not in (0, len(options.strides)) for entries in (options.slopes, options.pools)):
        raise ValueError(f"slopes and pools need one entry for each of the {len(options.strides)} layers, or none")
    for stride in options.strides:
        whole_number("a stride", stride, 1, MAX_STRIDE)
    for slope in options.slopes:
        parse_slope(slope)
    for pool in options.pools:
        whole_number("a pool's number", pool, 0, len(POOLS) - 1)


def _channel_mismatch(layer: int, weight: Shape, channels: int, images: Shape) -> str:
    expects = f"weights[{layer}] of shape {tuple(weight)} expects {weight[1]} input channels"
    if layer:
        return f"{expects}, but the layer before it gives {channels} per group"
    hint = "; for channels-last data use images.permute(0, 3, 1, 2)" if images[3] == weight[1] else ""
    return f"{expects}, but images of shape {tuple(images)} as (N, C, H, W) have {channels}{hint}"


def check_last_map(height: int, width: int, options: Options) -> None:
    """Pooling leaves the last map a position, and at least one lies within the bound."""
    needed = 2 * whole_number("bound", options.bound, 0) + 1
    for layer in reversed(layer_options(options)):
        needed = ((2 * needed if layer.pool else needed) - 1) * layer.stride + 1
    rows, cols = canvas_size(height, width, options.views)
    if rows >= needed and cols >= needed:
        return
    side = bisect.bisect_left(range(MAX_SIDE + 1), needed, lo=1, key=lambda s: canvas_size(s, s, options.views)[0])
    fits = f"the smallest image that fits is {side}×{side}" if side <= MAX_SIDE else "no image is large enough"
    cause = f"bound={options.bound}" if min(last_map_size(height, width, options)) > 0 else "pooling"
    raise ValueError(f"{cause} leaves no position in a {height}×{width} image; {fits}")


def last_map_size(height: int, width: int, options: Options) -> tuple[int, int]:
    """Rows and columns of the scores. The sizes may be symbolic."""
    rows, cols = canvas_size(height, width, options.views)
    for layer in layer_options(options):
        window = 2 if layer.pool else 1
        rows, cols = (
            (rows + layer.stride - 1) // layer.stride // window,
            (cols + layer.stride - 1) // layer.stride // window,
        )
    return rows, cols


def check_images_to_measure(images: Tensor) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(f"images must be a tensor, got {type(images).__name__}")
    check_tensors([images])
    check_images(images.shape, parse_views())
    if not len(images):
        raise ValueError("there is no image to measure on")
