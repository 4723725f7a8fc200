"""Fit a classifier to a labelled set of image files, and measure it on images that it has not seen."""

import warnings
from itertools import islice
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from ..data.folders import LabelledImages
from .evaluation.copies import find_copies
from .evaluation.error_rate import held_out_weights
from .evaluation.holdout import Evaluation, hold_out, join
from .image_model import ImageModel
from .prediction import FittedClassifier

_NAMED_CONFLICTS = 10


class NotMeasurableError(ValueError):
    """The images can be trained on, but their copies and groups leave no fair split."""


def train_model(classifier: Any, data: LabelledImages) -> ImageModel:
    """Fit a copy of `classifier` to all of `data`, and warn of any image that is there under two labels."""
    _warn_of_conflicts(data)
    return ImageModel(_fit(classifier, data, slice(None)), data.preprocessing)


def evaluate(classifier: Any, data: LabelledImages, share: float = 0.2, seed: int = 0) -> Evaluation:
    """Fit a copy of `classifier` without about `share` of each class, and test it on those images.

    Each group stays on one side of the split, and so do near copies of one image, which together count as one.
    """
    if not 0 < share <= 0.5:
        raise ValueError(f"the held-out share must be above 0 and at most 0.5, got {share}")
    if data.groups is not None and len(np.unique(data.groups)) < 2:
        raise ValueError(f"a split needs at least two groups, but every image is in the group '{data.groups[0]}'")
    copies = find_copies(data.images)
    groups = join(copies, data.groups)
    held = hold_out(data.labels, groups, share, np.random.default_rng(seed))
    if not held.any():
        unit = "different images" if data.groups is None else "groups that share no image"
        raise NotMeasurableError(
            f"nothing near {share:.0%} of any class can be held out: a class needs at least two {unit}, "
            "with none that makes up nearly all of it"
        )
    fitted = _fit(classifier, data, ~held)
    truth, predicted = data.labels[held], _predict(fitted, data.images[held])
    weights = held_out_weights(data.labels, copies, held, truth != predicted)
    return Evaluation.of(fitted.classes_, truth, predicted, groups[held], weights)


def _fit(classifier: Any, data: LabelledImages, rows: slice | np.ndarray) -> Any:
    extra = {"groups": data.groups[rows]} if data.groups is not None and has_fit_parameter(classifier, "groups") else {}
    return clone(classifier).fit(data.images[rows], data.labels[rows], **extra)


def _predict(fitted: Any, images: np.ndarray) -> np.ndarray:
    if not isinstance(fitted, FittedClassifier):
        return fitted.predict(images)
    # The set is on one scale, so no image of it is refused.
    return fitted.classes_[fitted.assess(images, np.zeros(len(images), bool)).probabilities.argmax(axis=1)]


def _warn_of_conflicts(data: LabelledImages) -> None:
    copies = find_copies(data.images)
    firsts = np.unique(copies, return_index=True)[1][copies]
    rows = np.flatnonzero(data.labels != data.labels[firsts])
    if len(rows):
        names = data.names or [f"image {row}" for row in range(len(copies))]
        pairs = (
            " and ".join(f"{names[i]} ({data.labels[i]})" for i in (int(firsts[row]), row)) for row in rows.tolist()
        )
        listed = "".join(f"\n  {pair}" for pair in islice(pairs, _NAMED_CONFLICTS))
        warnings.warn(f"{len(rows):,} image(s) look like copies of one with another label:{listed}", stacklevel=3)
