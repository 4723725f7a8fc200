"""The one training loop: shuffled batches, for any module, loss and optimiser."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from ...progress import track
from .cuda_graphs import Replay
from .optimisers import Optimiser, build_optimiser, step_with_closure
from .recipe import Recipe

Loss = Callable[[Tensor, Tensor], Tensor]
Augment = Callable[[Tensor, torch.Generator], Tensor]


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
    optimiser: torch.optim.Optimizer | Callable[..., Optimiser] | None = None,
    seed: int = 0,
    label: str | None = "Training",
) -> Tensor:
    """Train `model` in place, on its device, leave it in eval mode, and return every step's loss.

    `loss(outputs, targets)` gives one value per sample. `augment(batch, generator)` changes each batch of
    inputs, drawing from a generator on the batch's device. That generator and the shuffling follow `seed`,
    and torch's global one is not used. `label` names the progress bar; None hides it.

    `optimiser` takes the place of AdamW. It is a `torch.optim` optimiser, whose own rates the schedule scales; or
    the class of one, perhaps in a `partial`, which gets the recipe's rate and any weight decay; or a function of
    `(parameters, recipe)` that builds one, or an object with `step(gradients, rate)`.

    On a GPU the steps are replayed as a CUDA graph, so the Python code of `model`, `loss` and `augment` runs for the
    first few only. Steps of a `torch.optim` optimiser, and those that wait for the GPU as `.item()` does, are not.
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
    descent = build_optimiser(optimiser, parameters, recipe)
    rate = torch.zeros((), device=device, dtype=torch.float32)  # a tensor, which a CUDA graph reads afresh

    def mean_loss(batch: Tensor, rows: Tensor) -> Tensor:
        values = loss(model(batch), targets.index_select(0, rows))
        if weights is not None:
            if values.shape != rows.shape:
                raise ValueError(f"sample weights need one loss per sample, got shape {tuple(values.shape)}")
            values = values * weights.index_select(0, rows)
        return values.mean()

    def step(rows: Tensor) -> Tensor:
        batch = inputs.index_select(0, rows)
        if augment is not None:
            batch = augment(batch, generator)
        if isinstance(descent, torch.optim.Optimizer):
            return step_with_closure(descent, partial(mean_loss, batch, rows), next_rate / recipe.learning_rate)
        mean = mean_loss(batch, rows)
        gradients = torch.autograd.grad(mean, parameters, allow_unused=True)
        with torch.no_grad():
            descent.step(gradients, rate)
        return mean.detach()

    size = min(recipe.batch_size, count)
    steps = math.ceil(recipe.epochs * count / size)
    batches = _batches(count, size, shuffler, device)
    replayed = device.type == "cuda" and not isinstance(descent, torch.optim.Optimizer)
    history = torch.empty(steps, device=device)
    model.train()
    with torch.enable_grad(), closing(Replay(step, generator)) if replayed else nullcontext(step) as run:
        for index in track(range(steps), label):
            next_rate = recipe.rate((index + 0.5) / steps)
            rate.fill_(next_rate)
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
