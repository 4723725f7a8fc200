"""Make a classifier's probabilities as confident as its record on unseen images."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

_MAX_LOG_FACTOR = 5.0


def fit_temperature(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """The divisor of held-out `logits` (n, classes) that gives `targets` the highest weighted likelihood.

    As in Platt scaling, the targets are softened by half an imagined error, so that a short flawless record does not
    claim certainty.
    """
    count, classes = logits.shape
    spread = float(logits.std(axis=1).mean()) if count else 0.0
    if spread == 0:
        return 1.0
    doubt = 0.5 / (count + 1)
    wanted = np.where(np.arange(classes) == targets[:, None], 1 - doubt, doubt / (classes - 1))
    standard = logits.astype(np.float64) / spread

    def loss(log_factor: float) -> float:
        return -np.average((wanted * log_softmax(standard * np.exp(log_factor), axis=1)).sum(axis=1), weights=weights)

    best = minimize_scalar(loss, bounds=(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR), method="bounded")
    return spread / float(np.exp(best.x))
