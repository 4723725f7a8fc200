"""Score a model on a fixed test set, without the images that training has given away."""

import warnings
from typing import Any

import numpy as np

from ..data.folders import LabelledImages
from ..text import printable
from .evaluation.copies import find_copies
from .evaluation.error_rate import held_out_weights
from .evaluation.holdout import join
from .evaluation.results import Answers, Evaluation
from .record import TEST_SET
from .splits import probabilities


class FixedSet:
    """Test images for a model of `classes`, which were loaded through its preprocessing.

    `copied` marks those that are copies of a `training` image, and `related` the others in a training image's group.
    """

    def __init__(self, data: LabelledImages, classes: np.ndarray, training: LabelledImages | None) -> None:
        if len(unknown := data.labels[~np.isin(data.labels, classes)]):
            raise ValueError(f"the test set has the class '{printable(unknown[0])}', which the training set lacks")
        self.data, self.classes = data, classes
        self.copied, self.related = np.zeros((2, len(data.labels)), dtype=bool)
        if training is None:
            self._copies = find_copies(data.images)
            return
        if data.images.shape[1:] != training.images.shape[1:]:
            raise ValueError(
                f"the test images are of shape {data.images.shape[1:]}, and the training images of "
                f"{training.images.shape[1:]}; load them with load_test"
            )
        seen, self._copies = np.split(
            find_copies(np.concatenate([training.images, data.images])), [len(training.labels)]
        )
        self.copied = np.isin(self._copies, seen)
        if data.groups is not None and training.groups is not None:
            self.related = np.isin(data.groups.astype(str), training.groups.astype(str)) & ~self.copied
        elif training.groups is not None:
            warnings.warn("the test images have no groups, so they may share the training images'", stacklevel=3)
        if not self.counted.any():
            raise ValueError(f"no test image is new to the model: {self.overlap()}")
        if not self.counted.all():
            example = printable(data.describe(int(self.counted.argmin())))
            warnings.warn(f"left out of the test error: {self.overlap()}, such as {example}", stacklevel=3)

    @property
    def counted(self) -> np.ndarray:
        return ~(self.copied | self.related)

    def overlap(self) -> str:
        """What the test set shares with the training set, in words."""
        parts = (self.copied, "look like copies of training images"), (self.related, "are in a training image's group")
        return " and ".join(f"{marks.sum():,} of the test images {what}" for marks, what in parts if marks.any())

    def evaluate(self, fitted: Any) -> Evaluation:
        data, counted = self.data, self.counted
        targets = np.searchsorted(self.classes, data.labels)
        copies = np.unique(self._copies, return_inverse=True)[1]
        found = probabilities(fitted, data.images, self.classes, data.oversized)
        answers = Answers(np.arange(len(targets)), targets, found, join(copies, data.groups), counted)
        weights = held_out_weights(targets[counted], copies[counted], counted[counted], answers.wrong[counted])
        return Evaluation.of(TEST_SET, self.classes, answers, weights)
