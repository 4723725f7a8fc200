"""The one training loop: Adam on shuffled batches, for any module and loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ..progress import track
from .devices import default_device as default_device
from .devices import resolve_device as resolve_device
from .replay import Replay

Loss = Callable[[Tensor, Tensor], Tensor]
Augment = Callable[[Tensor, torch.Generator], Tensor]


@dataclass(frozen=True)
class Recipe:
    """How long and how fast to train.

    `weight_decay` is AdamW's, and spares parameters of one dimension (biases and scales). The one-cycle
    schedule climbs to `learning_rate` over the first `warmup` share of the steps and falls along a cosine.
    """

    epochs: int
    batch_size: int = 32
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    schedule: Literal["constant", "one-cycle"] = "constant"
    warmup: float = 0.25
    betas: tuple[float, float] = (0.9, 0.999)

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {getattr(self, name)}")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"weight_decay must be finite and at least 0, got {self.weight_decay}")
        if not all(0 <= share < 1 for share in (self.warmup, *self.betas)):
            raise ValueError(f"warmup and betas must be in [0, 1), got {self.warmup} and {self.betas}")
        if self.schedule not in ("constant", "one-cycle"):
            raise ValueError(f"schedule must be 'constant' or 'one-cycle', got {self.schedule!r}")

    def rate(self, progress: float) -> float:
        """The learning rate once the share `progress` of the training is done."""
        if self.schedule == "constant":
            return self.learning_rate
        if progress < self.warmup:
            return self.learning_rate * progress / self.warmup
        return self.learning_rate * (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2


class Optimiser(Protocol):
    """What `train` asks of an optimiser. To be replayed on a GPU, `step` keeps its changing state in tensors."""

    def step(self, gradients: Sequence[Tensor | None], rate: Tensor) -> None:
        """Move the parameters, given each one's gradient and the learning rate as a tensor on their device."""


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """The paper's least-squares loss, one value per sample."""
    if outputs.shape != targets.shape:
        if not outputs.numel() == targets.numel() == len(outputs):  # (N, 1) against (N,) must not broadcast
            raise ValueError(f"outputs of shape {tuple(outputs.shape)} do not match targets {tuple(targets.shape)}")
        outputs, targets = outputs.flatten(), targets.flatten()
    errors = nn.functional.mse_loss(outputs, targets.to(outputs.dtype), reduction="none")
    return errors if errors.ndim == 1 else errors.flatten(1).mean(1)


def train(
    model: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    loss: Loss,
    recipe: Recipe,
    *,
    sample_weights: Tensor | None = None,
    augment: Augment | None = None,
    optimiser: Callable[[list[nn.Parameter], Recipe], Optimiser] | None = None,
    seed: int = 0,
    label: str | None = "Training",
) -> Tensor:
    """Train `model` in place, on its device, leave it in eval mode, and return every step's loss.

    `loss(outputs, targets)` gives one value per sample. `augment(batch, generator)` changes each batch of
    inputs, drawing from a generator on the batch's device. That generator and the shuffling follow `seed`,
    and torch's global one is not used. `label` names the progress bar; None hides it.
    `optimiser(parameters, recipe)` builds something to use in place of `Adam`.

    On a GPU the steps are replayed as a CUDA graph, so the Python code of `model`, `loss` and `augment`
    runs for the first few only. Steps that wait for the GPU, as `.item()` does, are not replayed.
    """
    count = len(inputs)
    if count == 0 or len(targets) != count:
        raise ValueError(f"expected at least one input and a target for each, got {count} and {len(targets)}")
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("the model has no trainable parameters")
    device = parameters[0].device
    inputs, targets = inputs.detach().to(device), targets.detach().to(device)
    weights = None if sample_weights is None else _normalised(sample_weights, count).to(parameters[0])
    shuffler = torch.Generator().manual_seed(seed)
    generator = torch.Generator(device).manual_seed(int(torch.randint(2**62, (), generator=shuffler)))
    descent = (optimiser or Adam)(parameters, recipe)
    rate = torch.zeros((), device=device, dtype=torch.float32)  # a tensor, which a CUDA graph reads afresh

    def step(rows: Tensor) -> Tensor:
        batch = inputs.index_select(0, rows)
        if augment is not None:
            batch = augment(batch, generator)
        values = loss(model(batch), targets.index_select(0, rows))
        if weights is not None:
            if values.shape != rows.shape:
                raise ValueError(f"sample weights need one loss per sample, got shape {tuple(values.shape)}")
            values = values * weights.index_select(0, rows)
        mean = values.mean()
        gradients = torch.autograd.grad(mean, parameters, allow_unused=True)
        with torch.no_grad():
            descent.step(gradients, rate)
        return mean.detach()

    size = min(recipe.batch_size, count)
    steps = math.ceil(recipe.epochs * count / size)
    batches = _batches(count, size, shuffler, device)
    runner = closing(Replay(step, generator)) if device.type == "cuda" else nullcontext(step)
    history = torch.empty(steps, device=device)
    model.train()
    with torch.enable_grad(), runner as run:
        for index in track(range(steps), label):
            rate.fill_(recipe.rate((index + 0.5) / steps))
            history[index] = run(next(batches))
    model.eval()
    if not history.isfinite().all():
        raise ValueError("the training loss is not finite: check the inputs for NaN, or lower the learning rate")
    return history.cpu()


@torch.no_grad()
def predict(model: nn.Module, inputs: Tensor, batch_size: int = 256) -> Tensor:
    """The model's outputs on the CPU, computed batch by batch on its device."""
    device = next(model.parameters()).device
    return torch.cat([model(batch.to(device)).cpu() for batch in inputs.split(batch_size)])


def _normalised(weights: Tensor, count: int) -> Tensor:
    if weights.shape != (count,):
        raise ValueError(f"expected {count} sample weights, got shape {tuple(weights.shape)}")
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError("sample weights must be finite, at least 0, and not all zero")
    return weights / weights.double().mean()


def _batches(count: int, size: int, shuffler: torch.Generator, device: torch.device) -> Iterator[Tensor]:
    """Row numbers without end. An epoch's remainder opens the next one's first batch, so all have one shape."""
    pending = torch.empty(0, dtype=torch.long, device=device)
    while True:
        pending = torch.cat([pending, torch.randperm(count, generator=shuffler).to(device)])
        *full, pending = pending.split([size] * (len(pending) // size) + [len(pending) % size])
        yield from full


class Adam:
    """torch's fused AdamW through its functional form: the class takes seconds to import Dynamo."""

    def __init__(self, parameters: list[nn.Parameter], recipe: Recipe) -> None:
        self.parameters, self.betas = parameters, recipe.betas
        self.decays = [recipe.weight_decay if parameter.ndim > 1 else 0.0 for parameter in parameters]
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
