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
        likelihood = log_likelihood(np.tensordot(factors, logits, 1), targets, weights)
        return np.sum((factors - usual) ** 2) / (2 * spread**2) - likelihood

    return minimize(loss, usual, bounds=[(0, None)] * len(usual)).x


def fit_votes(
    first: np.ndarray,
    second: np.ndarray,
    held: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    priors: np.ndarray,
    odds: float = 1.0,
) -> np.ndarray:
    """The factors of two experts' calibrated logits: `first` for the rows `held`, and `second` for all, from folds.

    A few dozen images fix them only roughly. So each starts in proportion to its gain over `priors`, the logits that
    know only class sizes, divided by its loss. An expert that knows nothing starts at 0, and a fair one near 0 beside
    one that never errs. The first one's start is multiplied by `odds`.
    """
    if not len(held):
        return np.full(2, 0.5)

    def loss(logits: np.ndarray, rows: np.ndarray) -> float:
        return -np.average(_log_probabilities(logits, targets[rows]), weights=weights[rows])

    # The rows that both experts saw compare them fairly, and the others steady the second one's record.
    losses = np.array([loss(first, held), (loss(second[held], held) + loss(second, np.arange(len(second)))) / 2])
    merits = np.maximum(loss(np.broadcast_to(priors, first.shape), held) - losses, 1e-6) / np.maximum(losses, 1e-6)
    merits[0] *= odds
    logits = np.stack([first, second[held]])
    return fit_factors(logits, targets[held], weights[held], merits / merits.sum(), _VOTE_SPREAD)


def log_likelihood(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """Unequal weights count as fewer images."""
    return float(_log_probabilities(logits, targets) @ weights * weights.sum() / (weights @ weights))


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


def _log_probabilities(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(targets)), targets]
