"""The chain of layers at a program's start that the kernels can run, and its weights as they take them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .operations import Operation, pads_by_half
from .program import INPUT, Program, Step
from .sandbox import reads_size


@dataclass
class Layer:
    """A convolution, frozen batch norm, an activation and pooling. It ends before the step `stop`.

    The kernels always pad. So after convolutions that do not, only the positions `margin` or more from every border of
    their map are the module's.
    """

    convolution: nn.Conv2d
    stop: int
    margin: int
    norm: nn.BatchNorm2d | None = None
    slope: float = 1.0
    pool: str | None = None

    @property
    def stride(self) -> int:
        stride = self.convolution.stride
        return stride if isinstance(stride, int) else stride[0]


class Chain(NamedTuple):
    """Layers from the step `start` on, perhaps a global maximum, and why the step after those is no part of it."""

    start: int
    layers: list[Layer]
    ends_in_maximum: bool
    reason: str

    @property
    def stop(self) -> int:
        return (self.layers[-1].stop if self.layers else self.start) + self.ends_in_maximum


class Network(NamedTuple):
    """What the ops take. The `offset` is added to each head."""

    weights: list[Tensor]
    biases: list[Tensor]
    readout: Tensor
    offset: Tensor | None
    options: dict[str, Any]


def find_chain(program: Program, readers: dict[int, list[int]]) -> Chain:
    steps, start = program.steps, 0
    while start < len(steps) and reads_size(steps[start].target):
        start += 1
    layers: list[Layer] = []
    tip = INPUT
    for index in range(start, len(steps)):
        step = steps[index]
        if step.operation.kind == "other":
            return Chain(start, layers, False, step.operation.value)
        if step.reads != [tip]:
            return Chain(start, layers, False, "it does not take the result of the step before it")
        if index > start and len(readers[tip]) > 1:
            return Chain(start, layers, False, "its input is used elsewhere too")
        if step.operation.kind == "global max" and layers:
            return Chain(start, layers, True, "it follows the global maximum")
        if reason := _extend(layers, step.operation, index + 1):
            return Chain(start, layers, False, reason)
        tip = index
    return Chain(start, layers, False, "")


def _extend(layers: list[Layer], operation: Operation, stop: int) -> str | None:
    """Add an operation to the layers, or say why it does not fit."""
    kind, value = operation
    if kind == "convolution":
        margin, size = layers[-1].margin if layers else 0, value.kernel_size[0]
        layer = Layer(value, stop, margin if pads_by_half(value) else margin + size // 2)
        if margin and (layer.stride > 1 or (size > 1 and pads_by_half(value))):
            return "after a convolution without padding, it can neither pad nor stride"
        layers.append(layer)
        return None
    if not layers:
        return None if kind == "identity" else "a chain must start with a convolution"
    layer = layers[-1]
    if kind == "norm":
        if layer.norm is not None or layer.slope != 1 or layer.pool == "max":
            return "batch norm must come straight after a convolution"
        layer.norm = value
    elif kind == "activation":  # one that never falls commutes with a maximum
        if layer.pool == "avg":
            return "an activation must come before average pooling"
        layer.slope *= value
    elif kind == "pool":
        if layer.pool is not None:
            return "a convolution must come between two poolings"
        if layer.margin % 2:
            return "convolutions without padding have shifted its windows by one pixel"
        layer.pool, layer.margin = value, layer.margin // 2
    layer.stop = stop
    return None


def describe(step: Step) -> str:
    if not isinstance(step.target, nn.Module):
        return f"{step.name}()"
    return f"module {step.name}, {type(step.target).__name__}" if step.name else type(step.target).__name__


def as_network(layers: list[Layer]) -> Network:
    """Differentiable, with batch norm folded in. A last 1×1 convolution that nothing follows is the readout."""
    pairs = [_folded(layer) for layer in layers]
    last, offset = layers[-1], None
    if len(layers) > 1 and last.convolution.kernel_size[0] == last.stride == last.slope == 1 and last.pool is None:
        weight, offset = pairs.pop()
        readout, layers = weight.flatten(1), layers[:-1]
    else:
        weight = pairs[-1][0]
        readout = torch.eye(weight.shape[0], dtype=weight.dtype, device=weight.device)
    options = {
        "strides": [layer.stride for layer in layers],
        "slopes": [layer.slope for layer in layers],
        "pools": [layer.pool for layer in layers],
    }
    biases = [weight.new_zeros(weight.shape[0]) if bias is None else bias for weight, bias in pairs]
    return Network([weight for weight, _ in pairs], biases, readout, offset, options)


def _folded(layer: Layer) -> tuple[Tensor, Tensor | None]:
    """Each tensor is read once, as a parametrisation may count its reads."""
    weight, bias = layer.convolution.weight, layer.convolution.bias
    norm: Any = layer.norm
    if norm is None:
        return weight, bias
    gain, shift = norm.weight, norm.bias
    scale = (norm.running_var + norm.eps).rsqrt()
    scale = scale if gain is None else scale * gain
    bias = (-norm.running_mean if bias is None else bias - norm.running_mean) * scale
    return weight * scale[:, None, None, None], bias if shift is None else bias + shift
