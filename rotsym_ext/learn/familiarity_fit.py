"""Choose the images that count as familiar: training images as they are, and turned as users turn them."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..data.warp import rotations, warp
from .evaluation.holdout import folds
from .familiarity import Familiarity
from .prediction import chunks

_MAX_IMAGES = 1500
_FOLDS = 5
# Each interpolation changes an image's finest detail in its own way.
_MODES = ("nearest", "bilinear", "bicubic")

# The features and textures of images, given their rows in the training set if they are there unchanged.
Describe = Callable[[np.ndarray, np.ndarray | None], tuple[Tensor, Tensor]]


def fit_familiarity(
    describe: Describe, images: np.ndarray, targets: np.ndarray, sets: np.ndarray, rng: np.random.Generator
) -> Familiarity:
    """`sets` numbers the images that are not independent. Each stays in one fold, if there are two."""
    rows = rng.permutation(len(images))[:_MAX_IMAGES]
    parts = folds(targets[rows], sets[rows] if np.ptp(sets[rows]) else rows, _FOLDS, rng)
    found = [(*describe(images[rows[at]], rows[at]), parts[at]) for at in chunks(len(rows), images.shape[1:])]
    turned = max(len(rows) // 6, int(np.clip(len(rows) // 3, 20, 60)))  # by each; a small set needs a larger share
    for mode in _MODES:
        chosen = rng.permutation(len(rows))[:turned]
        for at in chunks(len(chosen), images.shape[1:]):
            batch = torch.from_numpy(images[rows[chosen[at]]].astype(np.float32))
            radians = torch.from_numpy(rng.uniform(0, 2 * math.pi, len(batch))).float()
            found.append((*describe(warp(batch, rotations(radians), mode=mode).numpy(), None), parts[chosen[at]]))
    features, textures, parts_found = zip(*found, strict=True)
    return Familiarity.fit(torch.cat(features), torch.cat(textures), np.concatenate(parts_found), len(rows))
