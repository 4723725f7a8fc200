"""Set images aside, and measure a classifier on them."""

import hashlib
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def inseparable(images: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Number the sets that must stay on one side of a split: copies of one image, and members of one group."""
    digests = [hashlib.sha256(image.tobytes()).hexdigest() for image in images]
    firsts = []
    for keys in [digests] if groups is None else [digests, groups]:
        _, first, inverse = np.unique(np.asarray(keys), return_index=True, return_inverse=True)
        firsts.append(first[inverse])
    ends = np.concatenate(firsts)
    links = coo_array((np.ones(len(ends)), (np.arange(len(ends)) % len(images), ends)), shape=(len(images),) * 2)
    return connected_components(links, directed=False)[1]


def hold_out(labels: np.ndarray, groups: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Mark about `share` of each class, in whole groups. Every class keeps some images, so a rare one may give none."""
    targets, members = (np.unique(values, return_inverse=True)[1] for values in (labels, groups))
    counts = np.zeros((members.max() + 1, targets.max() + 1), dtype=np.int32)
    np.add.at(counts, (members, targets), 1)
    totals = counts.sum(axis=0)
    taken = np.zeros_like(totals)
    held = np.zeros(len(counts), dtype=bool)
    for group in rng.permutation(len(counts)):
        after = taken + counts[group]
        closer = np.square(after / totals - share).sum() < np.square(taken / totals - share).sum()
        opens_a_class = (taken[counts[group] > 0] == 0).any()
        if (closer or opens_a_class) and (after < totals).all():
            held[group], taken = True, after
    return held[members]


@dataclass(frozen=True)
class Evaluation:
    """Results on held-out images. `confusion[i, j]` counts those of `classes[i]` that were called `classes[j]`."""

    classes: np.ndarray
    confusion: np.ndarray
    error: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, classes: np.ndarray, truth: np.ndarray, predicted: np.ndarray, groups: np.ndarray) -> "Evaluation":
        confusion = np.zeros((len(classes), len(classes)), dtype=int)
        np.add.at(confusion, (np.searchsorted(classes, truth), np.searchsorted(classes, predicted)), 1)
        wrong = truth != predicted
        return cls(classes, confusion, float(wrong.mean()), error_interval(wrong, groups))


def error_interval(wrong: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval. Errors within a group go together, so groups shrink the sample's effective size."""
    members = np.unique(groups, return_inverse=True)[1]
    error, count = wrong.mean(), members.max() + 1
    size = float(count)  # the cautious choice, where the errors do not show how alike a group's images are
    if 0 < error < 1 and count > 1:
        variance = np.square(np.bincount(members, wrong - error)).sum() / len(wrong) ** 2 * count / (count - 1)
        size = np.clip(error * (1 - error) / max(variance, 1e-300), count, len(wrong))
    spread = NormalDist().inv_cdf(0.975) ** 2 / size
    centre, half = error + spread / 2, np.sqrt(spread * error * (1 - error) + spread**2 / 4)
    return max(float((centre - half) / (1 + spread)), 0.0), min(float((centre + half) / (1 + spread)), 1.0)
