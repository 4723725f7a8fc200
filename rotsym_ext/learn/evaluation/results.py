"""What a classifier made of images that it had not seen, image by image and in sum."""

from dataclasses import dataclass

import numpy as np

from ..record import Measurement
from .error_rate import error_interval


@dataclass(frozen=True)
class Answers:
    """For the images `rows` of a set: the index of each one's label, and its probabilities (n, classes).

    Images of one of `sets` are not independent. Only those that are `counted` are a fair test of the model.
    """

    rows: np.ndarray
    targets: np.ndarray
    probabilities: np.ndarray
    sets: np.ndarray
    counted: np.ndarray

    @property
    def predicted(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    @property
    def probability(self) -> np.ndarray:
        """Of the predicted class."""
        return self.probabilities.max(axis=1)

    @property
    def wrong(self) -> np.ndarray:
        return self.predicted != self.targets

    @property
    def doubt(self) -> np.ndarray:
        """From 0, where the model is sure of the label, through 0.5, where another class ties with it, to 1.

        It is 0 too for an image that is not counted, as nothing fair is known against its label.
        """
        others, own = self.probabilities.copy(), (np.arange(len(self.rows)), self.targets)
        others[own] = 0
        return np.where(self.counted, (1 + others.max(axis=1) - self.probabilities[own]) / 2, 0)


@dataclass(frozen=True)
class Evaluation:
    """Results on unseen images. `confusion[i, j]` counts those of `classes[i]` that were called `classes[j]`.

    `error` is weighted as `error_rate.held_out_weights` says, so it can differ from the confusion matrix's own.
    """

    method: str
    classes: np.ndarray
    confusion: np.ndarray
    error: float
    interval: tuple[float, float]
    answers: Answers

    @classmethod
    def of(cls, method: str, classes: np.ndarray, answers: Answers, weights: np.ndarray | None = None) -> "Evaluation":
        """`weights` are those of the counted answers."""
        counted, confusion = answers.counted, np.zeros((len(classes), len(classes)), dtype=int)
        np.add.at(confusion, (answers.targets[counted], answers.predicted[counted]), 1)
        wrong = answers.wrong[counted]
        error, interval = np.average(wrong, weights=weights), error_interval(wrong, answers.sets[counted], weights)
        return cls(method, classes, confusion, float(error), interval, answers)

    @property
    def precision(self) -> np.ndarray:
        """Of the images that were given each class, the share that have it; NaN if there are none."""
        return _shares(self.confusion.diagonal(), self.confusion.sum(axis=0))

    @property
    def recall(self) -> np.ndarray:
        """Of each class's images, the share that were given it; NaN if none was tested."""
        return _shares(self.confusion.diagonal(), self.confusion.sum(axis=1))

    def summary(self) -> Measurement:
        counts = self.confusion.sum(axis=1), self.confusion.sum(axis=0), self.confusion.diagonal()
        return Measurement(self.method, self.error, list(self.interval), *(each.tolist() for each in counts))


def _shares(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)
