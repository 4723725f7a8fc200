"""The registered ops: schemas, kernels by device, shapes for tracing, and vmap rules.

Their winners are empty unless they reduce by the maximum. Autocast leaves them alone, as it does `rotate`.
"""

from typing import Any

import torch
from torch import Tensor

from ..backends import KERNELS, backend
from ..library import LIBRARY, fold_batch
from ..options import Views, schema
from .options import as_unrotation, check_dtype, check_gradient, maps_shape, unrotated_shape, winners_shape

_OPTIONS = f"str? reduce, int first, {schema(Views)}"
for _signature in (
    f"unrotate(Tensor maps, SymInt height, SymInt width, {_OPTIONS}) -> (Tensor, Tensor)",
    f"unrotate_backward(Tensor grad, Tensor winners, SymInt count, {_OPTIONS}) -> Tensor",
):
    LIBRARY.define(_signature, tags=(torch.Tag.pt2_compliant_tag,))

UNROTATE = torch.ops.rotsym_ext.unrotate.default
UNROTATE_BACKWARD = torch.ops.rotsym_ext.unrotate_backward.default


def _unrotate(maps: Tensor, height: int, width: int, *fields: Any) -> tuple[Tensor, Tensor]:
    check_dtype(maps)
    return backend(maps.device).unrotate(maps, height, width, as_unrotation(fields))


def _unrotate_backward(grad: Tensor, winners: Tensor, count: int, *fields: Any) -> Tensor:
    options = as_unrotation(fields)
    check_gradient(grad, winners, count, options)
    return backend(grad.device).unrotate_backward(grad, winners, maps_shape(grad.shape, count, options), options)


for _key in map(str.upper, KERNELS):
    LIBRARY.impl(UNROTATE, _unrotate, _key)
    LIBRARY.impl(UNROTATE_BACKWARD, _unrotate_backward, _key)


@torch.library.register_fake(UNROTATE, lib=LIBRARY)
def _unrotate_shapes(maps: Tensor, height: int, width: int, *fields: Any) -> tuple[Tensor, Tensor]:
    options = as_unrotation(fields)
    check_dtype(maps)
    shape = unrotated_shape(maps.shape, height, width, options)
    return maps.new_empty(shape), maps.new_empty(winners_shape(shape, options), dtype=torch.int32)


@torch.library.register_fake(UNROTATE_BACKWARD, lib=LIBRARY)
def _unrotate_backward_shape(grad: Tensor, winners: Tensor, count: int, *fields: Any) -> Tensor:
    return grad.new_empty(maps_shape(grad.shape, count, as_unrotation(fields)))


@torch.library.register_vmap(UNROTATE, lib=LIBRARY)
def _map_unrotate(info: Any, dims: tuple[Any, ...], maps: Tensor, *rest: Any) -> tuple[Any, Any]:
    folded, sizes = fold_batch(maps, dims[0])
    return tuple(result.unflatten(0, sizes) for result in UNROTATE(folded, *rest)), (0, 0)


@torch.library.register_vmap(UNROTATE_BACKWARD, lib=LIBRARY)
def _map_unrotate_backward(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    (grad, sizes), (winners, _) = (
        fold_batch(tensor.expand(info.batch_size, *tensor.shape), 0) if dim is None else fold_batch(tensor, dim)
        for tensor, dim in zip(arguments[:2], dims[:2], strict=True)
    )
    return UNROTATE_BACKWARD(grad, winners, *arguments[2:]).unflatten(0, sizes), 0
