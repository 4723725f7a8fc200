"""The recipe by which the estimator's network is built, trained and calibrated."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from ..evaluation.calibration import fit_temperature
from ..evaluation.holdout import hold_out
from ..evaluation.votes import fit_factors, fit_votes, log_likelihood
from .architecture import Architecture, choose_trunks
from .cropping import choose_crop
from .discriminant import Discriminant, Sample, fit_discriminant
from .frames import FINEST_SIZE, MIN_SIZE, few_of, zoom
from .network import Network
from .orientation import learn_templates
from .trainer import Trainer
from .units import pixel_statistics

# Some images are kept back for calibration. They join for a second stage, so they are not wasted.
_CALIBRATION_SHARE = 0.2
_CALIBRATION_IMAGES = 1000
_FINISH_SHARE = 0.45
_FIRST_RATE, _FINISH_RATE = 5e-3, 3.5e-3
# An expert's share starts at the softmax of its held-out log-likelihood, tempered as if from at most so many images.
_TEMPERING, _RECORD_IMAGES, _SHARE_SPREAD = 0.3, 80, 0.1
_LEAST_SHARE = 0.05  # added to each expert's, when the second stage's time is shared out
_FINISH_ODDS = 2.0  # the second stage makes the convolutional experts better than their record, but not the linear one
_LEAST_VOTE = 0.05  # of the convolutional experts together, which explanations trace
_PROBE_IMAGES = 64
_TRIAL_IMAGES = 600
_LINEAR_IMAGES = (20, 2000)  # the least that the linear expert needs, and the most that it takes
_TURNED_IMAGES = 130
_TEMPLATE_IMAGES = 48  # of each class


class Fit(NamedTuple):
    """A network, and the calibrated logits that it gave the frames in `held_rows` before it had trained on them."""

    network: Network
    held_rows: np.ndarray
    held_logits: np.ndarray


def fit_network(
    frames: Tensor,
    targets: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    *,
    classes: int,
    flip: bool,
    crop: float | None,
    max_size: int | None,
    epochs: int | None,
    seed: int,
    device: torch.device,
    verbose: bool,
) -> Fit:
    """Build a network for `frames` (n, C, side, side), train it on `device`, and leave it on the CPU in eval mode."""
    rng = np.random.default_rng(seed)
    count, channels, side, _ = frames.shape
    is_held = hold_out(targets, groups, min(_CALIBRATION_SHARE, _CALIBRATION_IMAGES / count), rng)
    held = np.flatnonzero(is_held)
    if crop is None:
        trial = Sample.draw(targets, weights, groups, classes, held[:0], _TRIAL_IMAGES, rng)
        crop = choose_crop(frames, trial, flip, device, "Choosing the crop" if verbose else None)
    crop, size = float(crop), int(max(min(round(crop * side), max_size or FINEST_SIZE), MIN_SIZE))
    sample, linear = Sample.draw(targets, weights, groups, classes, held, _LINEAR_IMAGES[1], rng), None
    if count >= _LINEAR_IMAGES[0] and len(held):
        linear = fit_discriminant(frames, sample, crop, size, flip, device, _TURNED_IMAGES)
    descriptors = 0 if linear is None else len(linear.state["mean"])
    network = Network(Architecture(channels, side, classes, crop, size, choose_trunks(size), descriptors), flip)
    network.centre, network.scale = pixel_statistics(zoom(few_of(frames), crop, network.architecture.usual_size))

    trainers = [Trainer(network, expert, frames, targets, weights, epochs, rng, device) for expert in network.experts]
    factors, held_logits = _train_experts(trainers, held, targets, weights, verbose)
    network.cpu().eval().votes.copy_(torch.from_numpy(factors))
    if linear is not None:
        held_logits = _add_linear_expert(network, linear, sample, held, held_logits)
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(targets == each))[:_TEMPLATE_IMAGES] for each in range(classes)]
    )
    learn_templates(network, frames, torch.from_numpy(rows), torch.from_numpy(targets[rows]))
    return Fit(network, held, held_logits)


def _train_experts(
    trainers: list[Trainer], held: np.ndarray, targets: np.ndarray, weights: np.ndarray, verbose: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each expert's factor, and their joint logits for the rows `held` before these joined the training.

    Those that did best on them get most of the second stage's time.
    """
    rows = np.arange(len(targets))
    seen = np.delete(rows, held)
    labels = [f"expert {number} of {len(trainers)}" for number in range(1, len(trainers) + 1)]
    for trainer, label in zip(trainers, labels, strict=True):
        trainer.train(seen, 1 - _FINISH_SHARE, _FIRST_RATE, f"Training {label}" if verbose else None)
    logits = np.stack([trainer.logits(held) for trainer in trainers])
    gains, shares = _weigh(logits, targets[held], weights[held])
    times = _FINISH_SHARE * (shares + _LEAST_SHARE) / (shares + _LEAST_SHARE).mean()
    # A short first stage leaves small logits and so a large gain, which must not magnify what the second stage adds.
    probes, growths = seen[:: math.ceil(len(seen) / _PROBE_IMAGES)], []
    for trainer, label, time in zip(trainers, labels, times, strict=True):
        before = trainer.logits(probes).std(1).mean()
        trainer.train(rows, time, _FINISH_RATE, f"Finishing {label}" if verbose else None)
        trainer.expert.finish()
        growths.append(trainer.logits(probes).std(1).mean() / max(before, 1e-9))
    factors = gains * shares
    return factors / np.maximum(growths, 1), np.tensordot(factors, logits, 1)


def _add_linear_expert(
    network: Network, linear: Discriminant, sample: Sample, held: np.ndarray, held_logits: np.ndarray
) -> np.ndarray:
    """Share the vote between it and the convolutional experts, and return their joint logits for the rows `held`."""
    assert network.linear is not None
    logits, held = linear.held_out + sample.priors, np.searchsorted(sample.rows, held)
    theirs, own = fit_votes(held_logits, logits, held, sample.targets, sample.weights, sample.priors, _FINISH_ODDS)
    theirs = max(theirs, _LEAST_VOTE)
    network.votes.mul_(theirs)
    network.linear.load_state_dict(linear.state)
    network.linear.weight.mul_(own)
    network.linear.bias.add_(torch.from_numpy(sample.priors)).mul_(own)
    return theirs * held_logits + own * logits[held]


def _weigh(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From held-out `logits` (experts, n, classes): the gain that calibrates each, and its share of the vote."""
    gains = np.array([1 / fit_temperature(each, targets, weights) for each in logits])
    if not len(targets):
        return gains, np.full(len(logits), 1 / len(logits))
    logits = logits * gains[:, None, None]
    records = np.array([log_likelihood(each, targets, weights) for each in logits])
    usual = softmax(records * _TEMPERING * min(_RECORD_IMAGES / len(targets), 1))
    return gains, fit_factors(logits, targets, weights, usual, _SHARE_SPREAD)
