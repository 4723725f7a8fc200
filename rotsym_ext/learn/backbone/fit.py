"""Fit a backbone's head, and its vote beside the CNN's."""

import functools
import hashlib
import json

import numpy as np
import torch
from torch import Tensor

from ...progress import track
from ..cnn.fit import Fit
from ..evaluation.holdout import folds
from ..evaluation.votes import choose_rows, class_priors, fit_votes
from .colours import value_ranges
from .expert import Backbone, over_turns
from .head import fit_head
from .pretrained import Pretrained

_MAX_IMAGES = 4000  # for the head, whose solution takes their square in memory
_FOLDS = 10


def fit_backbone(
    pretrained: Pretrained,
    cnn: Fit,
    frames: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    sets: np.ndarray,
    *,
    rng: np.random.Generator,
    device: torch.device,
    verbose: bool,
) -> Backbone:
    """The result is on the CPU. `sets` numbers the images that are not independent, and each stays in one fold."""
    architecture = cnn.network.architecture
    backbone = Backbone(pretrained, architecture, cnn.network.flip)
    rows = choose_rows(targets, cnn.held_rows, _MAX_IMAGES, rng)
    backbone.ranges = value_ranges(frames)
    features = _features(backbone, frames, rows, device, "Backbone" if verbose else None)
    priors = class_priors(targets, weights, architecture.classes)
    head = fit_head(
        features,
        backbone.statistics.layout,
        targets[rows],
        weights[rows],
        priors,
        folds(targets[rows], sets[rows], _FOLDS, rng),
    )
    held = np.searchsorted(rows, cnn.held_rows)
    votes = fit_votes(cnn.held_logits, head.held_out, held, targets[rows], weights[rows], priors)
    backbone.mean, backbone.weight, backbone.bias = head.mean, head.weight, head.bias
    backbone.votes = torch.from_numpy(votes).float()
    return backbone


@torch.no_grad()
def _features(
    backbone: Backbone, frames: np.ndarray, rows: np.ndarray, device: torch.device, label: str | None
) -> Tensor:
    """The mean over four turns. With `flip`, half of the images are mirrored first.

    That costs half as much as all eight views, and is their mean but for a little noise. Each image is a batch of its
    own, so that a remembered row is the very one that would be computed.
    """
    model = hashlib.sha256(json.dumps([str(device), *backbone.export()[1].values()]).encode())
    for tensor in backbone.statistics.pretrained.checkpoint.tensors.values():
        model.update(tensor.numpy().data)
    features = torch.empty(len(rows), backbone.statistics.columns, dtype=torch.float32)
    describe = over_turns(backbone.statistics, flip=False).to(device)
    for feature, row in zip(features, track(rows, label), strict=False):
        picture = backbone.pictures(torch.from_numpy(frames[row : row + 1]))
        if backbone.flip and hashlib.sha256(picture.numpy().tobytes()).digest()[0] % 2:
            picture = picture.flip(3)
        known = _remembered(model.digest(), hashlib.sha256(picture.numpy().tobytes()).digest())
        if not known:
            known.append(describe(picture.to(device))[0].cpu())
        feature.copy_(known[0])
    describe.cpu()
    return features


@functools.lru_cache(_MAX_IMAGES)
def _remembered(model: bytes, picture: bytes) -> list[Tensor]:
    """A place for one picture's features, since validation and a last fit would otherwise each pay for them."""
    return []
