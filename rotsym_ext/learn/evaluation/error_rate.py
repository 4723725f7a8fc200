"""What the errors on held-out images say about the error on new ones."""

from statistics import NormalDist

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
_EVEN = 1.2  # classes whose held-out shares are within this factor differ by little more than rounding
_LEAST_CORRELATION = 0.5  # assumed between a group's errors, in groups unlike those that were held out


def held_out_weights(labels: np.ndarray, copies: np.ndarray, held: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Weights under which the images `held`, of which some are `wrong`, stand for the whole set.

    New images come once each, so the copies of one share its weight. A class counts by its share of the set, and not by
    the share that its groups happened to give. Copies leave that in doubt: a class may have more of them, or more that
    were missed. So it is counted by different images and by files, and the count that gives the higher error stands.
    """
    targets = np.unique(labels, return_inverse=True)[1]
    _, originals, counts = np.unique(copies * (targets.max() + 1) + targets, return_inverse=True, return_counts=True)
    weights = 1 / counts[originals]
    choices = []
    for sizes in (np.bincount(targets, weights), np.bincount(targets)):
        shares = (np.bincount(targets, weights * held) / sizes)[targets[held]]
        choices.append(weights[held] if shares.max() <= _EVEN * shares.min() else weights[held] / shares)
    return max(choices, key=lambda choice: np.average(wrong, weights=choice))


def error_interval(wrong: np.ndarray, groups: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """A 95% score interval for the mean of `wrong`. For independent images of one weight it is Wilson's.

    The spread between a few groups cannot show the rare one that fails throughout. So each end is the error at which
    groups that are all wrong, or all right, would have had to be missed by a chance of 2.5%.
    """
    shares = np.full(len(wrong), 1 / len(wrong)) if weights is None else weights / weights.sum()
    members, error = np.unique(groups, return_inverse=True)[1], float(np.average(wrong, weights=weights))
    variance = np.square(np.bincount(members, shares * (wrong - error))).sum()
    inverse_size = np.square(np.bincount(members, shares)).sum()  # Kish's effective number of groups, inverted
    if 0 < error < 1:  # else nothing shows that a group is more than one image
        assumed = _LEAST_CORRELATION * inverse_size + (1 - _LEAST_CORRELATION) * np.square(shares).sum()
        inverse_size = max(assumed, variance / (error * (1 - error)))

    def towards(extreme: float) -> float:
        # Mixing in a share m of such groups moves the error by m·gap. The end is where that is z standard errors:
        # (m·gap)² = z² (1 - m) (variance + m·gap²·inverse_size).
        gap = extreme - error
        if gap == 0:
            return extreme
        seen, unseen = _Z**2 * variance / gap**2, _Z**2 * inverse_size
        mixed = (unseen - seen + np.sqrt((unseen - seen) ** 2 + 4 * (1 + unseen) * seen)) / (2 * (1 + unseen))
        return float(error + mixed * gap)

    return towards(0.0), towards(1.0)
