"""The network's convolutional experts, on the fused ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from .architecture import Architecture, Trunk

VIEWS = 4  # the quarter turns that a head sees together
_WHITENING_FLOOR = 0.01
_WHITENING_PATCHES = 40_000
_ROOT_OFFSET = 0.01
_WINDOW_GAIN = 4.0  # lets the averaging window learn faster than the other parameters that Adam moves


class Head(nn.Module):
    """From (N, VIEWS, features) to logits that do not change when the views are cycled.

    The hidden layer is a circular convolution over the views, so it sees at what angles features lie to each other.
    """

    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.feature_norm = nn.BatchNorm1d(features)
        self.mixer = nn.Parameter(torch.empty(hidden, VIEWS * features))
        self.hidden_norm = nn.BatchNorm1d(hidden)
        self.pooled_norm = nn.BatchNorm1d(2 * hidden)
        self.weight = nn.Parameter(torch.zeros(classes, 2 * hidden))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        features = self.feature_norm(features.flatten(0, 1)).view_as(features)
        cycles = torch.cat([features.roll(shift, 1) for shift in range(VIEWS)], dim=2)
        hidden = self.hidden_norm(cycles.flatten(0, 1) @ self.mixer.T).relu().unflatten(0, (-1, VIEWS))
        pooled = self.pooled_norm(torch.cat([hidden.amax(1), hidden.mean(1)], dim=1))
        return nn.functional.linear(pooled, self.weight, self.bias)


class Expert(nn.Module):
    """Convolutions on turned views of standardised images, pooled over positions in a subclass's way, and a head."""

    whitening: Tensor | None

    def __init__(self, trunk: Trunk, architecture: Architecture) -> None:
        super().__init__()
        self.trunk = trunk
        shapes = zip(trunk.widths, (architecture.channels, *trunk.widths), trunk.kernel_sizes, strict=False)
        self.weights = nn.ParameterList(torch.empty(outputs, inputs, size, size) for outputs, inputs, size in shapes)
        self.biases = nn.ParameterList(torch.zeros(width) for width in trunk.widths)
        self.head = Head(trunk.features, architecture.hidden, architecture.classes)
        self.register_buffer("whitening", None, persistent=False)

    def matrices(self) -> list[Tensor]:
        return [*self.weights, self.head.mixer]

    @torch.no_grad()
    def initialise(self, sample: Tensor, generator: torch.Generator) -> None:
        """Draw the weights. Until `finish`, the first layer learns on patches that are white in this sample."""
        for matrix in self.matrices():
            nn.init.orthogonal_(matrix, math.sqrt(2) if matrix.ndim == 4 else 1, generator=generator)
        stride = math.ceil(self.trunk.size * math.sqrt(len(sample) / _WHITENING_PATCHES))
        patches = nn.functional.unfold(sample, self.trunk.kernel_sizes[0], stride=stride).mT.flatten(0, 1)
        variances, directions = torch.linalg.eigh((patches.T @ patches).double() / len(patches))
        floor = _WHITENING_FLOOR * variances.mean().clamp(min=1e-3)
        self.whitening = ((directions * (variances + floor).rsqrt()) @ directions.T).float()

    @torch.no_grad()
    def finish(self) -> None:
        """Fold the whitening into the first layer."""
        self.weights[0].copy_(self._kernels()[0])
        self.whitening = None

    def forward(self, images: Tensor) -> Tensor:
        """Logits from the four quarter turns alone, as in training."""
        return self.head(self.pool(images, (0.0,), False)[:, 0])

    def logits(self, pooled: Tensor) -> Tensor:
        """The mean over the mirrors and turns of what `pool` gave."""
        return self.head(pooled.flatten(0, 1)).unflatten(0, (-1, pooled.shape[1])).mean(1)

    def pool(self, images: Tensor, turns: Sequence[float], flip: bool) -> Tensor:
        """(N, mirrors × turns, VIEWS, features)."""
        angles = [turn + 90 * quarter for turn in turns for quarter in range(VIEWS)]
        options = {"angles": angles, "flip": flip, "expand": False, "strides": self.trunk.strides}
        if any(turns):
            options.update(interpolation="bilinear", fill="reflect")
        return self._pool(images, self._kernels(), list(self.biases), **options).unflatten(1, (-1, VIEWS))

    def _pool(self, images: Tensor, weights: list[Tensor], biases: list[Tensor], **options: Any) -> Tensor:
        """(N, views, features), from an op's arguments but for the readout."""
        raise NotImplementedError

    def _kernels(self) -> list[Tensor]:
        first, *rest = self.weights
        return [first if self.whitening is None else (first.flatten(1) @ self.whitening).view_as(first), *rest]


class MaxExpert(Expert):
    """Each feature is its best match anywhere: a notch, a spot, a stroke."""

    def __init__(self, trunk: Trunk, architecture: Architecture) -> None:
        super().__init__(trunk, architecture)
        self.readout = nn.Parameter(torch.empty(trunk.features, trunk.widths[-1]))

    def matrices(self) -> list[Tensor]:
        return [*super().matrices(), self.readout]

    def _pool(self, images: Tensor, weights: list[Tensor], biases: list[Tensor], **options: Any) -> Tensor:
        return ops.rotate_conv_max(images, weights, biases, self.readout, bound=1, per_view=True, **options).values


class MeanExpert(Expert):
    """Each feature is a weighted mean over the image, which describes a texture better than a maximum does."""

    def __init__(self, trunk: Trunk, architecture: Architecture) -> None:
        super().__init__(trunk, architecture)
        self.window = nn.Parameter(torch.zeros(trunk.features, trunk.map_side, trunk.map_side))

    def _pool(self, images: Tensor, weights: list[Tensor], biases: list[Tensor], **options: Any) -> Tensor:
        identity = torch.eye(self.trunk.features, device=images.device, dtype=images.dtype)
        maps = ops.score_maps(images, weights, biases, identity, **options)
        means = (maps.flatten(3) * (_WINDOW_GAIN * self.window).flatten(1).softmax(1)).sum(3)
        return (means + _ROOT_OFFSET).sqrt() if self.trunk.root else means


EXPERTS = {"max": MaxExpert, "mean": MeanExpert}
