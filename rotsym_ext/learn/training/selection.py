"""Model selection by splitting the sample, as Kohler and Walter do it."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ...progress import track
from .loop import Loss, predict, squared_error, train
from .recipe import Recipe

Candidate = TypeVar("Candidate")


@dataclass(frozen=True)
class Selection(Generic[Candidate]):
    """The winning candidate, its model trained on all the data, and every candidate's validation error in turn.

    `stalled` says that the last training failed from a fresh start, and went on from the winner's weights.
    """

    candidate: Candidate
    model: nn.Module
    validation_errors: list[float]
    stalled: bool


class _Score(NamedTuple):
    error: float
    loss: float


def error_rate(outputs: Tensor, labels: Tensor) -> float:
    """The share of wrong classes, from estimates (N,) of P(class 1) or from class scores (N, classes)."""
    outputs = outputs.squeeze(1) if outputs.ndim == 2 else outputs
    if outputs.ndim == 1 and not ((labels == 0) | (labels == 1)).all():
        raise ValueError(f"one output per sample needs the labels 0 and 1, got {labels.unique()[:10].tolist()}")
    classes = outputs >= 0.5 if outputs.ndim == 1 else outputs.argmax(1)
    return float((classes != labels.reshape(classes.shape)).double().mean())


def select_model(
    candidates: Iterable[Candidate],
    build: Callable[[Candidate, torch.Generator], nn.Module],
    inputs: Tensor,
    labels: Tensor,
    recipe: Recipe,
    *,
    loss: Loss = squared_error,
    shuffle: bool = True,
    seed: int = 0,
    label: str | None = "Selecting",
) -> Selection[Candidate]:
    """Train every candidate on four fifths of the data, and the one with the lowest error on the rest again on all.

    `build(candidate, generator)` makes an untrained model, on the device where it is to run. Equal errors are
    settled by the validation loss. With `shuffle=False` the last fifth validates, as in the paper, which suits
    only data in random order.

    The winner trains again from its starting weights. Narrow networks can stall on the way: if the result fits
    the whole data worse than the model that saw only four fifths, that model is trained on instead, or kept as it
    is if that makes it worse too.
    """
    grid = list(candidates)
    count, split = len(inputs), len(inputs) * 4 // 5
    if not grid:
        raise ValueError("there are no candidates to select from")
    if split == 0 or len(labels) != count:
        raise ValueError(f"expected at least 2 inputs and a label for each, got {count} and {len(labels)}")
    seeds = torch.Generator().manual_seed(seed)
    order = torch.randperm(count, generator=seeds) if shuffle else torch.arange(count)
    start_seeds = torch.randint(2**62, (len(grid),), generator=seeds).tolist()

    def start(index: int) -> nn.Module:
        return build(grid[index], torch.Generator().manual_seed(start_seeds[index]))

    def fit(model: nn.Module, rows: Tensor) -> nn.Module:
        train(model, inputs[rows], labels[rows], loss, recipe, seed=seed, label=None)
        return model

    def assess(model: nn.Module, rows: Tensor) -> _Score:
        outputs, truth = predict(model, inputs[rows]), labels[rows].cpu()
        return _Score(error_rate(outputs, truth), float(loss(outputs, truth).mean()))

    scores: list[_Score] = []
    for index in track(range(len(grid)), label):
        model = fit(start(index), order[:split])
        scores.append(assess(model, order[split:]))
        if scores.index(min(scores)) == index:
            best, winner = index, model
    model = fit(start(best), order)
    stalled = assess(model, order).loss > assess(winner, order).loss
    if stalled:
        model = min(fit(copy.deepcopy(winner), order), winner, key=lambda other: assess(other, order).loss)
    return Selection(grid[best], model, [score.error for score in scores], stalled)
