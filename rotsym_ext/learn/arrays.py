"""Arrays of images as the classifiers take them. They keep their own type, so that they are not all copied."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..data.images import MAX_CHANNELS, fits_float32
from ..data.missing import fill_missing
from ..data.value_range import Encoding

_COLOUR_CHANNELS = 4
_LEAST_SIDE = 8


def as_images(X: ArrayLike, shapes: Sequence[tuple[int, ...]] = ()) -> tuple[np.ndarray, Encoding]:
    """Return X, which is (n, H, W) or (n, C, H, W), as finite images (n, C, H, W), and the encoding that it came in.

    Missing pixels, which are NaN or masked, are filled. `shapes` are the (C, H, W) that a fitted model takes, as they
    are or turned a quarter.
    """
    images = np.asanyarray(X)
    if images.ndim not in (3, 4) or 0 in images.shape:
        raise ValueError(f"expected X as (n, H, W) or (n, C, H, W), got shape {images.shape}")
    if images.dtype.kind not in "buif":
        raise ValueError(f"X must hold real numbers, but it is {images.dtype}")
    if images.ndim == 3:
        images = images[:, None]
    channels, height, width = images.shape[1:]
    if not {(channels, height, width), (channels, width, height)} & set(shapes):
        _check_channels(images.shape)
        if shapes:
            raise ValueError(
                f"X has images of shape {images.shape[1:]}, but the model was fitted on {shapes[0]} "
                "(channels, height, width)"
            )
    return _filled(images), Encoding.of_array(images.dtype)


def describe(estimator: Any, image_shape: Sequence[int], classes: np.ndarray) -> None:
    """Record what a fitted estimator takes and returns."""
    estimator.classes_, estimator.image_shape_ = classes, tuple(image_shape)
    estimator.n_features_in_ = int(np.prod(image_shape))


def _check_channels(shape: tuple[int, ...]) -> None:
    channels, height, width = shape[1:]
    if (channels > _COLOUR_CHANNELS and width < min(channels, height)) or _LEAST_SIDE <= channels == height != width:
        raise ValueError(
            f"X of shape {shape} seems to have its channels last; pass X.transpose(0, 3, 1, 2). "
            f"If it does have {channels} channels, turn its images: np.rot90(X, axes=(2, 3))"
        )
    if channels > MAX_CHANNELS:
        raise ValueError(f"expected X as (n, C, H, W) with at most {MAX_CHANNELS} channels, got shape {shape}")


def _filled(images: np.ndarray) -> np.ndarray:
    """`images` itself if nothing is missing, and else a float32 copy."""
    masks, images = np.ma.getmask(images), np.asarray(images)
    filled = images
    for index, image in enumerate(images):
        try:
            whole = fill_missing(image, masks[index] if isinstance(masks, np.ndarray) else None)
        except ValueError as error:
            raise ValueError(f"X[{index}] {error}") from None
        if whole is not image:
            if filled is images:
                with np.errstate(over="ignore"):  # on markers, which are all replaced
                    filled = images.astype(np.float32)
            filled[index] = whole
    if not fits_float32(filled):
        raise ValueError("X must hold numbers that are finite in float32")
    return filled
