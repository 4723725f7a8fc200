"""The registered torch ops: schemas, kernels by device, shapes for tracing, and vmap rules.

The fused ops take their tensors as one list: images, each layer's weight, each layer's bias, the readout.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .backends import KERNELS, backend
from .checks import check_last_map, check_shapes, check_tensors
from .options import Options, Views, as_options, as_views, schema
from .plan import check_maps_gradient, check_winners, checked_plan, maps_shape, turned_shape, values_shape

_VIEWS, _OPTIONS = schema(Views), schema(Options)

LIBRARY = torch.library.Library("rotsym_ext", "DEF")
for _signature in (
    f"rotate(Tensor images, {_VIEWS}) -> Tensor",
    f"rotate_backward(Tensor grad, SymInt height, SymInt width, {_VIEWS}) -> Tensor",
    f"rotate_conv_max(Tensor[] inputs, {_OPTIONS}) -> (Tensor, Tensor)",
    f"rotate_conv_max_backward(Tensor grad, Tensor indices, Tensor[] inputs, bool[] needed, {_OPTIONS}) -> Tensor[]",
    f"score_maps(Tensor[] inputs, {_OPTIONS}) -> Tensor",
    f"score_maps_backward(Tensor grad, Tensor[] inputs, bool[] needed, {_OPTIONS}) -> Tensor[]",
):
    LIBRARY.define(_signature, tags=(torch.Tag.pt2_compliant_tag,))

ROTATE = torch.ops.rotsym_ext.rotate.default
ROTATE_BACKWARD = torch.ops.rotsym_ext.rotate_backward.default
FUSED = torch.ops.rotsym_ext.rotate_conv_max.default
FUSED_BACKWARD = torch.ops.rotsym_ext.rotate_conv_max_backward.default
MAPS = torch.ops.rotsym_ext.score_maps.default
MAPS_BACKWARD = torch.ops.rotsym_ext.score_maps_backward.default


def _rotate(images: Tensor, *fields: Any) -> Tensor:
    check_tensors([images])
    return backend(images.device).rotate(images, as_views(fields))


def _rotate_backward(grad: Tensor, height: int, width: int, *fields: Any) -> Tensor:
    check_tensors([grad])
    views, shape = as_views(fields), torch.Size([grad.shape[0], grad.shape[2], height, width])
    if grad.shape != turned_shape(shape, views):
        raise ValueError(f"expected a gradient of shape {turned_shape(shape, views)}, got {tuple(grad.shape)}")
    return backend(grad.device).rotate_backward(grad, shape, views)


def _forward(inputs: Sequence[Tensor], *fields: Any) -> tuple[Tensor, Tensor]:
    options = as_options(fields)
    return backend(inputs[0].device).forward(checked_plan(inputs, options), inputs, options)


def _backward(
    grad: Tensor, indices: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool], *fields: Any
) -> list[Tensor]:
    options = as_options(fields)
    plan = checked_plan(inputs, options)
    check_winners(grad, indices, inputs, options)
    return backend(grad.device).backward(plan, grad, indices, inputs, needed, options)


def _maps(inputs: Sequence[Tensor], *fields: Any) -> Tensor:
    options = as_options(fields)
    return backend(inputs[0].device).score_maps(checked_plan(inputs, options, dense=True), inputs, options)


def _maps_backward(grad: Tensor, inputs: Sequence[Tensor], needed: Sequence[bool], *fields: Any) -> list[Tensor]:
    options = as_options(fields)
    plan = checked_plan(inputs, options, dense=True)
    check_maps_gradient(grad, inputs, options)
    return backend(grad.device).backward(plan, grad, None, inputs, needed, options)


for _key in map(str.upper, KERNELS):
    LIBRARY.impl(ROTATE, _rotate, _key)
    LIBRARY.impl(ROTATE_BACKWARD, _rotate_backward, _key)
    LIBRARY.impl(FUSED, _forward, _key)
    LIBRARY.impl(FUSED_BACKWARD, _backward, _key)
    LIBRARY.impl(MAPS, _maps, _key)
    LIBRARY.impl(MAPS_BACKWARD, _maps_backward, _key)
    # Autocast leaves `rotate` and its transpose alone, as they only move pixels.
    for _op in (FUSED, FUSED_BACKWARD, MAPS, MAPS_BACKWARD):
        torch.library.register_autocast(_op, _key.lower(), torch.float32, lib=LIBRARY)


@torch.library.register_fake(ROTATE, lib=LIBRARY)
def _rotate_shape(images: Tensor, *fields: Any) -> Tensor:
    views = as_views(fields)
    check_tensors([images])
    return images.new_empty(turned_shape(images.shape, views))


@torch.library.register_fake(ROTATE_BACKWARD, lib=LIBRARY)
def _rotate_backward_shape(grad: Tensor, height: int, width: int, *fields: Any) -> Tensor:
    return grad.new_empty(grad.shape[0], grad.shape[2], height, width)


@torch.library.register_fake(FUSED, lib=LIBRARY)
def _fused_shapes(inputs: list[Tensor], *fields: Any) -> tuple[Tensor, Tensor]:
    options = as_options(fields)
    check_tensors(inputs)
    check_shapes([tensor.shape for tensor in inputs], options)
    shape = values_shape(inputs, options)
    return inputs[0].new_empty(shape), inputs[0].new_empty((*shape, 3), dtype=torch.int64)


@torch.library.register_fake(MAPS, lib=LIBRARY)
def _maps_shape(inputs: list[Tensor], *fields: Any) -> Tensor:
    options = as_options(fields)
    check_tensors(inputs)
    check_shapes([tensor.shape for tensor in inputs], options)
    height, width = inputs[0].shape[2:]
    if isinstance(height, int) and isinstance(width, int):  # a guard would limit exported programs
        check_last_map(height, width, options)
    return inputs[0].new_empty(maps_shape(inputs, options))


@torch.library.register_fake(MAPS_BACKWARD, lib=LIBRARY)
def gradient_shapes(grad: Tensor, inputs: list[Tensor], needed: list[bool], *fields: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(inputs, needed, strict=True) if need]


torch.library.register_fake(FUSED_BACKWARD, lambda grad, indices, *rest: gradient_shapes(grad, *rest), lib=LIBRARY)


def fold_batch(tensor: Tensor, dim: int) -> tuple[Tensor, torch.Size]:
    """The mapped dimension merged into the batch, and the two sizes that undo it."""
    moved = tensor.movedim(dim, 0)
    return moved.flatten(0, 1), moved.shape[:2]


def _samples(count: int, tensors: Sequence[Tensor], dims: Sequence[int | None]) -> list[list[Tensor]]:
    pairs = list(zip(tensors, dims, strict=True))
    return [[tensor if dim is None else tensor.select(dim, i) for tensor, dim in pairs] for i in range(count)]


def _stacked(results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def _register_batch_rule(op: Any) -> None:
    @torch.library.register_vmap(op, lib=LIBRARY)
    def rule(info: Any, dims: tuple[Any, ...], tensor: Tensor, *rest: Any) -> tuple[Tensor, int]:
        folded, sizes = fold_batch(tensor, dims[0])
        return op(folded, *rest).unflatten(0, sizes), 0


_register_batch_rule(ROTATE)
_register_batch_rule(ROTATE_BACKWARD)


def _map_network(
    run: Callable[[list[Tensor]], Sequence[Tensor]], count: int, inputs: list[Tensor], dims: list[Any]
) -> list[Tensor]:
    """One call if only the images are mapped, and otherwise one for each network."""
    if any(dim is not None for dim in dims[1:]):
        return _stacked([run(one) for one in _samples(count, inputs, dims)])
    images, sizes = fold_batch(inputs[0], dims[0])
    return [result.unflatten(0, sizes) for result in run([images, *inputs[1:]])]


@torch.library.register_vmap(FUSED, lib=LIBRARY)
def _map_fused(info: Any, dims: tuple[Any, ...], inputs: list[Tensor], *fields: Any) -> tuple[Any, Any]:
    return tuple(_map_network(lambda one: FUSED(one, *fields), info.batch_size, inputs, dims[0])), (0, 0)


@torch.library.register_vmap(MAPS, lib=LIBRARY)
def _map_maps(info: Any, dims: tuple[Any, ...], inputs: list[Tensor], *fields: Any) -> tuple[Tensor, int]:
    return _map_network(lambda one: [MAPS(one, *fields)], info.batch_size, inputs, dims[0])[0], 0


def _register_gradient_rule(op: Any, leading: int) -> None:
    """For a backward op with this many tensors before the list of inputs."""

    @torch.library.register_vmap(op, lib=LIBRARY)
    def rule(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
        tensors, mapped = ([*each[:leading], *each[leading]] for each in (arguments, dims))
        samples = _samples(info.batch_size, tensors, mapped)
        grads = _stacked([op(*one[:leading], one[leading:], *arguments[leading + 1 :]) for one in samples])
        return grads, [0] * len(grads)


_register_gradient_rule(FUSED_BACKWARD, 2)
_register_gradient_rule(MAPS_BACKWARD, 1)
