"""The first stage of the two-stage classifier: scattering as a scikit-learn transformer."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from torch import Tensor

from ..data.value_range import Extremes
from ..scattering import ImageScattering, Stability, measure_stability
from .familiarity import texture
from .training import resolve_device
from .validation import ImageEstimator, fitted_images, training_images

_BATCH_VALUES = 2**20
# Mixtures of channels with less variance than this, such as the colour of grey images, hold only rounding errors.
_LEAST_VARIANCE = 1e-5
# Each layer has several times the blocks of the one before, and would otherwise outvote it.
_LAYER_WEIGHT = 0.3
# Pixels are clipped this many widths outside the range of all but a few images, so that a hot one sets no scale.
_CLIP_WIDTHS, _CLIP_SHARE = 2, 0.05

_build_network = functools.lru_cache(maxsize=4)(ImageScattering)


class ScatteringTransformer(ClassNamePrefixFeaturesOutMixin, ImageEstimator):
    """Turns images `(n, H, W)` or `(n, C, H, W)` into rows of features that are ready for a kernel method.

    `fit` learns to clip wild pixels, to decorrelate the channels, and to centre and scale the features so that two
    training images are a mean squared distance of 1 apart. `device` is where to compute, by default the GPU if there is
    one. The other parameters are those of `rotsym_ext.scattering.ImageScattering`.
    """

    # What `fit` learns.
    ARRAYS = ("limits_", "channel_mean_", "whitening_", "mean_", "gain_")

    image_shape_: tuple[int, ...]

    def __init__(
        self,
        *,
        invariant: bool = True,
        flip: bool = False,
        scales: int | None = None,
        orientations: int = 6,
        depth: int = 2,
        degree: int = 3,
        wavelet: str = "sector",
        rings: int = 3,
        device: str | torch.device | None = None,
    ) -> None:
        self.invariant = invariant
        self.flip = flip
        self.scales = scales
        self.orientations = orientations
        self.depth = depth
        self.degree = degree
        self.wavelet = wavelet
        self.rings = rings
        self.device = device

    def fit(self, X: ArrayLike, y: object = None) -> "ScatteringTransformer":
        self.fit_transform(X)
        return self

    def fit_transform(self, X: ArrayLike, y: object = None) -> np.ndarray:
        images, _ = training_images(self, X)
        self.image_shape_, self.n_features_in_ = images.shape[1:], images[0].size
        self.limits_ = np.stack([_limits(images[:, channel, None]) for channel in range(images.shape[1])], axis=1)
        self.channel_mean_, self.whitening_ = _whitening(images, self.limits_)
        features = self._pooled(images)  # (n, channels, blocks, features)

        # A block's features share most of their scale, so that one which hardly varies is not blown up.
        self.mean_ = features.mean(0, dtype=np.float64).astype(np.float32)
        spread = features.std(0)
        block = np.sqrt(np.mean(spread**2, axis=-1, keepdims=True))
        block = block + 1e-4 * max(block.max(), 1)
        weights = _LAYER_WEIGHT ** np.maximum(np.array(self._network().layers) - 1, 0)[:, None]
        gain = weights / (block**0.75 * (spread + 0.01 * block) ** 0.25)
        self.gain_ = (gain / max(math.sqrt(2 * np.sum((gain * spread) ** 2)), 1)).astype(np.float32)
        return self._scaled(features)

    def transform(self, X: ArrayLike) -> np.ndarray:
        return self._scaled(self._pooled(self._fitted_images(X)))

    def input_shape(self) -> tuple[int, ...]:
        return self.image_shape_

    def textures(self, X: ArrayLike) -> Tensor:
        """`familiarity.texture` of the decorrelated channels."""
        return torch.cat([texture(self._whitened(batch)).cpu() for batch in _batches(self._fitted_images(X))])

    def options(self) -> dict[str, Any]:
        """The parameters that decide the features."""
        return {name: value for name, value in self.get_params().items() if name != "device"}

    def stability(self, X: ArrayLike, tau: Tensor) -> Stability:
        """How far `tau` moves each image's feature maps, before the root and the pooling, beside the proven bounds."""
        batches = _batches(self._fitted_images(X))
        figures = [measure_stability(self._network().scatter, self._whitened(batch), tau) for batch in batches]
        return Stability(*(torch.cat(column).cpu() for column in zip(*figures, strict=True)))

    @property
    def _n_features_out(self) -> int:
        return self.mean_.size

    def _network(self) -> ImageScattering:
        return _build_network(self.image_shape_[1:], **self.options())

    def _fitted_images(self, X: ArrayLike) -> np.ndarray:
        images, _ = fitted_images(self, X)
        if images.shape[1:] == self.image_shape_:
            return images
        if not self.invariant:
            raise ValueError(f"X has images of shape {images.shape[1:]}, but those in training had {self.image_shape_}")
        return np.rot90(images, axes=(2, 3))

    def _whitened(self, images: np.ndarray) -> Tensor:
        centred = _clipped(images, self.limits_) - self.channel_mean_[:, None, None]
        mixed = np.einsum("nchw,cd->ndhw", centred, self.whitening_, optimize=True)
        return torch.from_numpy(mixed).to(resolve_device(self.device), torch.float32)

    def _pooled(self, images: np.ndarray) -> np.ndarray:
        network = self._network()
        return np.concatenate([network(self._whitened(batch)).cpu().numpy() for batch in _batches(images)])

    def _scaled(self, features: np.ndarray) -> np.ndarray:
        features -= self.mean_
        features *= self.gain_
        return features.reshape(len(features), -1)


def _batches(images: np.ndarray) -> list[np.ndarray]:
    return np.array_split(images, min(len(images), math.ceil(images.size / _BATCH_VALUES)))


def _limits(channel: np.ndarray) -> np.ndarray:
    """The lowest and the highest value to keep, of images (n, 1, H, W)."""
    lows, highs = Extremes.in_batches(channel)
    low, high = np.quantile(lows, _CLIP_SHARE, method="higher"), np.quantile(highs, 1 - _CLIP_SHARE, method="lower")
    reach = _CLIP_WIDTHS * (high - low) if low < high else math.inf
    return np.array([low - reach, high + reach])


def _clipped(images: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.clip(images, *limits[..., None, None], dtype=np.float64)


def _whitening(images: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The channels' means, and a matrix `(channels, components)` that makes them uncorrelated, of variance 1."""
    mean = np.sum([_clipped(batch, limits).sum((0, 2, 3)) for batch in _batches(images)], axis=0) / images[:, 0].size
    centred = (_clipped(batch, limits) - mean[:, None, None] for batch in _batches(images))
    covariance = sum(np.tensordot(batch, batch, ((0, 2, 3), (0, 2, 3))) for batch in centred) / images[:, 0].size
    spread = np.sqrt(np.diag(covariance))
    spread = np.where(spread > 1e-7 * np.abs(mean), spread, np.inf)  # a constant channel says nothing
    variances, directions = np.linalg.eigh(covariance / spread / spread[:, None])
    kept = variances > _LEAST_VARIANCE
    if not kept.any():
        raise ValueError("the training images are blank: every pixel has the same value")
    return mean, directions[:, kept] / np.sqrt(variances[kept]) / spread[:, None]
