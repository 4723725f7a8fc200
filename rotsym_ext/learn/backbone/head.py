"""A linear head on frozen features: ridge regression on the labels, with its settings cross-validated."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..evaluation.calibration import fit_temperature
from ..evaluation.votes import fit_factors

_LAYOUT_SHARES = (0.0, 0.2, 0.7)  # of the kernel
_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # for a kernel whose diagonal is about 1
_INTERCEPT = 100.0  # a constant in the kernel, large enough to leave the intercept free
_LEAST_SPREAD = 2e-3  # of a feature; the tokens are normalised
# Where nothing can be held out. The scores are about 1 for the right class and 0 for the others.
_USUAL_SHARE, _USUAL_PENALTY, _USUAL_GAIN = 0.2, 0.1, 5.0


class Head(NamedTuple):
    """`(features - mean) @ weight + bias` are calibrated logits. `held_out` holds each image's, from other folds."""

    mean: Tensor
    weight: Tensor
    bias: Tensor
    held_out: np.ndarray


def fit_head(
    features: Tensor, layout: int, targets: np.ndarray, weights: np.ndarray, priors: np.ndarray, folds: np.ndarray
) -> Head:
    """The last `layout` columns count for more or less than the others, as the folds say. Overwrites `features`.

    Least squares would neglect small classes, so they are balanced for it, and `priors` come in with the calibration.
    """
    mean, spread = features.mean(0), features.std(0).clamp(min=_LEAST_SPREAD)
    parts = features.sub_(mean).div_(spread).split([features.shape[1] - layout, layout], dim=1)
    kernels = [part @ part.T / part.shape[1] for part in parts]
    balanced = weights / np.bincount(targets, weights)[targets]
    roots = torch.from_numpy(np.sqrt(balanced / balanced.mean()))[:, None]
    wanted = roots * torch.eye(len(priors), dtype=torch.float64)[targets]
    # The other folds know nothing of a class that lies in one fold, so its errors say nothing of the settings.
    judged = np.array([len(np.unique(folds[targets == label])) > 1 for label in range(len(priors))])[targets]
    shares, penalties = (_LAYOUT_SHARES, _PENALTIES) if judged.any() else ((_USUAL_SHARE,), (_USUAL_PENALTY,))

    def candidates() -> Iterator[tuple[float, Tensor, Tensor]]:
        for share in shares:
            kernel = torch.lerp(kernels[0], kernels[1], share).double().add_(_INTERCEPT).mul_(roots).mul_(roots.T)
            yield from ((share, *each) for each in _ridge_path(kernel, wanted, penalties, folds))

    share, duals, residuals = min(candidates(), key=lambda each: each[2][judged].square().sum())
    scores = ((wanted - residuals) / roots).numpy()
    gain, offsets = _calibrate(scores[judged], targets[judged], balanced[judged], priors)
    duals = duals * roots * gain
    weight = [part.T @ duals.float() * own / part.shape[1] for part, own in zip(parts, (1 - share, share), strict=True)]
    bias = _INTERCEPT * duals.sum(0) + torch.from_numpy(offsets)
    return Head(mean, torch.cat(weight) / spread[:, None], bias.float(), scores * gain + offsets)


def _calibrate(
    scores: np.ndarray, targets: np.ndarray, balanced: np.ndarray, priors: np.ndarray
) -> tuple[float, np.ndarray]:
    """The factor of the scores, and each class's offset. Few images leave some of the priors in the scores."""
    if not len(targets):
        return _USUAL_GAIN, priors
    gain = 1 / fit_temperature(scores, targets, balanced)
    terms = np.stack(np.broadcast_arrays(scores * gain, priors))
    factors = fit_factors(terms, targets, balanced * np.exp(priors)[targets], np.array([1, 0.5]), 0.5)
    return gain * float(factors[0]), priors * factors[1]


def _ridge_path(
    kernel: Tensor, wanted: Tensor, penalties: tuple[float, ...], folds: np.ndarray
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each penalty, the dual coefficients and the cross-validated residuals, which need no further fit."""
    values, vectors = torch.linalg.eigh(kernel)
    projected = vectors.T @ wanted
    for penalty in penalties:
        gains = 1 / (values.clamp(min=0) + penalty)
        duals, residuals = vectors @ (gains[:, None] * projected), torch.empty_like(wanted)
        for fold in np.unique(folds):
            rows = vectors[folds == fold]
            residuals[folds == fold] = torch.linalg.solve(rows * gains @ rows.T, duals[folds == fold])
        yield duals, residuals
