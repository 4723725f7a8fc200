"""Check what the estimators are given, by scikit-learn's conventions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ..data.mixed_scales import check_one_scale
from ..data.value_range import Encoding, Extremes, ValueRange
from .arrays import as_images, describe
from .evaluation.holdout import Sets
from .record import TrainingRecord


class ImageEstimator(TransformerMixin, BaseEstimator):
    """An estimator whose X holds images, and not the rows of a table. Its `transform` makes such rows."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class TrainingSet(NamedTuple):
    """Images (n, C, H, W) with their class indices, weights, groups if any, and places in X."""

    images: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    rows: np.ndarray
    encoding: Encoding

    def value_range(self, inputs: np.ndarray) -> ValueRange:
        """The scale of the images, given as the model takes them. A set on two scales is refused."""
        extremes = Extremes.in_batches(inputs)
        check_one_scale(inputs, extremes, self.encoding, [f"X[{row}]" for row in self.rows])
        return ValueRange.of(extremes, self.encoding)


def training_images(estimator: Any, X: ArrayLike) -> tuple[np.ndarray, Encoding]:
    """`as_images`, after scikit-learn's checks."""
    return as_images(_checked(estimator, X))


def training_set(
    estimator: Any, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, groups: ArrayLike | None
) -> TrainingSet:
    """Leaves out the samples of weight zero, and sets what the estimator records of its training set."""
    images, encoding = training_images(estimator, X)
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")
    labels = column_or_1d(y, warn=True)
    check_classification_targets(labels)
    members = groups if groups is None or isinstance(groups, Sets) else column_or_1d(groups)
    check_consistent_length(images, labels, members)
    weights = _as_weights(sample_weight, len(labels))
    classes, targets = np.unique(labels, return_inverse=True)
    rows = np.flatnonzero(weights)
    if len(np.unique(targets[rows])) < 2:
        only = classes[targets[rows[0]]]
        raise ValueError(f"needs at least two classes, but the images are all of one class, '{only}'")
    describe(estimator, images.shape[1:], classes)
    images = images if weights.all() else images[rows]
    members = None if members is None else members[rows]
    estimator.training_ = TrainingRecord.of(estimator, np.bincount(targets[rows], minlength=len(classes)), members)
    estimator.preprocessing_ = None
    return TrainingSet(images, targets[rows], weights[rows], members, rows, encoding)


def fitted_images(estimator: Any, X: ArrayLike) -> tuple[np.ndarray, Encoding]:
    """`as_images` for a fitted estimator, after scikit-learn's checks."""
    check_is_fitted(estimator)
    return as_images(_checked(estimator, X), [estimator.image_shape_, estimator.input_shape()])


def _checked(estimator: Any, X: ArrayLike) -> np.ndarray:
    array = check_array(X, ensure_2d=False, allow_nd=True, ensure_all_finite=False, estimator=estimator, input_name="X")
    return np.ma.array(array, mask=np.ma.getmask(X)) if np.ma.is_masked(X) else array


def _as_weights(sample_weight: ArrayLike | None, count: int) -> np.ndarray:
    weights = np.asarray(1 if sample_weight is None else sample_weight, dtype=np.float64)
    if weights.shape not in ((), (count,)):
        raise ValueError(f"expected a sample_weight for each of {count} images, got shape {weights.shape}")
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise ValueError("every sample_weight must be finite and not negative")
    if not weights.any():
        raise ValueError("at least one sample weight must be non-zero")
    return np.broadcast_to(weights, count).copy()
