"""Arrays of images as the classifiers take them. They keep their own type, so that they are not all copied."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..data.images import MAX_CHANNELS, fits_float32


def as_images(X: ArrayLike) -> np.ndarray:
    """Return X, which is (n, H, W) or (n, C, H, W), as finite images (n, C, H, W)."""
    images = np.asarray(X)
    if images.ndim not in (3, 4) or 0 in images.shape:
        raise ValueError(f"expected X as (n, H, W) or (n, C, H, W), got shape {images.shape}")
    if images.dtype.kind not in "buif" or not fits_float32(images):
        raise ValueError(f"X must hold real numbers that are finite in float32, without NaN; it is {images.dtype}")
    if images.ndim == 3:
        return images[:, None]
    channels, height, width = images.shape[1:]
    if width <= 4 < min(channels, height):
        raise ValueError(f"X of shape {images.shape} has its channels last; pass X.transpose(0, 3, 1, 2)")
    if channels > MAX_CHANNELS:
        raise ValueError(f"expected X as (n, C, H, W) with at most {MAX_CHANNELS} channels, got shape {images.shape}")
    return images


def describe(estimator: Any, image_shape: tuple[int, ...], classes: np.ndarray) -> None:
    """Record what a fitted estimator takes and returns."""
    estimator.classes_, estimator.image_shape_ = classes, tuple(image_shape)
    estimator.n_features_in_ = int(np.prod(image_shape))


def as_fitted_images(estimator: Any, X: ArrayLike) -> np.ndarray:
    """Return images (n, C, H, W) of the shape seen in training, or of that shape turned a quarter."""
    images = as_images(X)
    channels, height, width = estimator.image_shape_
    if images.shape[1:] not in ((channels, height, width), (channels, width, height)):
        raise ValueError(
            f"X has images of shape {images.shape[1:]}, but {type(estimator).__name__} was fitted on "
            f"{estimator.image_shape_} (channels, height, width)"
        )
    return images
