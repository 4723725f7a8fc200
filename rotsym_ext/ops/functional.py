"""The public functions, and the choice between the kernels and plain PyTorch."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from . import autograd, reference
from .backends import KERNELS, has_kernels
from .checks import check_tensors, join_inputs
from .library import FUSED, MAPS, ROTATE
from .options import Angles, Fill, Options, as_arguments, parse_options, parse_views
from .reference import Maxima
from .torch_internals import in_forward_mode, in_func_transform

Result = TypeVar("Result")


def needs_plain_torch(device: torch.device) -> bool:
    """The registered ops serve neither ONNX, nor forward mode, nor torch.func transforms within compiled code.

    Without kernels they would serve, but autograd and the compiler do better on the reference itself.
    """
    if torch.compiler.is_compiling():
        if torch.onnx.is_in_onnx_export() or in_func_transform():
            return True
        if torch.compiler.is_exporting():  # the program may run on another GPU, so the ops choose when it does
            return device.type not in KERNELS
    elif torch.jit.is_tracing() or in_forward_mode():
        return True
    return not has_kernels(device)


def rotate(
    images: Tensor,
    angles: Angles = 8,
    *,
    flip: bool = False,
    expand: bool = True,
    fill: Fill = 0.0,
    interpolation: str = "nearest",
) -> Tensor:
    """Turn (N, C, H, W) images into (N, V, C, rows, cols) views.

    Args:
        angles: a count of evenly spaced angles, or a sequence of degrees; positive is counter-clockwise.
        flip: follow the views of the images with those of their left-right mirror images.
        expand: enlarge the canvas so that no angle crops anything.
        fill: what lies outside the image: a number, one number for each channel, "edge" for the nearest pixel, or
            "reflect" for the image's mirror image.
        interpolation: "nearest" or "bilinear".
    """
    if not isinstance(images, Tensor):
        raise TypeError(f"images must be a tensor, got {type(images).__name__}")
    views = parse_views(angles, flip, expand, fill, interpolation)
    if needs_plain_torch(images.device):
        check_tensors([images])
        return reference.turn(images, views)
    return ROTATE(images, *views) if torch.compiler.is_compiling() else autograd.rotate(views, images)


def rotate_conv_max(
    images: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    readout: Tensor,
    *,
    angles: Angles = 8,
    flip: bool = False,
    expand: bool = True,
    fill: Fill = 0.0,
    interpolation: str = "nearest",
    bound: int = 0,
    strides: Iterable[int] | None = None,
    slopes: Iterable[float] | None = None,
    pools: Iterable[str | None] | None = None,
    groups: int = 1,
    per_view: bool = False,
) -> Maxima:
    """Run a CNN on every view of (N, C, H, W) images, and take each head's maximum over views and positions.

    Args:
        weights, biases: one of each per layer, laid out as for `conv2d`. Every layer pads
            its input with zeros, (M - 1) // 2 before and M // 2 after for a kernel of size M.
        readout: (heads, channels), which turns the last map into one score map per head.
        angles, flip, expand, fill, interpolation: the views, as in `rotate`.
        bound: only positions at least this far from every border of the last map compete.
        strides: one per layer.
        slopes: one per layer, of its leaky ReLU: from 0, the default, which is a ReLU, to 1, which is no activation.
        pools: one per layer, after its activation: None, or "max" or "avg" for 2×2 pooling with stride 2.
        groups: this many independent networks, whose parameters are stacked on dimension 0.
        per_view: keep each view's maximum.

    Returns:
        `values` of shape (N, groups * heads), or (N, V, groups * heads) per view, and `indices` with a further
        dimension (view, row, column). The first of equal scores wins, and takes the whole gradient.
    """
    inputs = join_inputs(images, weights, biases, readout)
    views = {"angles": angles, "flip": flip, "expand": expand, "fill": fill, "interpolation": interpolation}
    return _in_float32(
        _maxima, inputs, parse_options(len(weights), bound, strides, groups, per_view, slopes, pools, **views)
    )


def score_maps(
    images: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    readout: Tensor,
    *,
    angles: Angles = 8,
    flip: bool = False,
    expand: bool = True,
    fill: Fill = 0.0,
    interpolation: str = "nearest",
    strides: Iterable[int] | None = None,
    slopes: Iterable[float] | None = None,
    pools: Iterable[str | None] | None = None,
    groups: int = 1,
) -> Tensor:
    """Every score that `rotate_conv_max` chooses from, as (N, V, groups * heads, rows, cols).

    The op's `indices` index these maps. Any other pooling over positions, such as a mean, is PyTorch on them.
    """
    inputs = join_inputs(images, weights, biases, readout)
    views = {"angles": angles, "flip": flip, "expand": expand, "fill": fill, "interpolation": interpolation}
    return _in_float32(_scores, inputs, parse_options(len(weights), 0, strides, groups, False, slopes, pools, **views))


def _in_float32(run: Callable[[list[Tensor], Options], Result], inputs: list[Tensor], options: Options) -> Result:
    """Half-precision scores would tie and move the winners, so the ops keep float32 under autocast."""
    device = "cpu" if inputs[0].is_cpu else inputs[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return run(inputs, options)
    inputs = [x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in inputs]
    with torch.autocast(device, enabled=False):
        return run(inputs, options)


def _maxima(inputs: list[Tensor], options: Options) -> Maxima:
    if needs_plain_torch(inputs[0].device):
        return reference.maxima(inputs, options)
    return Maxima(
        *(FUSED(inputs, *as_arguments(options)) if torch.compiler.is_compiling() else autograd.fused(options, inputs))
    )


def _scores(inputs: list[Tensor], options: Options) -> Tensor:
    if needs_plain_torch(inputs[0].device):
        return reference.scores(inputs, options)
    return MAPS(inputs, *as_arguments(options)) if torch.compiler.is_compiling() else autograd.maps(options, inputs)
