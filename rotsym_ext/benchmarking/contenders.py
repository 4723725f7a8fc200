"""A module and its baselines, as steps to time, and the check that they compute the same."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn import Equivariant, Invariant
from ..nn.nested import leaves
from . import engines
from .plain_modules import OUR_MODULES, WRAPPERS, plain_copy
from .settings import ENGINES, OURS


class Results(NamedTuple):
    outputs: Sequence[Any]
    gradients: Sequence[Tensor | None] = ()


Step = Callable[[], Results]


def make_step(run: Callable[[Tensor], Any], images: Tensor, weights: Sequence[Tensor] | None = None) -> Step:
    """Inference or, with `weights`, the forward pass and the gradients of the sum of its outputs."""
    ones = functools.cache(lambda shape, dtype: images.new_ones(shape, dtype=dtype))
    wanted = [tensor for tensor in (images, *(weights or ())) if tensor.requires_grad]

    def step() -> Results:
        with torch.set_grad_enabled(weights is not None):
            output = run(images)
        outputs = [output] if isinstance(output, Tensor) else leaves(output)
        if weights is None:
            return Results(outputs)
        roots = [each for each in outputs if each.requires_grad]
        if not roots:
            raise ValueError("no output has a gradient")
        gradients = torch.autograd.grad(roots, wanted, [ones(x.shape, x.dtype) for x in roots], allow_unused=True)
        return Results([each.detach() for each in outputs], gradients)

    return step


class Contenders:
    """Makes each contender's step, on a copy of the module that is its own."""

    def __init__(self, module: nn.Module, images: Tensor) -> None:
        self.images = images
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):  # each copy would draw its own
            make_step(module, images.detach().clone())()
        self.module = module if any(isinstance(part, OUR_MODULES) for part in module.modules()) else self._wrap(module)

    def _wrap(self, module: nn.Module) -> nn.Module:
        """A module with no rotation in it is measured as its user would wrap it."""
        outputs = make_step(copy.deepcopy(module).eval(), self.images[:2].detach().clone())().outputs
        has_maps = any(each.ndim == 4 and min(each.shape[2:]) > 1 for each in outputs)
        return (Equivariant if has_maps else Invariant)(module)

    def step(self, name: str, training: bool) -> Step:
        """Inference is in eval mode. Training keeps each part's mode, so frozen batch norm stays frozen."""
        images = self.images.detach().clone()
        if name in ENGINES:
            infer = engines.LOADERS[name](self._exported, images.numpy())
            return lambda: Results(infer())
        # The compiler picks a layout for the op's layers itself, but follows that of a wrapped module's weights.
        has_wrapper = any(isinstance(part, WRAPPERS) for part in self.module.modules())
        channels_last = name == "channels-last" or (name == "compiled" and has_wrapper)
        module = copy.deepcopy(self.module) if name == OURS else plain_copy(self.module, channels_last)
        run: Callable[[Tensor], Any] = module if training else module.eval()
        if name == "compiled":
            make_step(module, images)()
            torch.compiler.reset()
            run = torch.compile(module, dynamic=False)
        if not training:
            return make_step(run, images)
        return make_step(run, images.requires_grad_(self.images.requires_grad), list(module.parameters()))

    @functools.cached_property
    def _exported(self) -> bytes:
        module, images = plain_copy(self.module, channels_last=False).eval(), self.images.detach().clone()
        make_step(module, images)()
        return engines.export(module, images)

    def tolerance(self) -> float:
        """The largest difference between outputs that agree, as a share of the largest output."""
        if self.images.element_size() == 2:
            return 5e-2
        if self.images.is_cuda:
            return 1e-2  # TF32 keeps ten bits
        if any(isinstance(part, OUR_MODULES) and part.interpolation == "bilinear" for part in self.module.modules()):
            return max(1e-3, 2e-6 * max(self.images.shape[2:]))  # `grid_sample` holds its coordinates in float32
        return 1e-4


def output_difference(found: Sequence[Any], expected: Sequence[Tensor]) -> float:
    """The largest difference, as a share of the largest value. Outputs near zero may be all rounding error."""
    differences = [0.0]
    for values, wanted in zip(map(torch.as_tensor, found), expected, strict=True):
        if wanted.is_floating_point() and wanted.numel():  # an index or a label may flip at a tie
            differences.append(float((values - wanted).abs().max()) / max(float(wanted.abs().max()), 0.01))
    return float(torch.tensor(differences).max())  # Python's `max` would drop a NaN


def gradient_difference(found: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> float:
    """The norm of the difference, as a share of the gradient's norm."""
    pairs = [
        (0 if one is None else one, other) for one, other in zip(found, expected, strict=True) if other is not None
    ]
    error = sum(float((other - one).double().square().sum()) for one, other in pairs)
    return (error / (sum(float(other.double().square().sum()) for _, other in pairs) or 1.0)) ** 0.5
