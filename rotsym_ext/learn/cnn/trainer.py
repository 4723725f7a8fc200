"""Train one convolutional expert. Each answers for itself, so that none can leave a pattern to another."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..training import Recipe, train
from .augment import distort, fade_patch, jitter
from .experts import Expert
from .frames import few_of
from .muon import Muon
from .network import Network

_BATCH_SIZE = 32
_WARMUP = 0.05
_WEIGHT_DECAY = 0.02
_LABEL_SMOOTHING = 0.2
_IMAGES_SHOWN = 18_000
_EPOCH_RANGE = (12, 100)
# The share of images that are turned obliquely, by whether the expert predicts on oblique views.
_OBLIQUE = {True: 7 / 8, False: 1 / 4}
_SHAPE_STRETCH, _TEXTURE_STRETCH = 0.18, 0.08


class Trainer:
    """Holds an expert of `network`, and the frames as it sees them, on `device`."""

    def __init__(
        self,
        network: Network,
        expert: Expert,
        frames: Tensor,
        targets: np.ndarray,
        weights: np.ndarray,
        epochs: float | None,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        self.targets, self.weights, self.rng, self.flip = targets, weights, rng, network.flip
        self.epochs = epochs or _default_epochs(network, expert, len(frames))
        images = frames.new_empty(*frames.shape[:2], expert.trunk.size, expert.trunk.size)
        for part, batch in zip(images.split(_BATCH_SIZE), frames.split(_BATCH_SIZE), strict=True):
            part.copy_(network.standardise(batch, expert.trunk.size))
        self.small = network.architecture.small
        stretch = _SHAPE_STRETCH if self.small else _TEXTURE_STRETCH
        self.distort = partial(distort, flip=self.flip, oblique=_OBLIQUE[expert.trunk.oblique], stretch=stretch)
        self.expert, generator = expert, torch.Generator().manual_seed(int(rng.integers(2**62)))
        expert.initialise(self.distort(few_of(images), generator), generator)
        priors = np.bincount(targets, weights, network.architecture.classes) / weights.sum()
        priors = np.log((1 - _LABEL_SMOOTHING) * priors + _LABEL_SMOOTHING / len(priors))
        expert.head.bias.data.copy_(torch.from_numpy(priors - priors.max()))
        self.images = images.to(device)
        expert.to(device)

    def train(self, rows: np.ndarray, share: float, rate: float, label: str | None) -> None:
        """Spend that share of the epochs on these rows."""
        passes = max(round(self.epochs * share * len(self.images) / len(rows)), 1)
        train(
            self.expert,
            torch.from_numpy(rows),
            torch.from_numpy(self.targets[rows]),
            partial(nn.functional.cross_entropy, label_smoothing=_LABEL_SMOOTHING, reduction="none"),
            _TriangularSchedule(passes, _BATCH_SIZE, rate, weight_decay=_WEIGHT_DECAY, warmup=_WARMUP),
            sample_weights=torch.from_numpy(self.weights[rows]),
            augment=self._batch,
            optimiser=partial(Muon, matrices=self.expert.matrices()),
            seed=int(self.rng.integers(2**62)),
            label=label,
        )

    @torch.no_grad()
    def logits(self, rows: np.ndarray) -> np.ndarray:
        """Over all of the expert's views."""
        expert, logits = self.expert, np.empty((len(rows), len(self.expert.head.bias)))
        for start in range(0, len(rows), _BATCH_SIZE):
            pooled = expert.pool(self.images[rows[start : start + _BATCH_SIZE]], expert.trunk.turns, self.flip)
            logits[start : start + _BATCH_SIZE] = expert.logits(pooled).cpu().numpy()
        return logits

    def _batch(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        batch = self.distort(self.images.index_select(0, rows), generator)
        if not self.small:
            return jitter(batch, generator)
        # A faded patch could hide the one thing that a maximum looks for.
        return fade_patch(batch, generator) if self.expert.trunk.pool == "mean" else batch


def _default_epochs(network: Network, expert: Expert, count: int) -> float:
    """About the same work for any usual number of images, and at any resolution."""
    architecture = network.architecture
    return float(np.clip(_IMAGES_SHOWN / count, *_EPOCH_RANGE)) * architecture.affordable(expert.trunk)


class _TriangularSchedule(Recipe):
    """The rate climbs, and then falls to zero, in straight lines."""

    def rate(self, progress: float) -> float:
        return self.learning_rate * min(progress / self.warmup, (1 - progress) / (1 - self.warmup))
