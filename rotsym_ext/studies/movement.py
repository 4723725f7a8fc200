"""How far an output moves when its images do: what `measure_invariance` and `rotsym stability` share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..arguments import whole_number
from ..data.warp import turn
from ..progress import track

MAX_ANGLES = 3600
_BATCH_VALUES = 2**21


class Movement(NamedTuple):
    """At one angle or size, over all images: the mean and the largest change, and the share of labels that changed."""

    amount: float
    mean: float
    largest: float
    relabelled: float

    @classmethod
    def of(cls, amount: float, changes: np.ndarray, relabelled: np.ndarray) -> "Movement":
        return cls(amount, float(changes.mean()), float(changes.max()), float(relabelled.mean()))

    @classmethod
    def of_probabilities(cls, amount: float, before: np.ndarray, after: np.ndarray) -> "Movement":
        """An image's change is the share of its probability that moved to other classes."""
        return cls.of(amount, np.abs(after - before).sum(-1) / 2, after.argmax(-1) != before.argmax(-1))


def in_batches(images: Tensor) -> tuple[Tensor, ...]:
    return images.split(max(1, _BATCH_VALUES // images[0].numel()))


def whole_turn(measure: Callable[[float], Movement], angles: int) -> list[Movement]:
    """From 0° to 360°, in `angles` equal steps."""
    count = whole_number("angles", angles, 1, MAX_ANGLES)
    return [measure(360 * step / count) for step in track(range(count + 1), "Turning")]


def turned(images: Tensor, degrees: float, keep_shape: bool = False) -> Tensor:
    """Counter-clockwise: whole quarter turns exactly, and the rest by bicubic interpolation with reflected corners.

    The interpolation is not the kernels', so that no wrapped module is measured on its own views.
    """
    quarters = round(degrees / 90)
    if keep_shape and images.shape[2] != images.shape[3]:
        quarters = 2 * round(degrees / 180)
    precise = images if images.element_size() >= 4 else images.float()
    return turn(precise.rot90(quarters, (2, 3)), degrees - 90 * quarters, "bicubic").to(images.dtype).contiguous()
