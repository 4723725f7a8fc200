"""The length of a training, and its learning rate at each step."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    """How long and how fast to train.

    `weight_decay` is AdamW's, and spares parameters of one dimension (biases and scales). The one-cycle
    schedule climbs to `learning_rate` over the first `warmup` share of the steps and falls along a cosine.
    """

    epochs: int
    batch_size: int = 32
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    schedule: Literal["constant", "one-cycle"] = "constant"
    warmup: float = 0.25
    betas: tuple[float, float] = (0.9, 0.999)

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {getattr(self, name)}")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"weight_decay must be finite and at least 0, got {self.weight_decay}")
        if not all(0 <= share < 1 for share in (self.warmup, *self.betas)):
            raise ValueError(f"warmup and betas must be in [0, 1), got {self.warmup} and {self.betas}")
        if self.schedule not in ("constant", "one-cycle"):
            raise ValueError(f"schedule must be 'constant' or 'one-cycle', got {self.schedule!r}")

    def rate(self, progress: float) -> float:
        """The learning rate once the share `progress` of the training is done."""
        if self.schedule == "constant":
            return self.learning_rate
        if progress < self.warmup:
            return self.learning_rate * progress / self.warmup
        return self.learning_rate * (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2
