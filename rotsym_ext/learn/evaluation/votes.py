"""Weigh several sets of logits by their record on held-out images."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

_VOTE_SPREAD = 0.2  # how far an expert's best factor is expected to lie from its part of what the experts know


def fit_factors(
    logits: np.ndarray, targets: np.ndarray, weights: np.ndarray, usual: np.ndarray, spread: float
) -> np.ndarray:
    """The likeliest factors for a sum of `logits` (terms, n, classes): at least 0, with a Gaussian prior at `usual`."""

    def loss(factors: np.ndarray) -> float:
        likelihood = _log_likelihood(np.tensordot(factors, logits, 1), targets, weights)
        return np.sum((factors - usual) ** 2) / (2 * spread**2) - likelihood

    return minimize(loss, usual, bounds=[(0, None)] * len(usual)).x


def fit_votes(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """The factors of calibrated experts (experts, n, classes). `priors` are the logits that know only class sizes.

    A few dozen images fix them only roughly, so each starts at the expert's part of the gain over those priors. An
    expert that knows nothing starts at 0.
    """
    if not len(targets):
        return np.full(len(logits), 1 / len(logits))
    blind = _log_likelihood(np.broadcast_to(priors, logits.shape[1:]), targets, weights)
    gains = np.array([max(_log_likelihood(each, targets, weights) - blind, 1e-6) for each in logits])
    return fit_factors(logits, targets, weights, gains / gains.sum(), _VOTE_SPREAD)


def _log_likelihood(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """Unequal weights count as fewer images."""
    chosen = log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(targets)), targets]
    return float(chosen @ weights * weights.sum() / (weights @ weights))


def class_priors(targets: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
    """The logarithm of each class's share, as if each had one more image."""
    totals = np.bincount(targets, weights / weights.mean(), classes) + 1
    return np.log(totals / totals.sum())


def choose_rows(targets: np.ndarray, needed: np.ndarray, limit: int, rng: np.random.Generator) -> np.ndarray:
    """In order: all rows, or of too many, those `needed` and about equally many of each class."""
    turns = np.empty(len(targets), dtype=int)
    for label in np.unique(targets):
        turns[targets == label] = rng.permutation(np.count_nonzero(targets == label))
    turns[needed] = -1
    return np.sort(np.argsort(turns, kind="stable")[: max(limit, len(needed))])
