"""The four classifiers of Kohler and Walter. Each maps (N, C, H, W) to (N,), an estimate of P(class 1)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..arguments import whole_number
from .initialisation import start_dense
from .layer import RotateConvMax


class _Branches(nn.Module):
    """The maximum of independent networks with one head each, over the views that `views` asks for."""

    def __init__(
        self,
        channels: int | Sequence[int],
        kernel_sizes: int | Sequence[int],
        bound: int,
        branches: int,
        in_channels: int,
        generator: torch.Generator | None,
        **views: Any,
    ) -> None:
        super().__init__()
        groups = whole_number("branches", branches, 1)
        self.features = RotateConvMax(
            in_channels, channels, kernel_sizes, bound=bound, groups=groups, generator=generator, **views
        )
        # No bias follows the readout, so one that starts negative would have to pass through zero to estimate 1.
        self.features.readout.detach().fill_(1 / self.features.channels[-1])

    def forward(self, images: Tensor) -> Tensor:
        return self.features(images).max(1).values


class MaxHeadCNN(_Branches):
    """F2: the maximum of `branches` networks on the image as it is."""

    _ANGLES = 1

    def __init__(
        self,
        channels: int | Sequence[int],
        kernel_sizes: int | Sequence[int],
        bound: int,
        branches: int,
        in_channels: int = 1,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(
            channels, kernel_sizes, bound, branches, in_channels, generator, angles=self._ANGLES, expand=False
        )


class QuarterTurnCNN(MaxHeadCNN):
    """F3: the maximum of `branches` networks over the image's four quarter turns."""

    _ANGLES = 4


class MultiAngleCNN(_Branches):
    """F4: the maximum of one network over `angles` turns of the image, on a canvas that crops nothing."""

    def __init__(
        self,
        channels: int | Sequence[int],
        kernel_sizes: int | Sequence[int],
        bound: int,
        angles: int | Sequence[float] = 8,
        in_channels: int = 1,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(channels, kernel_sizes, bound, 1, in_channels, generator, angles=angles)

    def forward(self, images: Tensor) -> Tensor:
        return self.features(images).squeeze(1)


class DenseHeadCNN(_Branches):
    """F1: `branches` networks on the image as it is, then ceil(log2(branches)) ReLU layers of 3 * branches units."""

    def __init__(
        self,
        channels: int | Sequence[int],
        kernel_sizes: int | Sequence[int],
        bound: int,
        branches: int,
        in_channels: int = 1,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(channels, kernel_sizes, bound, branches, in_channels, generator, angles=1, expand=False)
        self.head = _dense_head(branches, generator)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images)).squeeze(1)


def _dense_head(branches: int, generator: torch.Generator | None) -> nn.Sequential:
    widths = [branches, *[3 * branches] * math.ceil(math.log2(branches)), 1]
    # Built without storage, because Linear would draw its own weights from the global generator.
    *hidden, output = (
        nn.Linear(inputs, outputs, device="meta").to_empty(device=torch.get_default_device())
        for inputs, outputs in pairwise(widths)
    )
    start_dense([*hidden, output], generator)
    return nn.Sequential(*(module for layer in hidden for module in (layer, nn.ReLU())), output)
