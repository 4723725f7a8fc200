"""The scikit-learn classifier for images whose orientation means nothing."""

from functools import partial
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor

from ...data.value_range import Encoding
from ...files import StrPath
from ..backbone.fit import fit_backbone
from ..backbone.pretrained import load_backbone
from ..evaluation.holdout import inseparable
from ..familiarity_fit import fit_familiarity
from ..training import resolve_device
from ..validation import ImageEstimator, TrainingSet, fitted_images, training_set
from .fit import fit_network
from .frames import frame_side
from .inference import FittedNetwork, as_squares, describe_squares


class RotationInvariantClassifier(FittedNetwork, ClassifierMixin, ImageEstimator):
    """A convolutional classifier that gives one answer for every quarter turn, and nearly that at other angles.

    X is (n, H, W) or (n, C, H, W), on any one scale of values, with NaN where a pixel is missing.

    Parameters:
        flip: mirror images have the same class, and get the same answer.
        random_state: the same one gives the same model, on one machine with one number of threads.
        epochs: passes over the images. By default their number sets it, so that usual sets take about the same time.
        crop: the central share of the longer side that the network looks at. By default `fit` chooses it.
        max_size: a crop with a longer side is shrunk to this. By default `fit` chooses it.
        backbone: a pretrained model on the Hugging Face Hub, or a folder with one, to vote beside the network.
        class_weight: "balanced", or a dict from label to weight.
        device: where to compute; by default the GPU if there is one.
        verbose: show progress bars, if standard error is a terminal.

    After fitting, `crop_` and `size_` hold the crop and the side in pixels at which the network sees it, and
    `backbone_.share` is a backbone's part of the vote.
    """

    def __init__(
        self,
        flip: bool = False,
        random_state: int | np.random.RandomState | None = None,
        *,
        epochs: int | None = None,
        crop: float | None = None,
        max_size: int | None = None,
        backbone: StrPath | None = None,
        class_weight: str | dict[Any, float] | None = None,
        device: str | torch.device | None = None,
        verbose: bool = False,
    ) -> None:
        self.flip = flip
        self.random_state = random_state
        self.epochs = epochs
        self.crop = crop
        self.max_size = max_size
        self.backbone = backbone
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
        if self.crop is not None and not (isinstance(self.crop, Real) and 0 < self.crop <= 1):
            raise ValueError(f"crop is a share of the side, above 0 and at most 1, got {self.crop!r}")
        if self.max_size is not None:
            check_scalar(self.max_size, "max_size", Integral, min_val=1)
        if self.epochs is not None:
            check_scalar(self.epochs, "epochs", Integral, min_val=1)
        if self.backbone is not None:
            check_scalar(self.backbone, "backbone", (str, PathLike))
        device = resolve_device(self.device)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        if hasattr(self, "network_"):
            del self.network_  # a fit that fails must not leave an old network with new labels
        data = training_set(self, X, y, sample_weight, groups)
        weights = data.weights * self._class_weights(data)
        pretrained = None if self.backbone is None else load_backbone(self.backbone)
        squares = as_squares(data.images, frame_side(data.images, self.crop, self.max_size))
        self.value_range_, sets = data.value_range(squares), inseparable(squares, data.groups)
        cnn = fit_network(
            torch.from_numpy(squares),
            data.targets,
            weights,
            sets,
            classes=len(self.classes_),
            flip=bool(self.flip),
            crop=self.crop,
            max_size=self.max_size,
            epochs=self.epochs,
            seed=seed,
            device=device,
            verbose=self.verbose,
        )
        describe, rng = partial(describe_squares, cnn.network.to(device)), np.random.default_rng(seed)
        self.familiarity_ = fit_familiarity(lambda images, _: describe(images), squares, data.targets, sets, rng)
        self.backbone_ = None
        if pretrained is not None:
            self.backbone_ = fit_backbone(
                pretrained, cnn, squares, data.targets, weights, sets, rng=rng, device=device, verbose=self.verbose
            )
        self.network_ = cnn.network.cpu()
        return self

    @classmethod
    def restore(cls, tensors: dict[str, Tensor], metadata: dict[str, Any], classes: np.ndarray) -> Any:
        """The inverse of `export`."""
        self = super().restore(tensors, metadata, classes)
        backbone = self.backbone_ and self.backbone_.name
        return self.set_params(flip=self.network_.flip, crop=self.crop_, max_size=self.size_, backbone=backbone)

    def _fitted_images(self, X: ArrayLike) -> tuple[np.ndarray, Encoding]:
        return fitted_images(self, X)

    def _class_weights(self, data: TrainingSet) -> np.ndarray:
        """Each sample's. "balanced" gives every class the same total, sample weights included."""
        if self.class_weight == "balanced":
            totals = np.bincount(data.targets, data.weights)
            return totals.sum() / np.count_nonzero(totals) / totals[data.targets]
        weights = compute_sample_weight(self.class_weight, self.classes_[data.targets])
        if not (np.isfinite(weights).all() and weights.min() > 0):
            raise ValueError(f"every class weight must be positive and finite, got {self.class_weight}")
        return weights
