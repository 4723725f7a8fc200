"""The estimator's network: the vote of a few convolutional experts and a linear one, on a crop of the frame."""

import torch
from torch import Tensor, nn

from .architecture import Architecture
from .descriptors import LinearExpert
from .experts import EXPERTS, Expert
from .frames import zoom
from .units import compress

HARMONICS = 6  # of the angle, in a class's template


class Network(nn.Module):
    """Maps frames to calibrated logits, the same for every quarter turn and, with `flip`, mirror."""

    centre: Tensor
    scale: Tensor
    votes: Tensor  # the factor of each convolutional expert's logits
    feature_median: Tensor
    feature_spread: Tensor
    templates: Tensor

    def __init__(self, architecture: Architecture, flip: bool) -> None:
        super().__init__()
        self.architecture, self.flip = architecture, flip
        self.convolutional = nn.ModuleList(EXPERTS[trunk.pool](trunk, architecture) for trunk in architecture.trunks)
        self.linear = LinearExpert(architecture, flip) if architecture.descriptors else None
        self.register_buffer("centre", torch.zeros(architecture.channels, 1, 1))
        self.register_buffer("scale", torch.ones(architecture.channels, 1, 1))
        self.register_buffer("votes", torch.ones(len(architecture.trunks)))
        # What orientation.py reads angles by. The templates are complex, stored as pairs.
        features = sum(trunk.features for trunk in architecture.trunks if trunk.oblique)
        self.register_buffer("feature_median", torch.zeros(features))
        self.register_buffer("feature_spread", torch.ones(features))
        self.register_buffer("templates", torch.zeros(architecture.classes, HARMONICS, features, 2))
        self.float()

    @property
    def experts(self) -> list[Expert]:
        return [expert for expert in self.convolutional if isinstance(expert, Expert)]

    def standardise(self, frames: Tensor, size: int | None = None) -> Tensor:
        """The crop as (N, C, size, size), in standard units."""
        architecture = self.architecture
        return compress(zoom(frames, architecture.crop, size or architecture.usual_size), self.centre, self.scale)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_features(images)[0]

    def logits_and_features(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The features are those of `features`, which the logits need anyway."""
        logits, features = self.convolve(frames)
        if self.linear is not None:
            logits = logits + self.linear(self.standardise(frames, self.architecture.size))
        return logits, features

    def convolve(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """`logits_and_features` without the linear expert's vote."""
        images = {size: self.standardise(frames, size) for size in {trunk.size for trunk in self.architecture.trunks}}
        logits, features = [], []
        for index, expert in enumerate(self.experts):
            pooled = expert.pool(images[expert.trunk.size], expert.trunk.turns, self.flip)
            logits.append(self.votes[index] * expert.logits(pooled))
            if expert.trunk.oblique:
                features.append(pooled.mean((1, 2)))
        return torch.stack(logits).sum(0), torch.cat(features, dim=1)

    def features(self, frames: Tensor) -> Tensor:
        """(N, features), averaged over every view, so they are invariant too."""
        return self.view_features(frames).mean((1, 2))

    def view_features(self, frames: Tensor, turns: tuple[float, ...] | None = None) -> Tensor:
        """(N, mirrors × turns, quarter turns, features), of the experts that know every angle equally well."""
        pooled = [
            expert.pool(self.standardise(frames, expert.trunk.size), turns or expert.trunk.turns, self.flip)
            for expert in self.experts
            if expert.trunk.oblique
        ]
        return torch.cat(pooled, dim=3)
