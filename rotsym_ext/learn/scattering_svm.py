"""The two-stage classifier: scattering features, then a support vector machine."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin, clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC
from sklearn.utils import check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .arrays import describe
from .calibration import fit_temperature
from .inputs import ImageEstimator, training_set
from .scattering_features import ScatteringTransformer

# Up to this many images the whole kernel matrix is computed at once (2 GB at most), which is ten times quicker than
# libsvm's own kernel.
_MAX_KERNEL_ROWS = 16_384
_CALIBRATION_ROWS = 4096
_FOLDS = 5
_PREDICT_ROWS = 1024


class ScatteringClassifier(ClassifierMixin, ImageEstimator):
    """Classifies images `(n, H, W)` or `(n, C, H, W)` by one Gaussian-kernel SVM for each class against the rest.

    Args:
        flip: also ignore mirroring.
        features: a `ScatteringTransformer` to use in place of the default, rotation-invariant one.
        C: the penalty on errors.
        gamma: the kernel is exp(-gamma · squared distance), where the mean squared distance is 1.
        random_state: seeds the folds on which the probabilities are calibrated.
    """

    KIND = "scattering"

    classes_: np.ndarray
    image_shape_: tuple[int, ...]

    def __init__(
        self,
        *,
        flip: bool = False,
        features: ScatteringTransformer | None = None,
        C: float = 30.0,
        gamma: float = 1.0,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.flip = flip
        self.features = features
        self.C = C
        self.gamma = gamma
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> "ScatteringClassifier":
        if not (0 < self.C < np.inf and 0 < self.gamma < np.inf):
            raise ValueError(f"C and gamma must be positive and finite, got {self.C} and {self.gamma}")
        images, targets, weights = training_set(self, X, y, sample_weight)
        weights = weights / weights.mean()
        self.features_ = ScatteringTransformer() if self.features is None else clone(self.features)
        rows = self.features_.set_params(flip=self.flip or self.features_.flip).fit_transform(images)

        if len(rows) <= _MAX_KERNEL_ROWS:
            coefficients, self.intercepts_ = self._solve(self._kernel(rows), "precomputed", targets, weights)
        else:
            coefficients, self.intercepts_ = self._solve(rows.astype(np.float64), "rbf", targets, weights)
        support = coefficients.any(axis=1)
        self.support_vectors_, self.coefficients_ = rows[support], coefficients[support]
        sample = np.sort(check_random_state(self.random_state).permutation(len(rows))[:_CALIBRATION_ROWS])
        self.temperature_ = self._calibrate(self._kernel(rows[sample]), targets[sample], weights[sample])
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        rows, support = self.features_.transform(X), self.support_vectors_.astype(np.float64)
        batches = gen_batches(len(rows), _PREDICT_ROWS)
        scores = np.concatenate([self._kernel(rows[at], support) @ self.coefficients_ for at in batches])
        return softmax((scores + self.intercepts_) / self.temperature_, axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The fitted state, but for `classes_`, as tensors and values that JSON can hold."""
        check_is_fitted(self)
        tensors = {name: torch.tensor(getattr(owner, name)) for owner, name in self._arrays()}
        options = self.features_.get_params()
        return tensors, {
            "image_shape": list(self.image_shape_),
            "features": {name: np.asarray(value).item() for name, value in options.items()},
            "C": float(self.C),
            "gamma": float(self.gamma),
            "temperature": float(self.temperature_),
        }

    @classmethod
    def restore(
        cls, tensors: dict[str, Tensor], metadata: dict[str, Any], classes: np.ndarray
    ) -> "ScatteringClassifier":
        """The inverse of `export`."""
        features = ScatteringTransformer(**metadata["features"])
        self = cls(flip=features.flip, features=features, C=metadata["C"], gamma=metadata["gamma"])
        describe(self, metadata["image_shape"], classes)
        self.features_, self.temperature_ = clone(features), metadata["temperature"]
        self.features_.image_shape_, self.features_.n_features_in_ = self.image_shape_, self.n_features_in_
        for owner, name in self._arrays():
            setattr(owner, name, tensors[name].numpy())
        if self.predict_proba(np.zeros((1, *self.image_shape_))).shape != (1, len(classes)):
            raise ValueError("its machines do not match its labels")
        return self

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

    def _calibrate(self, kernel: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        """The temperature that suits the scores of machines which did not see the image."""
        # Each class is dealt out over the folds.
        order = np.lexsort((check_random_state(self.random_state).random(len(targets)), targets))
        scores = np.empty((len(targets), len(self.classes_)))
        for fold in range(min(_FOLDS, len(order))):
            held = order[fold::_FOLDS]
            seen = np.setdiff1d(order, held)
            machines = self._solve(kernel[np.ix_(seen, seen)], "precomputed", targets[seen], weights[seen])
            scores[held] = kernel[np.ix_(held, seen)] @ machines[0] + machines[1]
        return fit_temperature(scores, targets, weights)
