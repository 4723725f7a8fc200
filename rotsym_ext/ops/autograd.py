"""Derivatives of the registered ops.

First-order gradients run on the kernels. Higher orders differentiate the reference at the winners that the
kernels found, so they are right but cost what plain PyTorch costs. In forward mode the public functions run the
reference, and a tangent that reaches an op all the same raises an error.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import activations
from .backends import fallback
from .library import FUSED, FUSED_BACKWARD, LIBRARY, MAPS, MAPS_BACKWARD, ROTATE, ROTATE_BACKWARD
from .options import Options, Views, as_arguments, as_options, as_views
from .torch_internals import below_autograd, in_forward_mode, in_func_transform


class Function(torch.autograd.Function):
    generate_vmap_rule = True

    def __init_subclass__(cls) -> None:
        cls.forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]  # `apply` asks each time

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            "rotsym_ext's registered ops have no forward-mode derivative. Call the public functions themselves "
            "within the dual level or torch.func.jvp, not an exported program or a graph recorded earlier."
        )


def _linear_part(views: Views) -> Views:
    """The fill value is a constant, so it has no part in a derivative."""
    return views if views.fill is None else views._replace(fill=0.0, channel_fills=())


class Rotate(Function):
    @staticmethod
    def forward(views: Views, images: Tensor) -> Tensor:
        with below_autograd():
            return ROTATE(images, *views)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        views, images = inputs
        ctx.linear, ctx.size = _linear_part(views), tuple(images.shape[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, RotateBackward.apply(ctx.linear, grad, *ctx.size)


class RotateBackward(Function):
    @staticmethod
    def forward(views: Views, grad: Tensor, height: int, width: int) -> Tensor:
        with below_autograd():
            return ROTATE_BACKWARD(grad, height, width, *views)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.linear = _linear_part(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, Rotate.apply(ctx.linear, grad), None, None


class Fused(Function):
    @staticmethod
    def forward(options: Options, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        with below_autograd():
            return FUSED(inputs, *as_arguments(options))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.options = inputs[0]
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)  # zeros for the indices would take a kernel of their own
        ctx.save_for_backward(output[1], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        return _input_gradients(ctx, grad, *ctx.saved_tensors)


class Maps(Function):
    @staticmethod
    def forward(options: Options, *inputs: Tensor) -> Tensor:
        with below_autograd():
            return MAPS(inputs, *as_arguments(options))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _input_gradients(ctx, grad, None, *ctx.saved_tensors)


class Saving(Function):
    """`Maps` if `dense` and otherwise `Fused`, with a last output of `size` bytes of activations."""

    @staticmethod
    def forward(settings: tuple[Options, bool, int], *inputs: Tensor) -> tuple[Tensor, ...]:
        options, dense, size = settings
        with below_autograd():
            return tuple(activations.FORWARD(inputs, dense, size, *as_arguments(options)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.options, dense, _ = inputs[0]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[-1], None if dense else output[1], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        saved, indices, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled() or in_forward_mode() or in_func_transform():  # which only the other ops serve
            return _input_gradients(ctx, grad, indices, *inputs)
        needed = ctx.needs_input_grad[1:]
        with below_autograd():
            grads = activations.BACKWARD(grad, indices, saved, inputs, needed, *as_arguments(ctx.options))
        return _by_argument(grads, needed)


def _input_gradients(ctx: Any, grad: Tensor, indices: Tensor | None, *inputs: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad[1:]
    run = FusedBackward.apply if torch.is_grad_enabled() or in_forward_mode() else FusedBackward.forward
    return _by_argument(run(ctx.options, needed, indices, grad, *inputs), needed)


def _by_argument(grads: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """One entry for the options, and one for each input."""
    rest = iter(grads)
    return None, *[next(rest) if need else None for need in needed]


class FusedBackward(Function):
    """From the gradient of the maxima at `indices` or, without them, from that of all scores."""

    @staticmethod
    def forward(options: Options, needed: Sequence[bool], indices: Tensor | None, grad: Tensor, *inputs: Tensor) -> Any:
        with below_autograd():
            if indices is None:
                return tuple(MAPS_BACKWARD(grad, inputs, needed, *as_arguments(options)))
            return tuple(FUSED_BACKWARD(grad, indices, inputs, needed, *as_arguments(options)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options, ctx.needed = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> Any:
        indices, *primals = ctx.saved_tensors

        def gradients(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
            return fallback.gradients(grad, indices, inputs, ctx.needed, ctx.options)

        with torch.autocast(primals[0].device.type, enabled=False):
            return None, None, None, *torch.func.vjp(gradients, *primals)[1](outer)


def recorded(*inputs: Tensor) -> bool:
    """Whether something may be differentiated."""
    wanted = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return wanted or in_forward_mode() or in_func_transform()


def rotate(views: Views, images: Tensor) -> Tensor:
    return (Rotate.apply if recorded(images) else Rotate.forward)(views, images)


def fused(options: Options, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    if not recorded(*inputs):
        return Fused.forward(options, *inputs)
    if size := activations.size(inputs, options, dense=False):
        return Saving.apply((options, False, size), *inputs)[:2]
    return Fused.apply(options, *inputs)


def maps(options: Options, inputs: Sequence[Tensor]) -> Tensor:
    if not recorded(*inputs):
        return Maps.forward(options, *inputs)
    if size := activations.size(inputs, options, dense=True):
        return Saving.apply((options, True, size), *inputs)[0]
    return Maps.apply(options, *inputs)


def _fused_backward(
    grad: Tensor, indices: Tensor | None, inputs: list[Tensor], needed: list[bool], *fields: Any
) -> Any:
    return list(FusedBackward.apply(as_options(fields), tuple(needed), indices, grad, *inputs))


# Compiled and exported programs call the ops themselves, and find the same derivatives there.
LIBRARY.impl(ROTATE, lambda images, *fields: rotate(as_views(fields), images), "Autograd")
LIBRARY.impl(
    ROTATE_BACKWARD, lambda grad, h, w, *fields: RotateBackward.apply(as_views(fields), grad, h, w), "Autograd"
)
LIBRARY.impl(FUSED, lambda inputs, *fields: fused(as_options(fields), inputs), "Autograd")
LIBRARY.impl(FUSED_BACKWARD, _fused_backward, "Autograd")
LIBRARY.impl(MAPS, lambda inputs, *fields: maps(as_options(fields), inputs), "Autograd")
LIBRARY.impl(MAPS_BACKWARD, lambda grad, *rest: _fused_backward(grad, None, *rest), "Autograd")
