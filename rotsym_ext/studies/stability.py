"""How a trained classifier's output moves when its images are turned or deformed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..learn.arrays import as_images
from ..progress import track
from ..scattering import Stability, deform, jacobian_norm, random_field
from ..scattering.deformations import MAX_JACOBIAN
from .movement import Movement, in_batches, turned, whole_turn

FIELDS = 3
SMALLEST_SIZE = 1 / 16

Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class StabilityReport:
    """Movements by angle in degrees and by ‖tau‖∞ in pixels.

    An image's change is the share of its probability that moved to other classes. For a scattering model,
    `bounds` has the mean feature distance and its mean bounds at each of those sizes.
    """

    images: int
    rotations: list[Movement]
    deformations: list[Movement]
    bounds: Stability | None


def stability_report(classifier: Any, X: ArrayLike, *, angles: int = 72, seed: int = 0) -> StabilityReport:
    """Probe any fitted classifier that has `predict_proba` with images `(n, H, W)` or `(n, C, H, W)`.

    The images are turned in `angles` equal steps to 360°, and deformed by random smooth fields whose size doubles for
    as long as their Jacobians stay within 1/2.
    """
    images = torch.from_numpy(as_images(X)[0].astype(np.float32, order="C"))
    layout = np.shape(X)[1:]
    batches = in_batches(images)

    def probabilities(move: Move) -> np.ndarray:
        return np.concatenate([classifier.predict_proba(move(batch).numpy().reshape(-1, *layout)) for batch in batches])

    before = probabilities(torch.clone)

    def movement(amount: float, moves: list[Move]) -> Movement:
        return Movement.of_probabilities(amount, before, np.stack([probabilities(move) for move in moves]))

    rotations = whole_turn(lambda angle: movement(angle, [partial(turned, degrees=angle, keep_shape=True)]), angles)

    seeds = np.random.default_rng(seed).integers(2**31, size=FIELDS).tolist()
    fields = [random_field(images.shape[2:], SMALLEST_SIZE, seed=each) / SMALLEST_SIZE for each in seeds]
    steepest = max(*map(jacobian_norm, fields), 1 / max(images.shape[2:]))
    sizes = [SMALLEST_SIZE * 2**step for step in range(1 + int(math.log2(MAX_JACOBIAN / steepest / SMALLEST_SIZE)))]
    deformations = [
        movement(size, [partial(deform, tau=size * tau) for tau in fields]) for size in track(sizes, "Deforming")
    ]

    bounds = None
    if getattr(classifier, "KIND", None) == "scattering":
        figures = [[torch.stack(classifier.features_.stability(X, size * tau)) for tau in fields] for size in sizes]
        bounds = Stability(*torch.stack([torch.cat(each, dim=1).mean(1) for each in figures], dim=1))
    return StabilityReport(len(images), rotations, deformations, bounds)
