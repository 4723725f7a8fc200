"""Check what the estimators are given, by scikit-learn's conventions."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from .arrays import as_fitted_images, as_images, describe


class ImageEstimator(BaseEstimator):
    """An estimator whose X holds images, and not the rows of a table."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags


def training_images(estimator: Any, X: ArrayLike) -> np.ndarray:
    """`as_images`, after scikit-learn's checks."""
    return as_images(_checked(estimator, X))


def training_set(
    estimator: Any, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return images (n, C, H, W), class indices and weights, without the samples of weight zero.

    Sets the estimator's `classes_`, `image_shape_` and `n_features_in_`.
    """
    images = training_images(estimator, X)
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")
    labels = column_or_1d(y, warn=True)
    check_classification_targets(labels)
    check_consistent_length(images, labels)
    weights = _as_weights(sample_weight, len(labels))
    classes, targets = np.unique(labels, return_inverse=True)
    if not weights.all():
        images, targets, weights = images[weights > 0], targets[weights > 0], weights[weights > 0]
    if len(np.unique(targets)) < 2:
        raise ValueError(f"needs at least two classes, but the images are all of one class, '{classes[targets[0]]}'")
    describe(estimator, images.shape[1:], classes)
    return images, targets, weights


def fitted_images(estimator: Any, X: ArrayLike) -> np.ndarray:
    """`as_fitted_images`, after scikit-learn's checks."""
    check_is_fitted(estimator)
    return as_fitted_images(estimator, _checked(estimator, X))


def _checked(estimator: Any, X: ArrayLike) -> np.ndarray:
    return check_array(X, ensure_2d=False, allow_nd=True, estimator=estimator, input_name="X")


def _as_weights(sample_weight: ArrayLike | None, count: int) -> np.ndarray:
    weights = np.asarray(1 if sample_weight is None else sample_weight, dtype=np.float64)
    if weights.shape not in ((), (count,)):
        raise ValueError(f"expected a sample_weight for each of {count} images, got shape {weights.shape}")
    if not (np.isfinite(weights).all() and weights.min() >= 0):
        raise ValueError("every sample_weight must be finite and not negative")
    if not weights.any():
        raise ValueError("at least one sample weight must be non-zero")
    return np.broadcast_to(weights, count).copy()
