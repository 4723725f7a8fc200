"""A quick measurement of how a model's answers move when its images are turned."""

import time
from typing import Any, NamedTuple

import numpy as np
import torch

from ...learn.splits import probabilities
from ..movement import Movement, turned

_ANGLES = (0, 15, 30, 45, 60, 75, 90)  # both models repeat themselves after a quarter turn
_MAX_IMAGES = 64
_SECONDS = 6.0  # a slow model is measured on fewer images


class Turning(NamedTuple):
    images: int
    movements: list[Movement]


def measure_turning(classifier: Any, images: np.ndarray) -> Turning:
    """On a sample of `images`, which are on the model's scale."""
    rows = np.random.default_rng(0).permutation(len(images))[:_MAX_IMAGES]
    start, done, batches = time.perf_counter(), 0, []
    size = 1
    while size:
        batch = torch.from_numpy(images[rows[done : done + size]]).float()
        views = torch.cat([turned(batch, degrees, keep_shape=True) for degrees in _ANGLES]).numpy()
        batches.append(probabilities(classifier, views, classifier.classes_).reshape(len(_ANGLES), size, -1))
        done += size
        affordable = int(done * _SECONDS / (time.perf_counter() - start)) - done
        size = max(min(affordable, len(rows) - done, done), 0)
    found = np.concatenate(batches, axis=1)
    moved = zip(_ANGLES, found, strict=True)
    return Turning(done, [Movement.of_probabilities(angle, found[0], after) for angle, after in moved])
