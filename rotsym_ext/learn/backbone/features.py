"""Describe an image by statistics of a pretrained network's tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .pretrained import Pretrained

_DEPTHS = 6  # hidden states that are read. The middle ones suit scientific images better than the last


class TokenStatistics(nn.Module):
    """From RGB images to one row each: the columns that tell what is there, and then `layout` that tell where.

    The first are the class token and each feature's mean, spread and extremes over the image. The others are the
    differences between the four quadrants of its middle, which keep a spiral's handedness through a mean over turns.
    """

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.pretrained = pretrained
        with torch.no_grad():
            states = self.tokens(torch.zeros(1, 3, pretrained.side, pretrained.side, dtype=torch.float32))
        self.columns, self.layout = self.pool(states).shape[1], 4 * sum(state.shape[2] for state in states)

    def forward(self, images: Tensor) -> Tensor:
        return self.pool(self.tokens(images))

    def tokens(self, images: Tensor) -> list[Tensor]:
        """Normalised (N, tokens, features) at several depths. Any class and register tokens come first."""
        states = self.pretrained(images)
        last = len(states) - 1
        chosen = (states[depth] for depth in sorted({math.ceil(last * (n + 1) / _DEPTHS) for n in range(_DEPTHS)}))
        rows = (state.flatten(2).mT if state.ndim == 4 else state for state in chosen)
        return [nn.functional.layer_norm(row, row.shape[2:]) for row in rows]

    @staticmethod
    def pool(states: Sequence[Tensor]) -> Tensor:
        contents, layouts = [], []
        for state in states:
            grid = patches(state)
            places = grid.flatten(1, 2)
            mean = places.mean(1)
            spread = ((places - mean[:, None]).square().mean(1) + 1e-6).sqrt()
            contents += [mean, spread, places.amax(1), places.amin(1)]
            if state.shape[1] > places.shape[1]:
                contents.append(state[:, 0])
            halves = _middle_halves(grid.shape[1]).to(state)
            quadrants = torch.kron(halves, halves)
            layouts.append(((quadrants - quadrants.mean(0)) @ places).flatten(1))
        return torch.cat(contents + layouts, dim=1)


def patches(state: Tensor) -> Tensor:
    """The tokens that stand for places, as (N, rows, columns, features)."""
    side = math.isqrt(state.shape[1])
    return state[:, -side * side :].unflatten(1, (side, side))


def _middle_halves(length: int) -> Tensor:
    """(2, length): the means over the second and the third quarter of an axis."""
    edges = np.array([[0.25], [0.5], [0.75]]) * length
    covered = np.diff(np.clip(edges - np.arange(length), 0, 1), axis=0)
    return torch.tensor(covered / covered.sum(1, keepdims=True), dtype=torch.float32)
