"""Fit a classifier to a labelled set of image files, and measure it on images that it has not seen."""

from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from ..data.folders import LabelledImages
from .copies import find_copies
from .error_rate import held_out_weights
from .holdout import Evaluation, hold_out, join
from .image_model import ImageModel


def train_model(classifier: Any, data: LabelledImages) -> ImageModel:
    """Fit a copy of `classifier` to all of `data`."""
    return ImageModel(_fit(classifier, data, slice(None)), data.preprocessing)


def evaluate(classifier: Any, data: LabelledImages, share: float = 0.2, seed: int = 0) -> Evaluation:
    """Fit a copy of `classifier` without about `share` of each class, and test it on those images.

    Each group stays on one side of the split, and so do near copies of one image, which together count as one.
    """
    if not 0 < share <= 0.5:
        raise ValueError(f"the held-out share must be above 0 and at most 0.5, got {share}")
    copies = find_copies(data.images)
    groups = join(copies, data.groups)
    held = hold_out(data.labels, groups, share, np.random.default_rng(seed))
    if not held.any():
        unit = "different images" if data.groups is None else "groups that share no image"
        raise ValueError(
            f"nothing near {share:.0%} of any class can be held out: a class needs at least two {unit}, "
            "with none that makes up nearly all of it"
        )
    fitted = _fit(classifier, data, ~held)
    truth, predicted = data.labels[held], fitted.predict(data.images[held])
    weights = held_out_weights(data.labels, copies, held, truth != predicted)
    return Evaluation.of(fitted.classes_, truth, predicted, groups[held], weights)


def _fit(classifier: Any, data: LabelledImages, rows: slice | np.ndarray) -> Any:
    extra = {"groups": data.groups[rows]} if data.groups is not None and has_fit_parameter(classifier, "groups") else {}
    return clone(classifier).fit(data.images[rows], data.labels[rows], **extra)
