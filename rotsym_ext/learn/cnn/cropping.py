"""Find the central part of the frame in which the classes differ, by cross-validated trials of the linear expert."""

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor

from ...progress import track
from .discriminant import Sample, fit_discriminant

_CROPS = (1.0, 0.7, 0.5, 0.35, 0.25, 0.18)
_MARGIN = 1.25  # the trials favour an object's inside, while the convolutions want its outline too
_TRIAL_SIZE = 48
_LEAST_SIDE = 40  # smaller frames have neither detail to gain nor much clutter to lose
_LEAST_PIXELS = 20  # across a crop
_LEAST_IMAGES = 20
_LEAST_GAIN = 0.02  # in the mean loss
_SURE = 2.0  # standard errors
_LEAST_SEPARATION = 1.0  # between two classes' margins, in their standard deviations


def choose_crop(frames: Tensor, sample: Sample, flip: bool, device: torch.device, label: str | None) -> float:
    """The whole frame, unless a crop is surely better, and loses no class."""
    side, judged = frames.shape[-1], sample.judged
    if side < _LEAST_SIDE or len(judged) < _LEAST_IMAGES or not judged.all():
        return 1.0  # nothing could tell where a class that no fold tests lies
    targets = sample.targets
    losses: dict[float, np.ndarray] = {}
    safe = []
    for crop in track([crop for crop in _CROPS if crop * side >= _LEAST_PIXELS], label):
        logits = fit_discriminant(frames, sample, crop, min(round(crop * side), _TRIAL_SIZE), flip, device).held_out
        losses[crop] = -log_softmax(logits, axis=1)[np.arange(len(targets)), targets]
        if _surely_worse(losses[crop] - min(losses.values(), key=np.mean)):
            break
        harms = any(_surely_worse((losses[crop] - losses[1])[targets == each]) for each in np.unique(targets))
        if _surely_worse(losses[1] - losses[crop]) and not harms and _parts_all_classes(logits, targets):
            safe.append(crop)
    if not safe:
        return 1.0
    # Crops that are nearly as good as the best have a say, which steadies the choice.
    best = min((losses[crop] for crop in safe), key=np.mean)
    says = [np.exp(-(losses[crop] - best).mean() / (_standard_error(losses[crop] - best) + 1e-9)) for crop in safe]
    # In tenths, so that fits on subsets of one set mostly agree, and can share a backbone's features.
    return round(_MARGIN * float(np.exp(np.average(np.log(safe), weights=says))), 1)


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values)))


def _surely_worse(excess: np.ndarray) -> bool:
    return bool(excess.mean() > max(_SURE * _standard_error(excess), _LEAST_GAIN))


def _parts_all_classes(logits: np.ndarray, targets: np.ndarray) -> bool:
    """Two classes that the trial cannot tell apart may differ outside the crop, in a way that only a CNN learns."""
    labels, counts = np.unique(targets, return_counts=True)
    margins = (logits[targets == label][:, [label]] - logits[targets == label][:, labels] for label in labels)
    means, variances = np.array([(each.mean(0), each.var(0, ddof=1)) for each in margins]).swapaxes(0, 1)
    separations = (means + means.T) / np.sqrt((variances + variances.T) / 2 + 1e-12)
    bounds = separations + _SURE * np.sqrt(1 / counts + 1 / counts[:, None])
    return bool(bounds[~np.eye(len(labels), dtype=bool)].min() >= _LEAST_SEPARATION)
