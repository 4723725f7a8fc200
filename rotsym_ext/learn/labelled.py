"""Fit a classifier to a labelled set of image files, and measure it on images that it has not seen."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from ..data.folders import LabelledImages
from ..files import StrPath
from ..text import printable
from .cnn.inference import FittedNetwork
from .evaluation.results import Evaluation
from .fixed_set import FixedSet
from .image_model import ImageModel
from .prediction import FittedClassifier
from .record import count_groups, last_name
from .splits import NotMeasurableError, Splitter

_NAMED_CONFLICTS = 10


@dataclass(frozen=True)
class Training:
    """A model of all of `data`, with its evidence.

    `held_out` comes from models that were fitted without some of `data`. If that was asked for but is None, `obstacle`
    says why. `conflicts` pairs the rows of copies that have different labels.
    """

    model: ImageModel
    data: LabelledImages
    conflicts: list[tuple[int, int]]
    held_out: Evaluation | None
    obstacle: str | None
    test_set: FixedSet | None
    test: Evaluation | None

    @property
    def counts(self) -> list[int]:
        """The training images of each class."""
        return np.unique(self.data.labels, return_counts=True)[1].tolist()


def train_and_evaluate(
    classifier: Any,
    data: LabelledImages,
    *,
    holdout: float = 0.0,
    folds: int | None = None,
    test: LabelledImages | None = None,
    seed: int = 0,
    sources: Sequence[StrPath] = (),
    progress: Callable[[int, int], None] = lambda number, fits: None,
) -> Training:
    """Measure a classifier on a held-out share or by cross-validation, fit it to all of `data`, and score it on `test`.

    The model records the results, and the last names of `sources`. Whatever can be refused is, before the first fit.
    `progress` is given each fit's number and the number of fits.
    """
    if holdout and folds is not None:
        raise ValueError("choose either a held-out share or a number of folds")
    if (small := _sized_for(classifier, data)) is not data:
        data, test = small, test and replace(test, default_side=True).small()
    splitter, obstacle = Splitter(data), None
    split = None if folds is None else splitter.into_folds(folds, seed)
    if holdout:
        try:
            split = splitter.hold_out(holdout, seed)
        except NotMeasurableError as error:
            obstacle = str(error)
    test_set = None if test is None else FixedSet(test, splitter.classes, data)
    conflicts = splitter.conflicts()
    _warn_of_conflicts(data, conflicts)

    numbers, fits = count(1), 1 + (split.fits if split else 0)
    held_out = splitter.evaluate(classifier, split, lambda: progress(next(numbers), fits)) if split else None
    progress(fits, fits)
    fitted = splitter.fit(classifier)
    tested = test_set.evaluate(fitted) if test_set else None
    if isinstance(fitted, FittedClassifier) and fitted.training_ is not None:
        fitted.training_ = replace(
            fitted.training_,
            groups=count_groups(data.groups),
            sources=list(map(last_name, sources)),
            measurements=[each.summary() for each in (held_out, tested) if each],
        )
    return Training(ImageModel(fitted, data.preprocessing), data, conflicts, held_out, obstacle, test_set, tested)


def train_model(classifier: Any, data: LabelledImages) -> ImageModel:
    """Fit a copy of `classifier` to all of `data`, and warn of any image that is there under two labels."""
    return train_and_evaluate(classifier, data).model


def evaluate(classifier: Any, data: LabelledImages, share: float = 0.2, seed: int = 0) -> Evaluation:
    """Fit a copy of `classifier` without about `share` of each class, and test it on those images.

    Each group stays on one side of the split, and so do near copies of one image, which together count as one.
    """
    splitter = Splitter(_sized_for(classifier, data))
    return splitter.evaluate(classifier, splitter.hold_out(share, seed))


def cross_validate(classifier: Any, data: LabelledImages, folds: int = 5, seed: int = 0) -> Evaluation:
    """`evaluate`, with each image held out once."""
    splitter = Splitter(_sized_for(classifier, data))
    return splitter.evaluate(classifier, splitter.into_folds(folds, seed))


def evaluate_on(model: ImageModel, test: LabelledImages, training: LabelledImages | None = None) -> Evaluation:
    """Score a model on what `load_test` gave. Given its `training` set, their copies and groups are left out."""
    training = training and _sized_for(model.classifier, training)
    return FixedSet(test, model.classifier.classes_, training).evaluate(model.classifier)


def _sized_for(classifier: Any, data: LabelledImages) -> LabelledImages:
    """Only the CNN chooses its own resolution, and gains from large frames."""
    return data if isinstance(classifier, FittedNetwork) else data.small()


def _warn_of_conflicts(data: LabelledImages, pairs: list[tuple[int, int]]) -> None:
    if pairs:
        named = ([printable(f"{data.describe(row)} ({data.labels[row]})") for row in pair] for pair in pairs)
        listed = "".join(f"\n  {first} and {second}" for first, second in islice(named, _NAMED_CONFLICTS))
        warnings.warn(f"{len(pairs):,} image(s) look like copies of one with another label:{listed}", stacklevel=3)
