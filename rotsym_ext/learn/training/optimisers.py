"""What moves the parameters: an optimiser that a CUDA graph can replay, or any of `torch.optim`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from .recipe import Recipe


class Replayable(Protocol):
    """An optimiser whose changing state, the learning rate included, is all in tensors, as a CUDA graph needs."""

    def step(self, gradients: Sequence[Tensor | None], rate: Tensor) -> None:
        """Move the parameters, given each one's gradient and the learning rate as a tensor on their device."""


Optimiser = torch.optim.Optimizer | Replayable


def build_optimiser(
    given: torch.optim.Optimizer | Callable[..., Optimiser] | None, parameters: list[nn.Parameter], recipe: Recipe
) -> Optimiser:
    """From what `train` was given."""
    if isinstance(given, torch.optim.Optimizer):
        if not {id(each) for group in given.param_groups for each in group["params"]} & set(map(id, parameters)):
            raise ValueError("the optimiser holds none of the model's trainable parameters")
        return given
    kind, keywords = getattr(given, "func", given), getattr(given, "keywords", {})  # looks into a partial
    if given is None or not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        return (given or Adam)(parameters, recipe)
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if recipe.weight_decay:
        groups = [{"params": [each], "weight_decay": _decay(each, recipe)} for each in parameters]
    return given(groups, **{"lr": recipe.learning_rate, **keywords})


def step_with_closure(optimiser: torch.optim.Optimizer, loss: Callable[[], Tensor], share: float) -> Tensor:
    """Take one step at `share` of the optimiser's own rates, and return the loss before it."""
    losses = []

    def closure() -> Any:
        optimiser.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        return losses[-1].detach()

    peaks = [group["lr"] for group in optimiser.param_groups]
    try:
        for group in optimiser.param_groups:
            group["lr"] = share * group["lr"]
        optimiser.step(closure)
    finally:
        for group, peak in zip(optimiser.param_groups, peaks, strict=True):
            group["lr"] = peak
    return losses[0].detach()


def _decay(parameter: Tensor, recipe: Recipe) -> float:
    return recipe.weight_decay if parameter.ndim > 1 else 0.0


class Adam:
    """The default: torch's fused AdamW, with its step counts on the device."""

    def __init__(self, parameters: list[nn.Parameter], recipe: Recipe) -> None:
        self.parameters, self.betas = parameters, recipe.betas
        self.decays = [_decay(parameter, recipe) for parameter in parameters]
        # Per parameter: the gradient's running mean, its running mean square, and the step count.
        self.states = [
            (torch.zeros_like(p), torch.zeros_like(p), p.new_zeros((), dtype=torch.float32)) for p in parameters
        ]

    def step(self, gradients: Sequence[Tensor | None], rate: Tensor) -> None:
        groups: dict[float, list[tuple[Tensor, ...]]] = {}
        for parameter, gradient, state, decay in zip(self.parameters, gradients, self.states, self.decays, strict=True):
            if gradient is None:
                continue
            if gradient.stride() != parameter.stride():  # the fused kernel walks both in memory order
                gradient = torch.empty_like(parameter).copy_(gradient)
            groups.setdefault(decay, []).append((parameter, gradient, *state))
        for decay, group in groups.items():
            parameters, slopes, means, squares, steps = map(list, zip(*group, strict=True))
            adam(
                parameters,
                slopes,
                means,
                squares,
                [],
                steps,
                fused=True,
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=self.betas[0],
                beta2=self.betas[1],
                lr=rate,
                weight_decay=decay,
                eps=1e-8,
                maximize=False,
            )
