"""The shapes of the estimator's network, as a model file records them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .frames import USUAL_SIZE

TURNS = (0.0, 30.0, 60.0)
_WIDTHS = (24, 24, 32, 48, 48)
_HALVING_ORDER = (2, 0, 1)  # which of those layers take a stride, as the image grows
_LARGEST_MAP = 10
_SHAPE_SIZE = 40
_HEADS = 64
_LARGEST_OBLIQUE = 96  # larger crops are seen for their finest detail, which oblique views would blur
_STEP_OVERHEAD = 1e6  # what augmentation, the head and the optimiser cost, in multiply-adds a view
_AFFORDABLE = 12.5e6  # multiply-adds a view, of all the experts together, at the full number of epochs


@dataclass(frozen=True)
class Trunk:
    """One expert's convolutions, on the crop at `size` pixels.

    `pool` says what becomes of the last map: the maximum of each of `features` readouts, or each channel's weighted
    mean, or with `root` its square root. Prediction averages over the four quarter turns of each of `turns`.
    """

    pool: Literal["max", "mean"]
    size: int
    widths: Sequence[int]
    kernel_sizes: Sequence[int]
    strides: Sequence[int]
    features: int
    turns: Sequence[float]
    root: bool = False

    @classmethod
    def deep(cls, pool: Literal["max", "mean"], size: int) -> "Trunk":
        """Strides bring the size to a last map of 6 to 10, so that a feature's field spans most of the image."""
        halvings = max(math.ceil(math.log2(size / _LARGEST_MAP)), 0)
        strides = [2 if layer in _HALVING_ORDER[:halvings] else 1 for layer in range(len(_WIDTHS))]
        return cls(pool, size, _WIDTHS, (5, 3, 3, 3, 3), strides, _HEADS if pool == "max" else _WIDTHS[-1], TURNS)

    @classmethod
    def shallow(cls, pool: Literal["max", "mean"], size: int) -> "Trunk":
        """A feature's field is 17 pixels wide. With few labels, that learns textures and spots better than depth."""
        if pool == "mean":
            return cls(pool, size, (24, 32, 64), (5, 3, 3), (2, 2, 2), 64, TURNS, root=True)
        if size <= _LARGEST_OBLIQUE:
            return cls(pool, size, (16, 24, 32), (5, 3, 3), (2, 2, 2), _HEADS, TURNS)
        return cls(pool, size, (8, 16, 32), (5, 3, 3), (2, 2, 2), _HEADS // 2, (0.0,))

    def cost(self, channels: int) -> float:
        """In multiply-adds a view."""
        total, side = _STEP_OVERHEAD, self.size
        for width, size, stride in zip(self.widths, self.kernel_sizes, self.strides, strict=True):
            side = math.ceil(side / stride)
            total, channels = total + side**2 * size**2 * channels * width, width
        return total

    @property
    def map_side(self) -> int:
        return math.ceil(self.size / math.prod(self.strides))

    @property
    def oblique(self) -> bool:
        return len(self.turns) > 1


@dataclass(frozen=True)
class Architecture:
    """Frames are `channels` × `side` × `side`, and the network looks at the central share `crop` of that side.

    `size` is the finest resolution at which it does, and that of the linear expert, if there is one, on a number of
    fixed `descriptors`.
    """

    channels: int
    side: int
    classes: int
    crop: float
    size: int
    trunks: Sequence[Trunk]
    descriptors: int = 0
    hidden: int = 128

    def __post_init__(self) -> None:
        trunks = [Trunk(**each) if isinstance(each, dict) else each for each in self.trunks]  # as JSON holds them
        if not all(0 < trunk.size <= self.size and 0 < len(trunk.turns) <= len(TURNS) for trunk in trunks):
            raise ValueError("an expert's size or number of turns is out of range")
        if not 0 < self.crop <= 1:
            raise ValueError(f"a crop of {self.crop} is no share of the side")
        object.__setattr__(self, "trunks", trunks)

    @property
    def usual_size(self) -> int:
        """The resolution of the pixel statistics and of `Network.standardise`."""
        return min(self.size, USUAL_SIZE)

    @property
    def small(self) -> bool:
        """Too small for much texture, so shape must tell the classes apart."""
        return self.size <= _SHAPE_SIZE

    def affordable(self, trunk: Trunk) -> float:
        """The share of the usual epochs that an expert gets, so that each takes an equal part of a fixed time."""
        return min(_AFFORDABLE / len(self.trunks) / trunk.cost(min(self.channels, 3)), 1)


def choose_trunks(size: int) -> list[Trunk]:
    """A small image gets two deep experts. A larger one gets one for shapes, one for textures and one for spots."""
    if size <= _SHAPE_SIZE:
        return [Trunk.deep("max", size), Trunk.deep("mean", size)]
    return [Trunk.deep("max", _SHAPE_SIZE), Trunk.shallow("mean", min(size, USUAL_SIZE)), Trunk.shallow("max", size)]
