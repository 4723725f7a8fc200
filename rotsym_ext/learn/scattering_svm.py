"""The two-stage classifier: scattering features, then a support vector machine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..data.value_range import Encoding
from .evaluation.calibration import fit_temperature
from .evaluation.holdout import folds, inseparable
from .familiarity_fit import fit_familiarity
from .prediction import FittedClassifier, Scores, check_stored_shape
from .scattering_features import ScatteringTransformer
from .validation import ImageEstimator, fitted_images, training_set

# Up to this many images the whole kernel matrix is computed at once (2 GB at most), which is ten times quicker than
# libsvm's own kernel.
_MAX_KERNEL_ROWS = 16_384
_CALIBRATION_ROWS = 4096
_FOLDS = 5


class ScatteringClassifier(FittedClassifier, ClassifierMixin, ImageEstimator):
    """Classifies images `(n, H, W)` or `(n, C, H, W)` by one Gaussian-kernel SVM for each class against the rest.

    Args:
        flip: also ignore mirroring.
        features: a `ScatteringTransformer` to use in place of the default, rotation-invariant one.
        C: the penalty on errors.
        gamma: the kernel is exp(-gamma · squared distance), where the mean squared distance is 1.
        random_state: seeds the folds on which the probabilities are calibrated.
        device: where to compute the features; by default the GPU if there is one.
    """

    KIND = "scattering"

    temperature_: float

    def __init__(
        self,
        *,
        flip: bool = False,
        features: ScatteringTransformer | None = None,
        C: float = 30.0,
        gamma: float = 1.0,
        random_state: int | np.random.RandomState | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self.flip = flip
        self.features = features
        self.C = C
        self.gamma = gamma
        self.random_state = random_state
        self.device = device

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> "ScatteringClassifier":
        """`groups` names each image's patient or slide, so that probabilities are calibrated for new ones."""
        if not (0 < self.C < np.inf and 0 < self.gamma < np.inf):
            raise ValueError(f"C and gamma must be positive and finite, got {self.C} and {self.gamma}")
        if hasattr(self, "temperature_"):
            del self.temperature_  # a fit that fails must not leave old machines with new labels
        data = training_set(self, X, y, sample_weight, groups)
        images, targets, weights = data.images, data.targets, data.weights / data.weights.mean()
        self.value_range_, sets = data.value_range(images), inseparable(images, data.groups)
        self.features_ = ScatteringTransformer() if self.features is None else clone(self.features)
        rows = self._transformer().set_params(flip=self.flip or self.features_.flip).fit_transform(images)

        if len(rows) <= _MAX_KERNEL_ROWS:
            coefficients, self.intercepts_ = self._solve(self._kernel(rows), "precomputed", targets, weights)
        else:
            coefficients, self.intercepts_ = self._solve(rows.astype(np.float64), "rbf", targets, weights)
        support = coefficients.any(axis=1)
        self.support_vectors_, self.coefficients_ = rows[support], coefficients[support]
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        self.familiarity_ = fit_familiarity(partial(self._describe, rows), images, targets, sets, rng)
        sample = np.sort(rng.permutation(len(rows))[:_CALIBRATION_ROWS])
        parts = folds(targets[sample], sets[sample], _FOLDS, rng)
        self.temperature_ = self._calibrate(self._kernel(rows[sample]), targets[sample], weights[sample], parts)
        return self

    def export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        check_is_fitted(self)
        tensors, metadata = super().export()
        tensors.update({name: torch.tensor(getattr(owner, name)) for owner, name in self._arrays()})
        return tensors, {
            **metadata,
            "features": {name: np.asarray(value).item() for name, value in self.features_.options().items()},
            "C": float(self.C),
            "gamma": float(self.gamma),
            "temperature": float(self.temperature_),
        }

    @classmethod
    def restore(
        cls, tensors: dict[str, Tensor], metadata: dict[str, Any], classes: np.ndarray
    ) -> "ScatteringClassifier":
        """The inverse of `export`."""
        check_stored_shape(metadata["image_shape"])
        features = ScatteringTransformer(**metadata["features"])
        self = cls(flip=features.flip, features=features, C=metadata["C"], gamma=metadata["gamma"], device="cpu")
        self._restore(tensors, metadata, classes)
        self.features_, self.temperature_ = clone(features), metadata["temperature"]
        self.features_.image_shape_, self.features_.n_features_in_ = self.image_shape_, self.n_features_in_
        for owner, name in self._arrays():
            setattr(owner, name, tensors[name].numpy())
        if self._scorer()(np.zeros((1, *self.image_shape_))).logits.shape != (1, len(classes)):
            raise ValueError("its machines do not match its labels")
        return self.set_params(device=None)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "temperature_")

    def _fitted_images(self, X: ArrayLike) -> tuple[np.ndarray, Encoding]:
        return fitted_images(self, X)

    def _as_input(self, images: np.ndarray) -> np.ndarray:
        return images

    def _scorer(self) -> Callable[[np.ndarray], Scores]:
        transformer, support = self._transformer(), self.support_vectors_.astype(np.float64)

        def score(images: np.ndarray) -> Scores:
            rows = transformer.transform(images)
            logits = (self._kernel(rows, support) @ self.coefficients_ + self.intercepts_) / self.temperature_
            return Scores(torch.from_numpy(logits), torch.from_numpy(rows), transformer.textures(images))

        return score

    def _describe(self, known: np.ndarray, images: np.ndarray, rows: np.ndarray | None) -> tuple[Tensor, Tensor]:
        features = self.features_.transform(images) if rows is None else known[rows]
        return torch.from_numpy(features), self.features_.textures(images)

    def _transformer(self) -> ScatteringTransformer:
        """The first stage, on this classifier's device if it names one."""
        return self.features_.set_params(device=self.device or getattr(self.features, "device", None))

    def _arrays(self) -> list[tuple[object, str]]:
        own: list[tuple[object, str]] = [(self, name) for name in ("support_vectors_", "coefficients_", "intercepts_")]
        return own + [(self.features_, name) for name in self.features_.ARRAYS]

    def _kernel(self, rows: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
        return rbf_kernel(rows.astype(np.float64), others, gamma=self.gamma)

    def _solve(
        self, data: np.ndarray, kernel: str, targets: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each class's machine: coefficients `(n, classes)` and intercepts. One with no choice is constant."""
        coefficients, intercepts = np.zeros((len(data), len(self.classes_))), np.full(len(self.classes_), -1.0)
        for target in np.unique(targets):
            members = targets == target
            if members.all():
                intercepts[target] = 1
                continue
            machine = SVC(C=self.C, kernel=kernel, gamma=self.gamma, random_state=0).fit(data, members, weights)
            coefficients[machine.support_, target], intercepts[target] = machine.dual_coef_[0], machine.intercept_[0]
        return coefficients, intercepts

    def _calibrate(self, kernel: np.ndarray, targets: np.ndarray, weights: np.ndarray, parts: np.ndarray) -> float:
        """The temperature that suits the scores of machines which saw neither the image nor its copies or group."""
        scores = np.empty((len(targets), len(self.classes_)))
        tested = np.zeros(len(targets), dtype=bool)
        for fold in range(parts.max() + 1 if parts.any() else 0):
            held, seen = np.flatnonzero(parts == fold), np.flatnonzero(parts != fold)
            machines = self._solve(kernel[np.ix_(seen, seen)], "precomputed", targets[seen], weights[seen])
            scores[held] = kernel[np.ix_(held, seen)] @ machines[0] + machines[1]
            tested[held] = np.isin(targets[held], targets[seen])  # a class in one fold cannot be recognised
        return fit_temperature(scores[tested], targets[tested], weights[tested])
