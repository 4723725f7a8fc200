"""Out-of-distribution detection: whether an image lies as near the training images as they lie to each other."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

_NEIGHBOURS = 5
_MAX_COLUMNS = 256  # longer rows are shortened by a count sketch, which keeps their distances
_QUANTILE = 0.99
_FENCE = 3.0  # Tukey's, in interquartile ranges, so that a few odd training images do not raise the limit
_FEATURE_SHRINKAGE, _TEXTURE_SHRINKAGE = 1.0, 0.05
_TEXTURE_SPREAD = 0.1  # the least change that counts: a tenth of a standard unit, or of a contrast
_TAIL = 0.02  # of an image's pixels
_FLAT = 0.01  # in standard units
_KEPT_CONFIDENCE = 0.1

Array = TypeVar("Array", np.ndarray, Tensor)


class Familiarity(nn.Module):
    """Judges images by two descriptions, either of which can mark one: the model's features, and `texture`."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        """From a `state_dict`."""
        super().__init__()
        self.parts = nn.ModuleList(NeighbourDistance(with_prefix(tensors, f"parts.{index}.")) for index in range(2))

    @classmethod
    def fit(cls, features: Tensor, textures: Tensor, folds: np.ndarray, originals: int) -> "Familiarity":
        """From descriptions of that many `originals` and their copies, in folds that keep related images together."""
        least_spread = float(features.std(0).mean())
        margin = 1 / math.sqrt(originals) + 4 / originals  # few images show little of the tail
        parts = [
            _fit_neighbours(features, torch.from_numpy(folds), least_spread, _FEATURE_SHRINKAGE, margin),
            _fit_neighbours(textures, torch.from_numpy(folds), _TEXTURE_SPREAD, _TEXTURE_SHRINKAGE, margin),
        ]
        return cls({f"parts.{index}.{name}": value for index, part in enumerate(parts) for name, value in part.items()})

    def forward(self, features: Tensor, textures: Tensor) -> Tensor:
        """Which images are unfamiliar."""
        return self.parts[0](features) | self.parts[1](textures)


class NeighbourDistance(nn.Module):
    """Marks rows whose whitened distance to the nearest training rows is past a cross-validated limit."""

    mean: Tensor
    gain: Tensor
    whitening: Tensor
    rows: Tensor
    radii: Tensor  # each training row's own distance to its neighbours
    limit: Tensor

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name in ("mean", "gain", "whitening", "rows", "radii", "limit"):
            self.register_buffer(name, tensors[name].float())

    def forward(self, rows: Tensor) -> Tensor:
        distances, nearest = _neighbours(_sketch((rows - self.mean) * self.gain) @ self.whitening, self.rows)
        return ~(_score(distances, self.radii[nearest].mean(1)) <= self.limit)  # a NaN is unfamiliar


def texture(images: Tensor) -> Tensor:
    """Rows that describe standardised images (N, C, H, W), the same for every quarter turn and mirror.

    A classifier's features may ignore what does not part its classes. These hold each channel's mean, that of its
    centre and of its darkest and brightest pixels, and the logarithms of its contrast and its curvature at each octave.
    """
    height, width = images.shape[2:]
    mean = images.mean((2, 3), keepdim=True)
    centre = images[..., height // 3 : height - height // 3, width // 3 : width - width // 3].mean((2, 3))
    count = math.ceil(_TAIL * height * width)
    if torch.compiler.is_exporting():
        tails = [images.flatten(2).topk(count, largest=largest).values.mean(2) for largest in (False, True)]
    else:
        ranked = np.sort(images.flatten(2).cpu().numpy())  # ten times as fast as torch's topk on a CPU
        tails = [images.new_tensor(tail.mean(2)) for tail in (ranked[..., :count], ranked[..., -count:])]
    powers = [(images - mean).square().mean((2, 3))]
    for octave in range((min(height, width) // 3).bit_length()):
        down, across = (_curvature(images, 2**octave, axis).square().mean((2, 3)) for axis in (2, 3))
        powers.append((down + across) / 12)  # the variance, for white noise
    return torch.cat([mean.flatten(1), centre, *tails, *((power.sqrt() + _FLAT).log() for power in powers)], dim=1)


def without_confidence(probabilities: Array) -> Array:
    """Nearly equal probabilities (n, classes), in the same order."""
    return _KEPT_CONFIDENCE * probabilities + (1 - _KEPT_CONFIDENCE) / probabilities.shape[1]


def with_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _curvature(images: Tensor, step: int, axis: int) -> Tensor:
    before, here, after = (images.narrow(axis, index * step, images.shape[axis] - 2 * step) for index in range(3))
    return torch.add(before + after, here, alpha=-2)


def _fit_neighbours(
    rows: Tensor, folds: Tensor, least_spread: float, shrinkage: float, margin: float
) -> dict[str, Tensor]:
    """The state of a `NeighbourDistance`."""
    mean, spread = rows.mean(0), rows.std(0).clamp(min=least_spread or 1)
    gain = (2 * torch.randint(2, spread.shape, generator=torch.Generator().manual_seed(0)) - 1) / spread
    rows = _sketch((rows - mean) * gain)
    radii, found = torch.empty(len(rows)), []
    for fold in folds.unique():
        held, seen = (folds == fold).nonzero()[:, 0], (folds != fold).nonzero()[:, 0]
        whitening = _whitening(rows[seen], shrinkage)
        radii[held], nearest = _neighbours(rows[held] @ whitening, rows[seen] @ whitening)
        found.append((held, seen[nearest]))
    radii.clamp_(min=0.1)  # of a standard unit, where images repeat exactly
    scores = torch.cat([_score(radii[held], radii[nearest].mean(1)) for held, nearest in found]).log()
    lower, upper, high = scores.quantile(torch.tensor([0.25, 0.75, _QUANTILE]))
    limit = high.minimum(upper + _FENCE * (upper - lower)).exp() * (1 + margin)
    whitening = _whitening(rows, shrinkage)
    return {
        "mean": mean,
        "gain": gain,
        "whitening": whitening,
        "rows": rows @ whitening,
        "radii": radii,
        "limit": limit,
    }


def _sketch(rows: Tensor) -> Tensor:
    if rows.shape[1] <= _MAX_COLUMNS:
        return rows
    return nn.functional.pad(rows, (0, -rows.shape[1] % _MAX_COLUMNS)).unflatten(1, (-1, _MAX_COLUMNS)).sum(1)


def _whitening(rows: Tensor, shrinkage: float) -> Tensor:
    centred = (rows - rows.mean(0)).double()
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(rows))
    return (directions * (variances.clamp(min=0) + shrinkage).rsqrt()).float()


def _neighbours(rows: Tensor, others: Tensor) -> Sequence[Tensor]:
    """Each row's mean distance to the nearest others, and which those are."""
    rows, others = rows.double(), others.double()
    squares = (rows * rows).sum(1, keepdim=True) + (others * others).sum(1) - 2 * rows @ others.T  # ONNX has no cdist
    squares, nearest = squares.topk(min(_NEIGHBOURS, len(others)), largest=False)
    return squares.float().clamp(min=0).sqrt().mean(1), nearest


def _score(distances: Tensor, radii: Tensor) -> Tensor:
    """Halfway between the plain distance and the local outlier factor, so that tight classes get tighter limits."""
    return distances / radii.sqrt()
