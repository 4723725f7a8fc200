"""The network of Kohler and Walter's Theorem 1, and the rate that the theorem proves for it."""

import math
from dataclasses import dataclass

import torch

from ..arguments import whole_number
from ..data.hierarchical import MAX_LEVEL, level_bound
from ..nn import DenseHeadCNN

MAX_LAYERS = 100_000
MAX_WEIGHTS = 2**30


@dataclass(frozen=True)
class Architecture:
    """The arguments of a `DenseHeadCNN`, and the power of n with which its excess risk is proven to fall."""

    channels: int
    kernel_sizes: tuple[int, ...]
    bound: int
    branches: int
    slope: float

    @property
    def weights(self) -> int:
        """About how many weights the convolutions have."""
        return self.branches * self.channels**2 * sum(size**2 for size in self.kernel_sizes)

    def build(self, generator: torch.Generator | None = None) -> DenseHeadCNN:
        """The untrained classifier."""
        if self.weights > MAX_WEIGHTS:
            raise ValueError(f"this network has {self.weights:,} weights, and the limit is {MAX_WEIGHTS:,}")
        return DenseHeadCNN(self.channels, self.kernel_sizes, self.bound, self.branches, generator=generator)


def theorem_architecture(
    samples: int,
    level: int,
    resolution: int,
    *,
    smoothness: float = 1.0,
    scaling: float = 2.0,
    depth_constant: float = 1.0,
    extra_channels: int = 1,
) -> Architecture:
    """Theorem 1's network for `samples` training images from a hierarchical model of the given level.

    `smoothness` is the paper's p and `scaling` its c. `depth_constant` and `extra_channels` are its c1 and c2,
    which the theorem only asks to be large enough.
    """
    whole_number("samples", samples, 1)
    whole_number("extra_channels", extra_channels, least=0)
    whole_number("level", level, 1, MAX_LEVEL)
    whole_number(f"the resolution for level {level}", resolution, least=2**level + 2 * level - 1)
    if not (1 <= smoothness < math.inf and 1 < scaling < math.inf and 0 < depth_constant < math.inf):
        raise ValueError(
            "expected finite smoothness >= 1, scaling > 1 and depth_constant > 0, "
            f"got {smoothness}, {scaling} and {depth_constant}"
        )
    depth = math.ceil(depth_constant * samples ** (2 / (2 * smoothness + 4)) * (1 - 1e-12))  # an exact root stays whole
    layers = [4 ** (level - stage) * (depth + 1) for stage in range(level + 1)]
    if sum(layers) > MAX_LAYERS:
        raise ValueError(f"this network has {sum(layers):,} layers, and the limit is {MAX_LAYERS:,}")
    sizes = [3 if stage <= 1 else 2 ** (stage - 1) + 3 for stage in range(level + 1)]
    return Architecture(
        channels=5 * 4 ** (level - 1) + extra_channels,
        kernel_sizes=tuple(size for size, count in zip(sizes, layers, strict=True) for _ in range(count)),
        bound=level_bound(level),
        branches=math.ceil(2 ** (level - 0.5) * math.pi / (scaling - 1)),
        slope=-smoothness / (2 * smoothness + 4),
    )
