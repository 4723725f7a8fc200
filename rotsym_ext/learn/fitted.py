"""What a trained network does with arrays of images. This needs no scikit-learn, which imports as slowly as torch."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..data.resize import fit_square
from .arrays import as_fitted_images, describe
from .network import Architecture, Network
from .training import default_device, predict

if TYPE_CHECKING:
    from .evidence import Evidence

_BATCH_SIZE = 32  # on a CPU; a GPU takes a whole chunk
_CHUNK = 256  # images that are resized at once


class FittedNetwork:
    """A `RotationInvariantClassifier` without its fitting."""

    KIND = "cnn"

    network_: Network
    classes_: np.ndarray
    image_shape_: tuple[int, int, int]
    device: str | torch.device | None = None

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Calibrated probabilities (n, classes), in the order of `classes_`."""
        images = self._fitted_images(X)
        network, device = self.network_, self._device()
        if device.type != "cpu":
            network = copy.deepcopy(network).to(device)  # the stored one stays where any machine can unpickle it
        probabilities = np.empty((len(images), len(self.classes_)))
        for start in range(0, len(images), _CHUNK):
            chunk = as_squares(images[start : start + _CHUNK], network.architecture.side)
            logits = predict(network, chunk, _BATCH_SIZE if device.type == "cpu" else _CHUNK)
            probabilities[start : start + _CHUNK] = logits.double().softmax(1).numpy()
        return probabilities

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable label of each image."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def explain(self, X: ArrayLike) -> list["Evidence"]:
        """Where, and at what angle, each image shows its predicted class."""
        from .evidence import find_evidence  # it needs SciPy, which prediction does not wait for

        images = self._fitted_images(X)
        squares = as_squares(images, self.network_.architecture.side)
        return [find_evidence(self.network_, square).on_image(*images.shape[2:]) for square in squares]

    def export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The fitted state as tensors and JSON, for a model file."""
        architecture = dataclasses.asdict(self.network_.architecture)
        metadata = {"architecture": architecture, "flip": self.network_.flip, "image_shape": list(self.image_shape_)}
        return self.network_.state_dict(), metadata

    @classmethod
    def restore(cls, tensors: dict[str, Tensor], metadata: dict[str, Any], classes: np.ndarray) -> Any:
        """The inverse of `export`."""
        architecture = Architecture(**metadata["architecture"])
        if architecture.classes != len(classes):
            raise ValueError(f"{len(classes)} labels for {architecture.classes} outputs")
        with torch.device("meta"):  # the tensors bring their own memory, so a false size costs none
            network = Network(architecture, metadata["flip"])
        network.load_state_dict(tensors, assign=True)
        self = cls()
        describe(self, metadata["image_shape"], classes)
        self.network_ = network.eval()
        return self

    def _fitted_images(self, X: ArrayLike) -> np.ndarray:
        return as_fitted_images(self, X)

    def _device(self) -> torch.device:
        return default_device() if self.device is None else torch.device(self.device)


def as_squares(images: np.ndarray, side: int) -> Tensor:
    """float32 (n, C, side, side), in the images' own memory if they are that already."""
    if images.shape[2:] != (side, side):
        squares = np.empty((*images.shape[:2], side, side), dtype=np.float32)
        for square, image in zip(squares, images, strict=True):
            square[...] = fit_square(image, side)
        images = squares
    return torch.from_numpy(np.require(images, np.float32, ["C", "W"]))
