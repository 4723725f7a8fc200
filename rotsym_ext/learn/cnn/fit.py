"""The recipe by which the estimator's network is trained and calibrated."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..evaluation.calibration import fit_temperature
from ..evaluation.holdout import hold_out
from ..training import Recipe, predict, train
from .augment import distort, fade_patch
from .frames import MIN_SIZE, USUAL_SIZE
from .muon import Muon
from .network import Architecture, Network
from .orientation import learn_templates

_BATCH_SIZE = 32
_LEARNING_RATE = 5e-3
_WARMUP = 0.05
_LABEL_SMOOTHING = 0.2
_IMAGES_SHOWN = 18_000
_EPOCH_RANGE = (12, 100)
_SAMPLE_VALUES = 2**22  # of the images from which pixel statistics are taken
_SAMPLE_IMAGES = 512
# Some images are kept back for calibration. They join for a short, gentler second stage, so they are not wasted.
_CALIBRATION_SHARE = 0.2
_CALIBRATION_IMAGES = 1000
_FINISH_SHARE = 0.25
_FINISH_RATE = 1.5e-3
_TEMPLATE_IMAGES = 48  # of each class


def default_epochs(count: int) -> int:
    """About the same work for any usual number of images."""
    return int(np.clip(round(_IMAGES_SHOWN / count), *_EPOCH_RANGE))


class Fit(NamedTuple):
    """A network, and the calibrated logits that it gave the frames in `held_rows` before it had trained on them."""

    network: Network
    held_rows: np.ndarray
    held_logits: np.ndarray


def fit_network(
    frames: Tensor,
    targets: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    *,
    classes: int,
    flip: bool,
    crop: float | None,
    max_size: int | None,
    epochs: int | None,
    seed: int,
    device: torch.device,
    verbose: bool,
) -> Fit:
    """Build a network for `frames` (n, C, side, side), train it on `device`, and leave it on the CPU in eval mode."""
    rng = np.random.default_rng(seed)
    count, channels, side, _ = frames.shape
    crop, epochs = float(crop or 1), epochs or default_epochs(count)
    size = int(max(min(round(crop * side), max_size or USUAL_SIZE), MIN_SIZE))
    network = Network(Architecture.choose(channels, side, classes, crop, size), flip)
    images = network.cropped(frames)
    sample = rng.permutation(count)[: np.clip(_SAMPLE_VALUES // images[0].numel(), 16, _SAMPLE_IMAGES)]
    network.initialise(images[sample], torch.Generator().manual_seed(seed))
    priors = np.bincount(targets, weights, network.architecture.classes) / weights.sum()
    priors = np.log((1 - _LABEL_SMOOTHING) * priors + _LABEL_SMOOTHING / len(priors))
    for expert in network.experts:
        expert.head.bias.data.copy_(torch.from_numpy(priors - priors.max()))
    experts, images = _SeparateExperts(network).to(device), images.to(device)

    def augment(rows: Tensor, generator: torch.Generator) -> Tensor:
        batch = distort(network.compress(images.index_select(0, rows)), generator, network.flip)
        # A faded patch could hide the one thing that the local expert looks for.
        return torch.stack([batch, fade_patch(batch, generator)])

    def learn(rows: np.ndarray, share: float, rate: float, label: str) -> None:
        passes = max(round(epochs * share * count / len(rows)), 1)
        train(
            experts,
            torch.from_numpy(rows),
            torch.from_numpy(targets[rows]),
            _loss,
            _TriangularSchedule(passes, _BATCH_SIZE, rate, weight_decay=0.02, warmup=_WARMUP),
            sample_weights=torch.from_numpy(weights[rows]),
            augment=augment,
            optimiser=partial(Muon, matrices=network.matrices()),
            seed=int(rng.integers(2**62)),
            label=label if verbose else None,
        )

    held = hold_out(targets, groups, min(_CALIBRATION_SHARE, _CALIBRATION_IMAGES / count), rng)
    learn(np.flatnonzero(~held), 1 - _FINISH_SHARE, _LEARNING_RATE, "Training")
    logits = np.empty((0, classes), np.float32)
    if held.any():
        logits = predict(network, frames[held], _BATCH_SIZE).numpy()
        network.temperature.fill_(fit_temperature(logits, targets[held], weights[held]))
    learn(np.arange(count), _FINISH_SHARE, _FINISH_RATE, "Finishing")
    network.finish()
    template_rows = np.concatenate(
        [rng.permutation(np.flatnonzero(targets == label))[:_TEMPLATE_IMAGES] for label in np.unique(targets)]
    )
    network.cpu()
    learn_templates(network, frames[template_rows], torch.from_numpy(targets[template_rows]))
    return Fit(network, np.flatnonzero(held), logits / float(network.temperature))


class _TriangularSchedule(Recipe):
    """The rate climbs, and then falls to zero, in straight lines."""

    def rate(self, progress: float) -> float:
        return self.learning_rate * min(progress / self.warmup, (1 - progress) / (1 - self.warmup))


class _SeparateExperts(nn.Module):
    """The network in training: each expert gets a batch of its own, and gives logits (N, classes) of its own."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batches: Tensor) -> Tensor:
        return torch.stack([expert(batch) for expert, batch in zip(self.network.experts, batches, strict=True)])


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Each expert answers for itself, so that neither can leave a pattern to the other."""
    losses = nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.repeat(len(logits)), label_smoothing=_LABEL_SMOOTHING, reduction="none"
    )
    return losses.view(len(logits), -1).mean(0)
