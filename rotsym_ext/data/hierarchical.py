"""A simulator of Kohler and Walter's rotationally symmetric hierarchical max-pooling model, on a pixel grid."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import whole_number
from .squares import check_size

BACKGROUND = 0.25  # the brightest grey outside the patch
STEEPNESS = 2.0  # of the last function, per standard deviation of the maximum
CALIBRATION_IMAGES = 2000
MAX_LEVEL = 6


def level_bound(level: int) -> int:
    """How far a part of this level reaches from its centre, in pixels: the paper's output bound."""
    return 2 ** (level - 1) + level - 1


class Simulation(NamedTuple):
    """Images (n, 1, side, side) in [0, 1], their labels, and each one's true P(class 1)."""

    images: Tensor
    labels: Tensor
    probabilities: Tensor

    @property
    def bayes_risk(self) -> float:
        """The least error that any classifier can expect on these images."""
        return float(torch.minimum(self.probabilities, 1 - self.probabilities).mean())

    def excess_risk(self, estimates: Tensor) -> float:
        """How far the plug-in classifier's expected error on these images lies above the Bayes risk."""
        differs = (estimates.reshape(self.probabilities.shape) >= 0.5) != (self.probabilities >= 0.5)
        return float(((2 * self.probabilities - 1).abs() * differs).mean())


class HierarchicalModel:
    """P(class 1 | image) as the maximum, over positions and `angles` angles, of a hierarchy of `level` levels.

    Level 0 is a pixel's grey. Each level above combines the level below at four quadrants, whose offsets are
    turned through the angle and rounded to pixels. An image is dark noise with one patch of bright noise, so
    the maximum is spread over (0, 1) at every resolution and does not creep up to 1 as the positions multiply.
    """

    def __init__(self, level: int = 1, angles: int = 8) -> None:
        self.level, self.angles = whole_number("level", level, 1, MAX_LEVEL), whole_number("angles", angles, 1)
        self.bound = level_bound(level)

    def sample(self, count: int, resolution: int, seed: int | Sequence[int] = 0) -> Simulation:
        """Draw images, and a label for each from its probability."""
        check_size(count, whole_number("resolution", resolution, least=2 * self.bound + 1))
        random = np.random.default_rng(seed)
        images = self._images(count, resolution, random)
        probabilities = self.probability(images)
        return Simulation(images, (torch.from_numpy(random.random(count)) < probabilities).long(), probabilities)

    def probability(self, images: Tensor) -> Tensor:
        """The a posteriori probability (N,) of images (N, 1, H, W)."""
        if images.ndim != 4 or images.shape[1] != 1 or min(images.shape[2:]) <= 2 * self.bound:
            raise ValueError(f"expected images (N, 1, H, W) of sides above {2 * self.bound}, got {tuple(images.shape)}")
        centre, scale = self._calibration
        return torch.sigmoid(STEEPNESS * (self._best_score(images) - centre) / scale)

    def offsets(self, level: int, view: int) -> list[tuple[int, int]]:
        """The (row, column) offsets of one level's four quadrants, counter-clockwise from the upper right."""
        reach = level_bound(level) - (level_bound(level - 1) if level > 1 else 0)
        turns = [2 * math.pi * (view / self.angles + quadrant / 4 + 1 / 8) for quadrant in range(4)]
        # Rounding twice lets an exact half fall the same way in every quadrant.
        return [(round(round(-reach * math.sin(t), 9)), round(round(reach * math.cos(t), 9))) for t in turns]

    @cached_property
    def _calibration(self) -> tuple[float, float]:
        """The constants of the last function, which make the classes about equally likely."""
        images = self._images(CALIBRATION_IMAGES, 4 * self.bound + 3, np.random.default_rng(0))
        scores = self._best_score(images)
        return float(scores.median()), float(scores.std())

    def _images(self, count: int, resolution: int, random: np.random.Generator) -> Tensor:
        side = 2 * self.bound + 1
        images = random.random((count, resolution, resolution), np.float32)
        tops, lefts = random.integers(0, resolution - side + 1, (2, count, 1))
        pixels = np.arange(resolution)
        rows, columns = (tops <= pixels) & (pixels < tops + side), (lefts <= pixels) & (pixels < lefts + side)
        np.multiply(images, BACKGROUND, out=images, where=~(rows[:, :, None] & columns[:, None, :]))
        return torch.from_numpy(images)[:, None]

    def _best_score(self, images: Tensor) -> Tensor:
        """The maximum of the top level before its sigmoid, which is increasing and so can wait."""
        chunks = images[:, 0].split(max(1, 2**20 // math.prod(images.shape[2:])))
        best = [
            torch.stack([self._scores(c, view).amax((1, 2)) for view in range(self.angles)]).amax(0) for c in chunks
        ]
        return torch.cat(best)

    def _scores(self, values: Tensor, view: int) -> Tensor:
        for level in range(1, self.level + 1):
            first, second, third, fourth = (values.roll((-y, -x), (1, 2)) for y, x in self.offsets(level, view))
            scores = first * second + third * (1 - fourth)
            values = torch.sigmoid(4 * scores - 3)
        return scores[:, self.bound : -self.bound, self.bound : -self.bound]  # what the rolls wrapped lies outside
