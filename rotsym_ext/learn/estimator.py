"""The scikit-learn classifier for images whose orientation means nothing."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state, check_scalar, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor

from .fitted import FittedNetwork, as_squares
from .fitting import default_epochs, fit_network
from .holdout import inseparable
from .inputs import ImageEstimator, fitted_images, training_set
from .network import MIN_SIDE, Architecture, Network


class RotationInvariantClassifier(FittedNetwork, ClassifierMixin, ImageEstimator):
    """A convolutional classifier that gives one answer for every quarter turn, and nearly that at other angles.

    X is (n, H, W) or (n, C, H, W), on any one scale of values.

    Parameters:
        flip: mirror images have the same class, and get the same answer.
        random_state: the same one gives the same model, on one machine with one number of threads.
        epochs: passes over the images. By default about 18,000 images are shown, in 12 to 100 passes.
        max_size: images with a longer side are shrunk to this.
        class_weight: "balanced", or a dict from label to weight.
        device: where to compute; by default the GPU if there is one.
        verbose: show progress bars, if standard error is a terminal.
    """

    def __init__(
        self,
        flip: bool = False,
        random_state: int | np.random.RandomState | None = None,
        *,
        epochs: int | None = None,
        max_size: int = 64,
        class_weight: str | dict[Any, float] | None = None,
        device: str | torch.device | None = None,
        verbose: bool = False,
    ) -> None:
        self.flip = flip
        self.random_state = random_state
        self.epochs = epochs
        self.max_size = max_size
        self.class_weight = class_weight
        self.device = device
        self.verbose = verbose

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> "RotationInvariantClassifier":
        """Train on images X with labels y.

        `groups` names each image's patient or slide, so that probabilities are calibrated for new ones.
        """
        check_scalar(self.flip, "flip", (bool, np.bool_))
        check_scalar(self.max_size, "max_size", Integral, min_val=1)
        if self.epochs is not None:
            check_scalar(self.epochs, "epochs", Integral, min_val=1)
        device = self._device()
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        if hasattr(self, "network_"):
            del self.network_  # a fit that fails must not leave an old network with new labels
        images, targets, weights = training_set(self, X, y, sample_weight)
        if self.class_weight is not None:
            weights = weights * compute_sample_weight(self.class_weight, self.classes_[targets])
            if not (np.isfinite(weights).all() and weights.min() > 0):
                raise ValueError(f"every class weight must be positive and finite, got {self.class_weight}")
        members = None
        if groups is not None:
            members = column_or_1d(groups)
            check_consistent_length(X, members)
            members = members[np.broadcast_to(1 if sample_weight is None else sample_weight, len(members)) > 0]
        side = int(max(min(max(images.shape[2:]), self.max_size), MIN_SIDE))
        network = Network(Architecture.choose(images.shape[1], side, len(self.classes_)), bool(self.flip))
        epochs = self.epochs or default_epochs(len(images))
        squares = as_squares(images, side)
        fit_network(
            network,
            squares,
            targets,
            weights,
            inseparable(squares.numpy(), members),
            epochs=epochs,
            seed=seed,
            device=device,
            verbose=self.verbose,
        )
        self.network_ = network
        return self

    @classmethod
    def restore(cls, tensors: dict[str, Tensor], metadata: dict[str, Any], classes: np.ndarray) -> Any:
        """The inverse of `export`."""
        self = super().restore(tensors, metadata, classes)
        return self.set_params(flip=self.network_.flip, max_size=self.network_.architecture.side)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def _fitted_images(self, X: ArrayLike) -> np.ndarray:
        return fitted_images(self, X)
