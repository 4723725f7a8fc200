"""Score a model on a fixed test set, without the images that training has given away."""

import warnings
from typing import Any

import numpy as np

from ..data.folders import LabelledImages
from ..data.labels import unify_groups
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
    `caveat` tells of what the rest may still share with the training images.
    """

    def __init__(self, data: LabelledImages, classes: np.ndarray, training: LabelledImages | None) -> None:
        if len(unknown := data.labels[~np.isin(data.labels, classes)]):
            raise ValueError(f"the test set has the class '{printable(unknown[0])}', which the training set lacks")
        self.data, self.classes = data, classes
        self.copied, self.related = np.zeros((2, len(data.labels)), dtype=bool)
        self.caveat: str | None = None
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
        self.related = _related(data, training) & ~self.copied
        self.caveat = _caveat(data, training, self.counted)
        if self.caveat and self.counted.any():
            warnings.warn(self.caveat, stacklevel=3)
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


def _related(test: LabelledImages, training: LabelledImages) -> np.ndarray:
    """Groups match in any spelling. A field is one group too, unless both sets have groups that part it."""
    if training.groups is None or test.groups is None:
        return np.zeros(len(test.labels), dtype=bool)
    seen, groups = np.split(unify_groups([*map(str, training.groups), *map(str, test.groups)]), [len(training.labels)])
    whole_fields = np.r_[training.files[~_has_group(training)], test.files[~_has_group(test)]]
    return np.isin(groups, seen) | np.isin(test.files, np.intersect1d(whole_fields, training.files))


def _caveat(test: LabelledImages, training: LabelledImages, counted: np.ndarray) -> str | None:
    if training.groups is None:
        if test.places is not None and (shared := (np.isin(test.files, training.files) & counted).sum()):
            return f"{shared:,} of the test objects lie in a training field, so the error may be higher in new fields"
    elif test.groups is None or (_has_group(training).any() and not _has_group(test)[counted].all()):
        return "the test images have no groups, so they may share the training images'"
    return None


def _has_group(data: LabelledImages) -> np.ndarray:
    """Whether each image was given a group, and does not merely have its file for one."""
    return np.zeros(len(data.labels), dtype=bool) if data.groups is None else data.groups.astype(str) != data.files
