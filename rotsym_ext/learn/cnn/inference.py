"""The fitted CNN's scores, evidence and stored state. This needs no scikit-learn, which imports as slowly as torch."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ...data.resize import fit_square
from ..backbone.expert import Backbone
from ..familiarity import texture, with_prefix
from ..prediction import FittedClassifier, Scores, check_stored_shape
from ..training import resolve_device
from .architecture import Architecture
from .network import Network

if TYPE_CHECKING:
    from .evidence import Evidence

_CPU_BATCH, _GPU_BATCH = 32, 256
_BACKBONE = "backbone."

Module = TypeVar("Module", bound=nn.Module)


class FittedNetwork(FittedClassifier):
    """A `RotationInvariantClassifier` without its fitting."""

    KIND = "cnn"

    network_: Network
    backbone_: Backbone | None = None

    @property
    def crop_(self) -> float:
        """The central share of the frame's side that the network looks at."""
        return self.network_.architecture.crop

    @property
    def size_(self) -> int:
        """The side in pixels at which it sees that crop."""
        return self.network_.architecture.size

    def input_shape(self) -> tuple[int, ...]:
        architecture = self.network_.architecture
        return architecture.channels, architecture.side, architecture.side

    def explain(self, X: ArrayLike) -> list["Evidence"]:
        """Where, and at what angle, each image shows its predicted class."""
        images, encoding = self._fitted_images(X)
        found = [each for squares, _ in self._on_scale(images, encoding) for each in self.evidence(squares)]
        return [evidence.on_image(*images.shape[2:]) for evidence in found]

    def evidence(self, images: np.ndarray) -> list["Evidence"]:
        """`explain` on the network's own square, for images that are on the model's scale."""
        # These need SciPy, which prediction does not wait for.
        from ..backbone.evidence import joint_evidence
        from .evidence import find_evidence

        network, backbone = self._placed(self.network_), self.backbone_ and self._placed(self.backbone_)
        find = find_evidence if backbone is None else partial(joint_evidence, backbone)
        return [find(network, square) for square in torch.from_numpy(self._as_input(images)).to(network.centre.device)]

    def export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, metadata = super().export()
        metadata.update(architecture=dataclasses.asdict(self.network_.architecture), flip=self.network_.flip)
        if self.backbone_ is not None:
            own, metadata["backbone"] = self.backbone_.export()
            tensors.update({_BACKBONE + name: tensor for name, tensor in own.items()})
        return {**tensors, **self.network_.state_dict()}, metadata

    @classmethod
    def restore(cls, tensors: dict[str, Tensor], metadata: dict[str, Any], classes: np.ndarray) -> Any:
        """The inverse of `export`."""
        architecture = Architecture(**metadata["architecture"])
        if architecture.classes != len(classes):
            raise ValueError(f"{len(classes)} labels for {architecture.classes} outputs")
        check_stored_shape((architecture.channels, architecture.side, architecture.size))
        with torch.device("meta"):  # the tensors bring their own memory, so a false size costs none
            network = Network(architecture, metadata["flip"])
        self = cls()
        if "backbone" in metadata:
            own = with_prefix(tensors, _BACKBONE)
            self.backbone_ = Backbone.restore(own, metadata["backbone"], architecture, network.flip)
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_BACKBONE)}
        network.load_state_dict(self._restore(tensors, metadata, classes), assign=True)
        self.network_ = network.eval()
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def _as_input(self, images: np.ndarray) -> np.ndarray:
        return as_squares(images, self.network_.architecture.side)

    def _scorer(self) -> Callable[[np.ndarray], Scores]:
        return partial(
            score_squares, self._placed(self.network_), backbone=self.backbone_ and self._placed(self.backbone_)
        )

    def _feature_scorer(self) -> Callable[[np.ndarray], Scores]:
        return partial(score_squares, self._placed(self.network_))

    def _placed(self, module: Module) -> Module:
        """The stored modules stay on the CPU, where any machine can unpickle them."""
        device = resolve_device(self.device)
        return module if device.type == "cpu" else copy.deepcopy(module).to(device)


@torch.no_grad()
def score_squares(network: Network, squares: np.ndarray, backbone: Backbone | None = None) -> Scores:
    score, size = partial(score_batch, network, backbone=backbone), None if backbone is None else backbone.batch_size()
    return Scores(*_in_batches(score, squares, network.centre.device, size))


@torch.no_grad()
def describe_squares(network: Network, squares: np.ndarray) -> tuple[Tensor, Tensor]:
    """The features and textures of `score_squares`, without the cost of the logits."""
    features, textures = _in_batches(
        lambda frames: (network.features(frames), texture(network.standardise(frames))), squares, network.centre.device
    )
    return features, textures


def _in_batches(
    function: Callable[[Tensor], Sequence[Tensor]], squares: np.ndarray, device: torch.device, size: int | None = None
) -> list[Tensor]:
    batches = torch.from_numpy(squares).split(size or (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH))
    parts = [function(batch.to(device)) for batch in batches]
    return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]


def score_batch(network: Network, frames: Tensor, backbone: Backbone | None = None) -> Scores:
    """All in torch, so that it can be exported."""
    logits, features = network.logits_and_features(frames)
    logits = logits if backbone is None else backbone.vote(logits, frames)
    return Scores(logits, features, texture(network.standardise(frames)))


def as_squares(images: np.ndarray, side: int) -> np.ndarray:
    """float32 (n, C, side, side), in the images' own memory if they are that already."""
    if images.shape[2:] != (side, side):
        squares = np.empty((*images.shape[:2], side, side), dtype=np.float32)
        for square, image in zip(squares, images, strict=True):
            square[...] = fit_square(image, side)
        images = squares
    return np.require(images, np.float32, ["C", "W"])
