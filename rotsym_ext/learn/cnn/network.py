"""The estimator's network: two experts on the fused op, one for local evidence and one for the whole image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...data.warp import turn
from .frames import zoom

VIEWS = 4  # the op's quarter turns
TURNS = (0.0, 30.0, 60.0)  # made before the op, and averaged, in prediction
HARMONICS = 6  # of the angle, in a class's template
_WIDTHS = (24, 24, 32, 48, 48)
_HALVING_ORDER = (2, 0, 1)  # which of those layers take a stride, as the image grows
_LARGEST_MAP = 10
_KNEE = 2.0  # in standard units; brighter pixels are compressed, as stars and specks need
_WHITENING_FLOOR = 0.01
_WHITENING_PATCHES = 40_000
_WINDOW_GAIN = 4.0  # lets the averaging window learn faster than the other parameters that Adam moves


@dataclass(frozen=True)
class Architecture:
    """Everything that fixes the network's shapes.

    Frames are `channels` × `side` × `side`. The layers see the central share `crop` of that side, at `size` pixels.
    """

    channels: int
    side: int
    classes: int
    crop: float
    size: int
    widths: list[int]
    kernel_sizes: list[int]
    strides: list[int]
    heads: int = 64
    hidden: int = 128

    @classmethod
    def choose(cls, channels: int, side: int, classes: int, crop: float, size: int) -> "Architecture":
        """Strides bring any size to a last map of 6 to 10, so that a feature's field spans most of the image."""
        halvings = max(math.ceil(math.log2(size / _LARGEST_MAP)), 0)
        extra = max(halvings - len(_HALVING_ORDER), 0)
        strides = [2] * extra + [2 if layer in _HALVING_ORDER[:halvings] else 1 for layer in range(len(_WIDTHS))]
        widths = [_WIDTHS[0]] * extra + list(_WIDTHS)
        return cls(channels, side, classes, crop, size, widths, [5] + [3] * (len(widths) - 1), strides)

    @property
    def map_side(self) -> int:
        return math.ceil(self.size / math.prod(self.strides))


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
    """Convolutions on the four quarter turns, pooled over positions in a subclass's way, and a head."""

    whitening: Tensor | None

    def __init__(self, architecture: Architecture, features: int) -> None:
        super().__init__()
        widths, self.strides = architecture.widths, architecture.strides
        shapes = zip(widths, (architecture.channels, *widths), architecture.kernel_sizes, strict=False)
        self.weights = nn.ParameterList(torch.empty(outputs, inputs, size, size) for outputs, inputs, size in shapes)
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths)
        self.head = Head(features, architecture.hidden, architecture.classes)
        self.register_buffer("whitening", None, persistent=False)

    def matrices(self) -> list[Tensor]:
        return [*self.weights, self.head.mixer]

    def kernels(self) -> list[Tensor]:
        """The layers' weights. In training the first is learned on whitened patches."""
        first, *rest = self.weights
        return [first if self.whitening is None else (first.flatten(1) @ self.whitening).view_as(first), *rest]

    def pool(self, images: Tensor) -> Tensor:
        """(N, VIEWS, features)."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.pool(images))

    @staticmethod
    def _op(images: Tensor, *network: Any, strides: list[int]) -> Tensor:
        return ops.rotate_conv_max(
            images, *network, angles=VIEWS, expand=False, bound=1, strides=strides, per_view=True
        ).values


class LocalExpert(Expert):
    """Each feature is its best match anywhere: a notch, a spot, a stroke."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, architecture.heads)
        self.readout = nn.Parameter(torch.empty(architecture.heads, architecture.widths[-1]))

    def matrices(self) -> list[Tensor]:
        return [*super().matrices(), self.readout]

    def pool(self, images: Tensor) -> Tensor:
        return self._op(images, self.kernels(), list(self.biases), self.readout, strides=self.strides)


class GlobalExpert(Expert):
    """Each feature is a weighted mean over the image, which describes a texture better than a maximum does."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, architecture.widths[-1])
        self.window = nn.Parameter(torch.zeros(architecture.widths[-1], architecture.map_side, architecture.map_side))

    def pool(self, images: Tensor) -> Tensor:
        # The mean is one more layer, as large as the map. Its stride leaves a 3×3 output, of which the bound keeps
        # the one position that covers the whole map.
        features, side, _ = self.window.shape
        identity = torch.eye(features, device=images.device, dtype=images.dtype)
        shares = (_WINDOW_GAIN * self.window).flatten(1).softmax(1).view_as(self.window)
        weights = [*self.kernels(), identity[..., None, None] * shares]
        biases = [*self.biases, identity.new_zeros(features)]
        return self._op(images, weights, biases, identity, strides=[*self.strides, (side - 1) // 2])


class Network(nn.Module):
    """Maps frames to calibrated logits, the same for every quarter turn and, with `flip`, mirror."""

    centre: Tensor
    scale: Tensor
    temperature: Tensor
    feature_median: Tensor
    feature_spread: Tensor
    templates: Tensor

    def __init__(self, architecture: Architecture, flip: bool) -> None:
        super().__init__()
        self.architecture, self.flip = architecture, flip
        self.local, self.whole = LocalExpert(architecture), GlobalExpert(architecture)
        self.register_buffer("centre", torch.zeros(architecture.channels, 1, 1))
        self.register_buffer("scale", torch.ones(architecture.channels, 1, 1))
        self.register_buffer("temperature", torch.ones(()))
        # What orientation.py reads angles by. The templates are complex, stored as pairs.
        features = architecture.heads + architecture.widths[-1]
        self.register_buffer("feature_median", torch.zeros(features))
        self.register_buffer("feature_spread", torch.ones(features))
        self.register_buffer("templates", torch.zeros(architecture.classes, HARMONICS, features, 2))
        self.float()

    @property
    def experts(self) -> tuple[Expert, ...]:
        return self.local, self.whole

    def matrices(self) -> list[Tensor]:
        return [matrix for expert in self.experts for matrix in expert.matrices()]

    @torch.no_grad()
    def initialise(self, sample: Tensor, generator: torch.Generator) -> None:
        """Draw the weights, and take the pixel statistics from a sample of the `cropped` training frames."""
        for matrix in self.matrices():
            nn.init.orthogonal_(matrix, math.sqrt(2) if matrix.ndim == 4 else 1, generator=generator)
        # The median is the background where there is one, which then matches the layers' zero padding.
        self.centre.copy_(sample.transpose(0, 1).flatten(1).median(1).values[:, None, None])
        spreads = (sample.double() - self.centre).square().mean((2, 3)).sqrt()
        self.scale.copy_(spreads.where(spreads > 0, math.nan).nanmedian(0).values.nan_to_num(1)[:, None, None])
        whitening = self._whitening(self.compress(sample))
        for expert in self.experts:
            expert.whitening = whitening

    @torch.no_grad()
    def finish(self) -> None:
        """Fold the whitening into the first layers."""
        for expert in self.experts:
            expert.weights[0].copy_(expert.kernels()[0])
            expert.whitening = None

    def cropped(self, frames: Tensor) -> Tensor:
        return zoom(frames, self.architecture.crop, self.architecture.size)

    def standardise(self, frames: Tensor) -> Tensor:
        """What the layers see: (N, C, size, size), in standard units."""
        return self.compress(self.cropped(frames))

    def compress(self, images: Tensor) -> Tensor:
        values = ((images - self.centre) / (_KNEE * self.scale)).clamp(-1e9, 1e9)
        # This is asinh, which torch does not vectorise.
        return _KNEE * (values.abs() + (values * values + 1).sqrt()).log() * values.sign()

    def pose(self, images: Tensor, turns: Sequence[float] = TURNS) -> Tensor:
        """(mirrors × turns × N, C, size, size), standardised."""
        images = self.standardise(images)
        mirrors = [images, images.flip(-1)] if self.flip else [images]
        return torch.cat([turn(mirror, degrees) for mirror in mirrors for degrees in turns])

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_features(images)[0]

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The features are the experts' pooled ones, averaged over every view, so they are invariant too."""
        posed, count = self.pose(images), images.shape[0]
        pooled = [expert.pool(posed) for expert in self.experts]
        logits = torch.cat([expert.head(each) for expert, each in zip(self.experts, pooled, strict=True)])
        features = torch.cat(pooled, dim=2).unflatten(0, (-1, count)).mean((0, 2))
        return logits.unflatten(0, (-1, count)).mean(0) / self.temperature, features

    def _whitening(self, images: Tensor) -> Tensor:
        """The matrix that gives the first layer's patches nearly equal variance in every direction."""
        count, _, side, _ = images.shape
        stride = math.ceil(side * math.sqrt(count / _WHITENING_PATCHES))
        images = torch.cat([turn(part, 360 * index / 16) for index, part in enumerate(images.chunk(16))])
        patches = nn.functional.unfold(images, self.architecture.kernel_sizes[0], stride=stride).mT.flatten(0, 1)
        variances, directions = torch.linalg.eigh((patches.T @ patches).double() / len(patches))
        floor = _WHITENING_FLOOR * variances.mean().clamp(min=1e-3)
        return ((directions * (variances + floor).rsqrt()) @ directions.T).float()
