"""Reading a user's whole module as a network of the fused op, or saying why it is none."""

from collections.abc import Iterable

import torch
from torch import nn

from .chain import Network, as_network, describe, find_chain
from .program import INPUT, Slot
from .tracer import trace


def read_stack(stack: nn.Module | Iterable[nn.Module]) -> tuple[Network, int]:
    """The network, and the margin of its last map that convolutions without padding leave out."""
    if not isinstance(stack, (nn.Module, Iterable)):
        raise ValueError(f"expected a module or a list of layers, got {type(stack).__name__}")
    if not isinstance(stack, nn.Module) or isinstance(stack, nn.ModuleList):
        stack = nn.Sequential(*stack)
    program = trace(stack, (Slot(INPUT),), {})
    chain = find_chain(program, program.readers())
    rest = program.steps[chain.stop :]
    if chain.ends_in_maximum and rest and type(rest[0].target) is nn.Flatten:
        rest = rest[1:]
    if rest:
        raise ValueError(f"cannot take {describe(rest[0])}: {chain.reason}")
    if not chain.layers:
        raise ValueError("the stack is empty: expected at least one Conv2d")
    if not isinstance(program.output, Slot) or program.output.index != len(program.steps) - 1:
        raise ValueError("the module must return the result of its last layer, and nothing else")
    for before, layer in zip(chain.layers, chain.layers[1:], strict=False):
        if (channels := before.convolution.out_channels) != layer.convolution.in_channels:
            step = program.steps[before.stop]
            raise ValueError(f"cannot take {describe(step)}: the layer before it gives {channels} channels")
    with torch.enable_grad():  # which tells the constants from what is trained
        return as_network(chain.layers), chain.layers[-1].margin
