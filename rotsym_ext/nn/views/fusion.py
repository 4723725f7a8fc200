"""Running a module on a chunk of views, with the chain at its start on the kernels where that is faster."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ... import ops
from ...ops.functional import needs_plain_torch
from ...ops.torch_internals import has_global_hooks
from ..tracing.chain import Chain, as_network, describe, find_chain
from ..tracing.inspection import parameters_of
from ..tracing.program import INPUT, Constant, Program, Slot
from ..tracing.tracer import trace
from .calls import Call, Chunk, on_views

_GLOBAL_HOOKS = "hooks are registered for all modules"
# Input times output channels. PyTorch's GEMM runs wider layers as fast, and it need not recompute them for a gradient.
_WIDEST = 128 * 128


def run_module(module: nn.Module, call: Call, chunk: Chunk) -> Any:
    """The module's output for the chunk's views."""
    images = Slot(INPUT)
    args, kwargs = call.arguments(images, chunk)
    if _may_fuse(call):
        program = trace(module, *_each(args, kwargs, lambda each: each if each is images else Constant(each)))
        readers = program.readers()
        chain = _worthwhile_part(program, find_chain(program, readers))
        if chain.layers and _fits(chain, call):
            return _run_fused(program, readers, chain, call, chunk)
    batch = call.turned(chunk)
    args, kwargs = _each(args, kwargs, lambda each: batch if each is images else each)
    return module(*args, **kwargs)


def describe_route(module: nn.Module) -> list[str]:
    """Lines that say what a call would fuse, and why no more."""
    if has_global_hooks():
        return [f"fused: nothing, as {_GLOBAL_HOOKS}"]
    program = trace(module, (Slot(INPUT), *[Constant(torch.empty(0))] * _further_arguments(module)), {})
    possible = find_chain(program, program.readers())
    steps, chain, fused = program.steps, _worthwhile_part(program, possible), "nothing"
    if chain.layers:
        count = len(chain.layers)
        fused = ", ".join(step.name or describe(step) for step in steps[chain.start : chain.stop])
        fused += f" ({count} convolution{'s' * (count > 1)}{' and a global maximum' * chain.ends_in_maximum})"
    lines = [f"fused: {fused}"]
    if chain.stop < possible.stop:
        lines.append(f"left to PyTorch: from {describe(steps[chain.stop])}, as {chain.reason}")
    if possible.stop < len(steps):
        lines.append(f"cannot be fused: from {describe(steps[possible.stop])}, as {possible.reason}")
    return lines


def _worthwhile_part(program: Program, chain: Chain) -> Chain:
    """The kernels gain by the maps that they need not store: those between layers, and those before pooling."""
    if not chain.layers:
        return chain
    weight = next(chain.layers[0].convolution.parameters(), None)
    if weight is None or weight.dtype not in (torch.float32, torch.float64):
        return _cut(chain, 0, "the kernels compute in float32 or float64")
    for count, layer in enumerate(chain.layers):
        if layer.convolution.in_channels * layer.convolution.out_channels > _WIDEST:
            chain = _cut(chain, count, "PyTorch is as fast on so wide a layer")
            break
    if chain.ends_in_maximum or not chain.layers:
        return chain
    if weight.is_cuda:
        return _cut(chain, 0, "on a GPU only a chain that ends in a global maximum gains")
    first, *later = chain.layers
    if not later and first.pool is None and (first.norm is None or _convolves_after(program, chain)):
        return _cut(chain, 0, "one convolution without pooling gains nothing")
    return chain


def _cut(chain: Chain, layers: int, reason: str) -> Chain:
    return Chain(chain.start, chain.layers[:layers], False, reason)


def _further_arguments(module: nn.Module) -> int:
    """How many the forward needs besides the images."""
    further = parameters_of(module)[1:]
    return sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in further)


def _each(args: tuple[Any, ...], kwargs: dict[str, Any], function: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple([function(each) for each in args]), {name: function(each) for name, each in kwargs.items()}


def _may_fuse(call: Call) -> bool:
    """Under autocast the module's layers would run in half precision, and the kernels would not."""
    device = call.images.device
    if call.padding or has_global_hooks() or needs_plain_torch(device) or not _is_ordinary(call.images):
        return False
    return not torch.is_autocast_enabled(device.type)


def _is_ordinary(tensor: Tensor) -> bool:
    """A subclass, such as a quantised weight, may have convolutions of its own."""
    return torch.compiler.is_compiling() or type(tensor) in (Tensor, nn.Parameter)


def _fits(chain: Chain, call: Call) -> bool:
    """Where the images do not suit the layers, the module itself raises the error that its user knows."""
    images = call.images
    channels, sides = images.shape[1], list(call.canvas())
    for layer in chain.layers:
        convolution = layer.convolution
        if parametrize.is_parametrized(convolution):  # its weight is computed, and must be so only once
            weight: Tensor = next(convolution.parameters())
            shape = (convolution.out_channels, convolution.in_channels, *convolution.kernel_size)
        else:
            weight, shape = convolution.weight, tuple(convolution.weight.shape)
        if shape[1:] != (channels, *convolution.kernel_size) or not _is_ordinary(weight):
            return False
        if weight.dtype != images.dtype or weight.device != images.device:
            return False
        channels, statistics = shape[0], None if layer.norm is None else layer.norm.running_var
        if statistics is not None and (statistics.shape[0] != channels or statistics.dtype != images.dtype):
            return False
        sides = [(side + layer.stride - 1) // layer.stride // (2 if layer.pool else 1) for side in sides]
        if layer.margin and min(sides) <= 2 * layer.margin:
            return False
    return True


def _run_fused(program: Program, readers: dict[int, list[int]], chain: Chain, call: Call, chunk: Chunk) -> Any:
    last = program.steps[chain.stop - 1]
    # `amax` shares a gradient among equal maxima, and the kernels give it to the first. Only the images' can tell.
    if chain.ends_in_maximum and call.images.requires_grad and last.name == "amax":
        chain = chain._replace(ends_in_maximum=False)
    weights, biases, readout, offset, options = as_network(chain.layers)
    margin = chain.layers[-1].margin
    options.update(weights=weights, biases=biases, readout=readout)
    if chain.ends_in_maximum:
        result = on_views(partial(_maxima, bound=margin, **options), call.images, call.views, chunk)
        result = result if offset is None else result + offset
        result = result[:, :, None, None] if last.operation.value else result
    else:
        result = on_views(partial(ops.score_maps, **options), call.images, call.views, chunk)
        result = result[:, :, margin:-margin, margin:-margin].contiguous() if margin else result
        result = result if offset is None else result + offset[:, None, None]
        if call.channels_last and _convolves_after(program, chain):
            result = call.in_layout(result)
    values = {chain.stop - 1: result}
    del result  # so that it is freed after its last use
    if len(readers[INPUT]) > 1:
        values[INPUT] = call.turned(chunk)
    return program.run([*range(chain.start), *range(chain.stop, len(program.steps))], values, readers)


def _convolves_after(program: Program, chain: Chain) -> bool:
    rest = [step.target for step in program.steps[chain.stop :] if isinstance(step.target, nn.Module)]
    return any([isinstance(part, nn.Conv2d) for module in rest for part in module.modules()])  # noqa: C419


def _maxima(images: Tensor, **options: Any) -> Tensor:
    return ops.rotate_conv_max(images, per_view=True, **options).values
