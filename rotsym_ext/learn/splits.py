"""Split a labelled set, fit on one side and predict on the other. Its copies are searched for once."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from ..arguments import whole_number
from ..data.folders import LabelledImages
from .evaluation.copies import find_copies
from .evaluation.error_rate import held_out_weights
from .evaluation.holdout import Sets, folds, hold_out, join
from .evaluation.results import Answers, Evaluation
from .prediction import FittedClassifier


class NotMeasurableError(ValueError):
    """The images can be trained on, but their copies and groups leave no fair split."""


class Split(NamedTuple):
    """Each image's fold, or -1 if it is never held out, and whether the other folds can teach a model its class."""

    method: str
    folds: np.ndarray
    counted: np.ndarray

    @property
    def fits(self) -> int:
        return int(self.folds.max()) + 1


class Splitter:
    """Each group stays on one side of a split, and so do near copies of one image, which together count as one."""

    def __init__(self, data: LabelledImages) -> None:
        self.data = data
        self.classes, self.targets = np.unique(data.labels, return_inverse=True)

    @cached_property
    def copies(self) -> np.ndarray:
        return find_copies(self.data.images)

    @cached_property
    def sets(self) -> np.ndarray:
        return join(self.copies, self.data.groups)

    def conflicts(self) -> list[tuple[int, int]]:
        """The rows of images and their copies, where the two have different labels."""
        firsts = np.unique(self.copies, return_index=True)[1][self.copies]
        return [(int(firsts[row]), int(row)) for row in np.flatnonzero(self.targets != self.targets[firsts])]

    def hold_out(self, share: float, seed: int) -> Split:
        if not 0 < share <= 0.5:
            raise ValueError(f"the held-out share must be above 0 and at most 0.5, got {share}")
        unit = self._unit()
        held = hold_out(self.targets, self.sets, share, np.random.default_rng(seed))
        if not held.any():
            raise NotMeasurableError(
                f"nothing near {share:.0%} of any class can be held out: a class needs at least two {unit}, "
                "with none that makes up nearly all of it"
            )
        return Split("held-out", np.where(held, 0, -1), held)

    def into_folds(self, count: int, seed: int) -> Split:
        """With fewer sets than `count` there are fewer folds."""
        count, unit = whole_number("folds", count, 2), self._unit()
        parts = folds(self.targets, self.sets, min(count, self.sets.max() + 1), np.random.default_rng(seed))
        counted = np.zeros(len(parts), dtype=bool)
        for fold in range(parts.max() + 1):
            taught = np.unique(self.targets[parts != fold])
            if len(taught) > 1:
                counted |= (parts == fold) & np.isin(self.targets, taught)
        if not parts.any() or not counted.any():
            raise NotMeasurableError(f"the images cannot be cross-validated: a class needs at least two {unit}")
        return Split(f"{parts.max() + 1}-fold cross-validation", parts, counted)

    def fit(self, classifier: Any, rows: slice | np.ndarray = slice(None)) -> Any:
        """A fitted copy of `classifier`."""
        extra: dict[str, np.ndarray] = {}
        if has_fit_parameter(classifier, "groups"):
            groups = self.sets.view(Sets) if isinstance(classifier, FittedClassifier) else self.data.groups
            extra = {} if groups is None else {"groups": groups[rows]}
        return clone(classifier).fit(self.data.images[rows], self.data.labels[rows], **extra)

    def evaluate(self, classifier: Any, split: Split, before_fit: Callable[[], None] = lambda: None) -> Evaluation:
        """Predict each fold with a copy of `classifier` that was fitted on the rest."""
        found = np.zeros((len(self.targets), len(self.classes)))
        for fold in range(split.fits):
            before_fit()
            held = split.folds == fold
            if len(taught := np.unique(self.targets[~held])) == 1:
                found[held, taught] = 1
            else:
                found[held] = probabilities(self.fit(classifier, ~held), self.data.images[held], self.classes)
        rows = np.flatnonzero(split.folds >= 0)
        answers = Answers(rows, self.targets[rows], found[rows], self.sets[rows], split.counted[rows])
        weights = held_out_weights(self.targets, self.copies, split.counted, answers.wrong[answers.counted])
        return Evaluation.of(split.method, self.classes, answers, weights)

    def _unit(self) -> str:
        """What a split keeps whole, in words."""
        groups = self.data.groups
        if groups is not None and len(np.unique(groups)) < 2:
            raise ValueError(f"a split needs at least two groups, but every image is in the group '{groups[0]}'")
        return "different images" if groups is None else "groups that share no image"


def probabilities(
    fitted: Any, images: np.ndarray, classes: np.ndarray, unfamiliar: np.ndarray | None = None
) -> np.ndarray:
    """(n, classes) from any classifier, which may know only some of `classes`, for images on its scale."""
    if isinstance(fitted, FittedClassifier):
        known = fitted.assess(images, np.zeros(len(images), bool) if unfamiliar is None else unfamiliar).probabilities
    elif hasattr(fitted, "predict_proba"):
        known = fitted.predict_proba(images)
    else:
        known = fitted.predict(images)[:, None] == fitted.classes_
    found = np.zeros((len(images), len(classes)))
    found[:, np.searchsorted(classes, fitted.classes_)] = known
    return found
