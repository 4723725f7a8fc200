"""The CPU's ops for a step whose forward pass saves activations, so that the backward pass need not recompute them.

Only autograd.py calls these, in place of library.py's. The activations are bytes that only the kernels can read.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .backends import cpu, has_kernels
from .library import LIBRARY, gradient_shapes
from .options import Options, as_options, schema
from .plan import check_maps_gradient, check_winners, checked_plan, maps_shape, values_shape
from .torch_internals import in_forward_mode, in_func_transform

for _signature in (
    f"forward_saving(Tensor[] inputs, bool dense, int size, {schema(Options)}) -> Tensor[]",
    "backward_from_saved(Tensor grad, Tensor? indices, Tensor activations, Tensor[] inputs, bool[] needed, "
    f"{schema(Options)}) -> Tensor[]",
):
    LIBRARY.define(_signature, tags=(torch.Tag.pt2_compliant_tag,))

FORWARD = torch.ops.rotsym_ext.forward_saving.default
BACKWARD = torch.ops.rotsym_ext.backward_from_saved.default

_CACHE_LINE = 64
_spare: dict[int, np.ndarray] = {}  # blocks that no tensor uses, by id and oldest first


def size(inputs: Sequence[Tensor], options: Options, dense: bool) -> int:
    """How many bytes a call that autograd records should save.

    The planner needs every shape, so a graph with dynamic ones saves none. Nor does a program that is being exported,
    which may run anywhere.
    """
    images = inputs[0]
    if not images.is_cpu or in_forward_mode() or in_func_transform() or torch.compiler.is_exporting():
        return 0
    if not has_kernels(images.device) or not all(type(side) is int for tensor in inputs for side in tensor.shape):
        return 0
    if any(tensor.dtype != images.dtype for tensor in inputs):  # which autocast may yet mend, within the other ops
        return 0
    return cpu.activation_bytes(checked_plan(inputs, options, dense), images)


def _allocate(size: int) -> Tensor:
    """Memory that an earlier step has used, if possible. The page faults of new memory cost more than saving gains.

    Any thread may take or release a block at any time, so each changes hands in a single operation on the dict.
    """
    for key, spare in _spare.copy().items():
        if len(spare) == size + _CACHE_LINE and (block := _spare.pop(key, None)) is not None:
            break
    else:
        block = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = block[-block.ctypes.data % _CACHE_LINE :][:size]  # lives as long as the tensor's storage
    weakref.finalize(aligned, _release, block)
    return torch.from_numpy(aligned)


def _release(block: np.ndarray) -> None:
    _spare[id(block)] = block
    total = 0
    for key, spare in reversed(_spare.copy().items()):
        total += len(spare) - _CACHE_LINE
        if total > cpu.ACTIVATION_BUDGET:
            _spare.pop(key, None)


def _forward(inputs: Sequence[Tensor], dense: bool, size: int, *fields: Any) -> list[Tensor]:
    """All scores if `dense`, and otherwise the maxima and their indices; and then the activations."""
    options = as_options(fields)
    plan, activations = checked_plan(inputs, options, dense), _allocate(size)
    if dense:
        return [cpu.score_maps(plan, inputs, options, activations), activations]
    return [*cpu.forward(plan, inputs, options, activations), activations]


def _backward(
    grad: Tensor,
    indices: Tensor | None,
    activations: Tensor,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    *fields: Any,
) -> list[Tensor]:
    options = as_options(fields)
    plan = checked_plan(inputs, options, dense=indices is None)
    if indices is None:
        check_maps_gradient(grad, inputs, options)
    else:
        check_winners(grad, indices, inputs, options)
    # A hook on saved tensors may hand them back in any layout. The kernels need them contiguous and aligned.
    if not activations.is_contiguous() or activations.data_ptr() % _CACHE_LINE:
        activations = activations.clone(memory_format=torch.contiguous_format)
    if activations.dtype != torch.uint8:
        raise ValueError(f"expected the activations as the forward pass saved them, in uint8, got {activations.dtype}")
    return cpu.backward(plan, grad, indices, inputs, needed, options, activations)


LIBRARY.impl(FORWARD, _forward, "CPU")
LIBRARY.impl(BACKWARD, _backward, "CPU")


@torch.library.register_fake(FORWARD, lib=LIBRARY)
def _forward_shapes(inputs: list[Tensor], dense: bool, size: int, *fields: Any) -> list[Tensor]:
    options, empty = as_options(fields), inputs[0].new_empty
    if dense:
        return [empty(maps_shape(inputs, options)), empty(size, dtype=torch.uint8)]
    shape = values_shape(inputs, options)
    return [empty(shape), empty((*shape, 3), dtype=torch.int64), empty(size, dtype=torch.uint8)]


torch.library.register_fake(BACKWARD, lambda grad, _, __, *rest: gradient_shapes(grad, *rest), lib=LIBRARY)
