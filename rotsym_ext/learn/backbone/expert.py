"""The fitted backbone: frozen features, averaged over turns, under a linear head. This needs no scikit-learn."""

from typing import Any

import torch
from torch import Tensor, nn

from ...nn import Invariant
from ..cnn.architecture import Architecture
from ..cnn.frames import zoom
from ..familiarity import with_prefix
from .checkpoint import Checkpoint
from .colours import as_colours
from .features import TokenStatistics
from .pretrained import Pretrained

_CPU_VIEWS, _GPU_VIEWS = 8, 128  # in one batch
_PRETRAINED = "pretrained."


class Backbone(nn.Module):
    """Gives logits for the CNN's frames, the same for every quarter turn and, with `flip`, mirror."""

    ranges: Tensor
    mean: Tensor
    weight: Tensor
    bias: Tensor
    votes: Tensor  # the factors of the CNN's logits and of these

    def __init__(self, pretrained: Pretrained, architecture: Architecture, flip: bool) -> None:
        super().__init__()
        self.crop, self.flip = architecture.crop, flip
        self.statistics = TokenStatistics(pretrained)
        self.invariant = over_turns(self.statistics, flip)
        columns, classes = self.statistics.columns, architecture.classes
        head = {"mean": [columns], "weight": [columns, classes], "bias": [classes]}
        for name, shape in {"ranges": [2, architecture.channels], **head, "votes": [2]}.items():
            self.register_buffer(name, torch.empty(shape, device="meta"))  # a false size costs no memory

    @property
    def name(self) -> str:
        """On the Hub, or of the folder that it was read from."""
        return self.statistics.pretrained.checkpoint.name

    @property
    def share(self) -> float:
        """Its part of the vote, from 0 to 1. The CNN has the rest."""
        return float(self.votes[1] / self.votes.sum().clamp(min=1e-9))

    def batch_size(self) -> int:
        return (_CPU_VIEWS if self.ranges.is_cpu else _GPU_VIEWS) // (8 if self.flip else 4)

    def pictures(self, frames: Tensor) -> Tensor:
        """What the pretrained network sees: the CNN's crop, as RGB."""
        return zoom(as_colours(frames, self.ranges), self.crop, self.statistics.pretrained.side)

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.invariant(self.pictures(frames)))

    def head(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.weight + self.bias

    def vote(self, logits: Tensor, frames: Tensor) -> Tensor:
        """The calibrated logits of both experts together, given the CNN's."""
        return self.votes[0] * logits + self.votes[1] * self(frames)

    def export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        fields = dict(vars(self.statistics.pretrained.checkpoint))
        tensors = {_PRETRAINED + name: tensor for name, tensor in fields.pop("tensors").items()}
        return {**tensors, **dict(self.named_buffers(recurse=False))}, fields

    @classmethod
    def restore(
        cls, tensors: dict[str, Tensor], fields: dict[str, Any], architecture: Architecture, flip: bool
    ) -> "Backbone":
        """The inverse of `export`."""
        self = cls(Pretrained(Checkpoint(**fields, tensors=with_prefix(tensors, _PRETRAINED))), architecture, flip)
        for name, expected in list(self.named_buffers(recurse=False)):
            if tensors[name].shape != expected.shape:
                raise ValueError(f"the backbone's {name} has the shape {tuple(tensors[name].shape)}")
            setattr(self, name, tensors[name].float())
        return self


def over_turns(statistics: TokenStatistics, flip: bool) -> nn.Module:
    return Invariant(statistics, angles=4, flip=flip, interpolation="nearest").eval()
