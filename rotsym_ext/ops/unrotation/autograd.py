"""Derivatives of the registered ops. Given its winners `unrotate` is linear, so every order runs on the kernels."""

from typing import Any

from torch import Tensor

from ..autograd import Function, recorded
from ..library import LIBRARY
from ..torch_internals import below_autograd
from .library import UNROTATE, UNROTATE_BACKWARD
from .options import Unrotation, as_fields, as_unrotation
from .reference import at_winners


class Unrotate(Function):
    @staticmethod
    def forward(options: Unrotation, maps: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
        with below_autograd():
            return UNROTATE(maps, height, width, *as_fields(options))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.options, ctx.count = inputs[0], inputs[1].shape[1]
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)  # zeros for the winners would be as large as the result
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        maps = None if grad is None else UnrotateBackward.apply(ctx.options, grad, *ctx.saved_tensors, ctx.count)
        return None, maps, None, None


class UnrotateBackward(Function):
    @staticmethod
    def forward(options: Unrotation, grad: Tensor, winners: Tensor, count: int) -> Tensor:
        with below_autograd():
            return UNROTATE_BACKWARD(grad, winners, count, *as_fields(options))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options, ctx.size = inputs[0], tuple(inputs[1].shape[-2:])
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.options.reduce != "max":
            return None, Unrotate.apply(ctx.options, grad, *ctx.size)[0], None, None
        every = Unrotate.apply(ctx.options._replace(reduce=None), grad, *ctx.size)[0]
        return None, at_winners(every, ctx.saved_tensors[0], ctx.options.first, 0.0), None, None


def unrotate(options: Unrotation, maps: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    return (Unrotate.apply if recorded(maps) else Unrotate.forward)(options, maps, height, width)


# Compiled and exported programs call the ops themselves, and find the same derivatives there.
LIBRARY.impl(UNROTATE, lambda maps, h, w, *fields: unrotate(as_unrotation(fields), maps, h, w), "Autograd")
LIBRARY.impl(
    UNROTATE_BACKWARD,
    lambda grad, winners, count, *fields: UnrotateBackward.apply(as_unrotation(fields), grad, winners, count),
    "Autograd",
)
