"""What both fitted classifiers do with arrays. This needs no scikit-learn, which imports as slowly as torch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..data.images import MAX_CHANNELS
from ..data.preprocessing import MAX_SIDE, Preprocessing
from ..data.value_range import Encoding, Extremes, ValueRange
from ..files import StrPath
from .arrays import as_images, describe
from .familiarity import Familiarity, with_prefix, without_confidence
from .record import TrainingRecord

_CHUNK = 256  # images that are held in float32 at once
_CHUNK_VALUES = 2**23
# An array has one scale, so if under this share of its images seem to be on another, they are merely unfamiliar.
_OUTLIERS = 0.05
_FAMILIARITY = "familiarity."


class Scores(NamedTuple):
    """A model's logits for some images, and the two descriptions of them that `Familiarity` takes."""

    logits: Tensor
    features: Tensor
    textures: Tensor


class Assessment(NamedTuple):
    probabilities: np.ndarray
    unfamiliar: np.ndarray


class FittedClassifier:
    """Prediction, for a subclass that scores images. A model from a version-1 file has no record of its images."""

    KIND: str

    classes_: np.ndarray
    image_shape_: tuple[int, ...]
    value_range_: ValueRange | None = None
    familiarity_: Familiarity | None = None
    training_: TrainingRecord | None = None
    preprocessing_: Preprocessing | None = None  # of a model that was loaded from a file
    device: str | torch.device | None = None

    def input_shape(self) -> tuple[int, ...]:
        """The (C, H, W) at which the model works."""
        return self.image_shape_

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Calibrated probabilities (n, classes), in the order of `classes_`. An unfamiliar image's are nearly equal."""
        return self._assess(self._on_scale(*self._fitted_images(X))).probabilities

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable label of each image."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Embeddings, float32 (n, features), which have the invariance of the probabilities."""
        inputs = self._on_scale(*self._fitted_images(X))
        score = self._feature_scorer()
        return np.concatenate([score(images).features.float().numpy() for images, _ in inputs])

    def save(self, path: StrPath) -> None:
        """Write a model file, which `load` and the commands read."""
        from .model_file import save_model

        save_model(self, path)

    @classmethod
    def load(cls, path: StrPath, *, device: str | torch.device | None = None) -> Any:
        """Read the fitted estimator from a model file of this kind."""
        from .model_file import load_model

        classifier = load_model(path, device=device).classifier
        if classifier.KIND != cls.KIND:
            raise ValueError(f"{path}: holds a {type(classifier).__name__}, not a {cls.__name__}")
        return classifier

    def is_unfamiliar(self, X: ArrayLike) -> np.ndarray:
        """Whether each image is unlike the training images: blank, noise, another subject, or on another scale."""
        images, encoding = self._fitted_images(X)
        if self.familiarity_ is None:
            raise ValueError("this model's file, of format 1, holds no record of its training images; train it again")
        return self._assess(self._on_scale(images, encoding, refuse=False)).unfamiliar

    def assess(self, images: np.ndarray, unfamiliar: np.ndarray) -> Assessment:
        """Probabilities and marks for images that are on the model's scale, of which some are known `unfamiliar`."""
        return self._assess(
            (self._as_input(images[rows]), unfamiliar[rows]) for rows in chunks(len(images), self.input_shape())
        )

    def export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The fitted state, but for `classes_`, as tensors and values that JSON can hold."""
        tensors = {} if self.familiarity_ is None else self.familiarity_.state_dict(prefix=_FAMILIARITY)
        values = self.value_range_ and dataclasses.asdict(self.value_range_)
        return tensors, {"image_shape": list(self.image_shape_), "values": values}

    def _restore(self, tensors: dict[str, Tensor], metadata: dict[str, Any], classes: np.ndarray) -> dict[str, Tensor]:
        """The inverse of this class's `export`. Returns the tensors that are the subclass's."""
        describe(self, metadata["image_shape"], classes)
        self.value_range_ = metadata["values"] and ValueRange.from_json(metadata["values"])
        familiarity = with_prefix(tensors, _FAMILIARITY)
        self.familiarity_ = Familiarity(familiarity) if familiarity else None
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(_FAMILIARITY)}

    def __sklearn_is_fitted__(self) -> bool:
        raise NotImplementedError

    def _fitted_images(self, X: ArrayLike) -> tuple[np.ndarray, Encoding]:
        return as_images(X, [self.image_shape_, self.input_shape()])

    def _as_input(self, images: np.ndarray) -> np.ndarray:
        """Checked images in the shape that `_scorer` takes."""
        raise NotImplementedError

    def _scorer(self) -> Callable[[np.ndarray], Scores]:
        raise NotImplementedError

    def _feature_scorer(self) -> Callable[[np.ndarray], Scores]:
        """`_scorer`, of which only the features are used."""
        return self._scorer()

    def _on_scale(
        self, images: np.ndarray, encoding: Encoding, refuse: bool = True
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Chunks of inputs on the model's scale, each with a mask of those whose scale is unknown."""
        strays = 0
        for rows in chunks(len(images), self.input_shape()):
            inputs = self._as_input(images[rows])
            if self.value_range_ is None:
                yield inputs, np.zeros(len(inputs), bool)
                continue
            extremes = Extremes.of(inputs)
            factors = self.value_range_.factors(extremes, encoding, same_units=True).astype(np.float32)
            unknown = np.isnan(factors)
            strays += unknown.sum()
            if refuse and strays >= _OUTLIERS * len(images):
                name = f"X[{rows.start + unknown.argmax()}]"
                raise self.value_range_.refusal(name, extremes.at(unknown), encoding, "the training images")
            factors[unknown] = 1
            yield inputs if (factors == 1).all() else inputs * factors[:, None, None, None], unknown

    def _assess(self, inputs: Iterator[tuple[np.ndarray, np.ndarray]]) -> Assessment:
        score, parts = self._scorer(), []
        for images, unfamiliar in inputs:
            logits, features, textures = score(images)
            probabilities = logits.double().softmax(1).numpy()
            if self.familiarity_ is not None:
                unfamiliar = unfamiliar | self.familiarity_(features, textures).numpy()
            probabilities[unfamiliar] = without_confidence(probabilities[unfamiliar])
            parts.append((probabilities, unfamiliar))
        return Assessment(*map(np.concatenate, zip(*parts, strict=True)))


def assess(classifier: Any, images: np.ndarray, unfamiliar: np.ndarray) -> Assessment:
    """`FittedClassifier.assess`, or its like for any other classifier that gives probabilities."""
    if isinstance(classifier, FittedClassifier):
        return classifier.assess(images, unfamiliar)
    probabilities = classifier.predict_proba(images)
    return Assessment(np.where(unfamiliar[:, None], without_confidence(probabilities), probabilities), unfamiliar)


def check_stored_shape(shape: Sequence[int]) -> None:
    """A model file cannot ask for more memory than the largest images that one is saved for."""
    channels, height, width = shape
    if channels > MAX_CHANNELS or max(height, width) > MAX_SIDE:
        raise ValueError(
            f"images of {channels}×{height}×{width} are past a model file's limit, {MAX_CHANNELS}×{MAX_SIDE}×{MAX_SIDE}"
        )


def chunks(count: int, shape: Sequence[int]) -> list[slice]:
    """Of `count` images that become inputs of this shape."""
    size = int(np.clip(_CHUNK_VALUES // np.prod(shape), 1, _CHUNK))
    return [slice(start, start + size) for start in range(0, count, size)]
