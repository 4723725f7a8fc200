"""Linear discriminant analysis of the fixed descriptors: the linear expert, and a quick trial of any crop."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.warp import rotations, warp
from ..evaluation.calibration import fit_temperature
from ..evaluation.holdout import folds
from ..evaluation.votes import choose_rows, class_priors
from .descriptors import LIMIT, colour_axes, describe
from .frames import USUAL_SIZE, few_of, zoom
from .units import compress, pixel_statistics

_FOLDS = 10
_SHRINKAGE = 0.5  # added to the covariance within classes, whose diagonal is about 1
_RELEVANCE = 0.35  # a descriptor is scaled by this power of its variance between classes over that within
_LEAST_SPREAD = 5e-3  # of a descriptor, so that rounding is never taken for a signal
_CPU_PIXELS, _GPU_PIXELS = 2**17, 2**22  # of a batch; on a CPU its maps should stay in the cache


class Sample(NamedTuple):
    """Some of the training images, with weights that keep each class's share, and their folds."""

    rows: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    folds: np.ndarray
    priors: np.ndarray

    @classmethod
    def draw(
        cls,
        targets: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray,
        classes: int,
        needed: np.ndarray,
        limit: int,
        rng: np.random.Generator,
    ) -> "Sample":
        rows = choose_rows(targets, needed, limit, rng)
        own = targets[rows]
        kept = weights[rows] * np.bincount(targets, weights)[own] / np.bincount(own, weights[rows])[own]
        priors = class_priors(targets, weights, classes)
        return cls(rows, own, kept / kept.mean(), folds(own, groups[rows], _FOLDS, rng), priors)

    @property
    def judged(self) -> np.ndarray:
        """The images whose class the other folds know."""
        spread = [len(np.unique(self.folds[self.targets == label])) for label in range(len(self.priors))]
        return np.array(spread)[self.targets] > 1


class Discriminant(NamedTuple):
    """A `LinearExpert`'s state, and the sample's logits from other folds. Both are calibrated for equal classes."""

    state: dict[str, Tensor]
    held_out: np.ndarray


def fit_discriminant(
    frames: Tensor, sample: Sample, crop: float, size: int, flip: bool, device: torch.device, turned: int = 0
) -> Discriminant:
    """`turned` images are also learned at an oblique angle, so that the corners and interpolation do not mislead."""
    few = zoom(few_of(frames), crop, min(size, USUAL_SIZE))
    centre, scale = pixel_statistics(few)
    axes = colour_axes(compress(few, centre, scale))
    count = len(sample.rows)
    copies = np.linspace(0, count - 1, min(turned, count)).astype(int)

    def described(rows: np.ndarray, radians: Tensor | None) -> Tensor:
        parts, step = [], max((_CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS) // size**2, 1)
        for at in torch.arange(len(rows)).split(step):
            batch = frames[torch.from_numpy(rows)[at]].to(device)
            batch = batch if radians is None else warp(batch, rotations(radians[at].to(device)))
            images = compress(zoom(batch, crop, size), centre.to(device), scale.to(device))
            parts.append(describe(images, axes.to(device), flip).cpu())
        return torch.cat(parts)

    rows = described(sample.rows, None)
    if len(copies):
        rows = torch.cat([rows, described(sample.rows[copies], 1.0 + torch.arange(len(copies)).float())])
    mean, gain = rows.mean(0), 1 / rows.std(0).clamp(min=_LEAST_SPREAD)
    rows = ((rows - mean) * gain).clamp(-LIMIT, LIMIT)
    sources = np.r_[np.arange(count), copies]
    targets, weights, parts = (each[sources] for each in (sample.targets, sample.weights, sample.folds))
    classes, held_out = len(sample.priors), np.zeros((count, len(sample.priors)))
    for fold in np.unique(parts) if np.ptp(parts) else ():
        weight, bias = _solve(rows[parts != fold], targets[parts != fold], weights[parts != fold], classes)
        held_out[sample.folds == fold] = (rows[:count][sample.folds == fold] @ weight + bias).numpy()
    judged = sample.judged
    balanced = sample.weights / np.exp(sample.priors)[sample.targets]
    factor = 1 / fit_temperature(held_out[judged], sample.targets[judged], balanced[judged])
    weight, bias = _solve(rows, targets, weights, classes)
    state = {"axes": axes, "mean": mean, "gain": gain, "weight": weight * factor, "bias": bias * factor}
    return Discriminant(state, held_out * factor)


def _solve(rows: Tensor, targets: np.ndarray, weights: np.ndarray, classes: int) -> tuple[Tensor, Tensor]:
    """The weight (columns, classes) and bias of the shrunk discriminant. An absent class lies at the mean of all."""
    shares, labels = torch.from_numpy(weights / weights.sum()).float(), torch.from_numpy(targets)
    members = torch.eye(classes, dtype=torch.float32)[labels] * shares[:, None]
    totals, centre = members.sum(0), shares @ rows
    means = members.T @ (rows - centre) / totals.clamp(min=1e-30)[:, None]
    residuals = (rows - centre - means[labels]) * shares.sqrt()[:, None]
    gain = 1 / (residuals.norm(dim=0) + 0.05)
    gain = gain * (totals @ (means * gain).square() + 1e-3) ** _RELEVANCE
    gain = gain / ((residuals * gain).square().sum(0).mean().sqrt() + 1e-3)
    residuals, means = residuals * gain, means * gain
    # By Woodbury's identity, as there are usually fewer images than descriptors.
    gram = (residuals @ residuals.T).double()
    gram.diagonal().add_(_SHRINKAGE)
    weight = means.T - residuals.T @ torch.linalg.solve(gram, (residuals @ means.T).double()).float()
    bias = -((means / 2 + centre * gain) * weight.T).sum(1)
    weight = weight * gain[:, None]
    return weight - weight.mean(1, keepdim=True), bias - bias.mean()
