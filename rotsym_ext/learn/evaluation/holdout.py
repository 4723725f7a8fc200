"""Split images so that neither copies of one image nor members of one group lie on both sides."""

import numpy as np

from .copies import connect, find_copies

_LEAST, _NEAR = 0.5, 1.25  # times the share asked for: the least that a class may give, and the most that it aims at
_LIMITS = (1 / 2, 2 / 3)  # of a class, where its groups are too large for that; the second if nothing else can be held

# A group's images, as (class, count) for each class that it has.
Contents = list[tuple[int, int]]


class Sets(np.ndarray):
    """Groups that already keep copies together, as `sets.view(Sets)`. They spare `inseparable` its search."""


def inseparable(images: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Number the sets that must stay on one side of a split: copies of one image, and members of one group."""
    if isinstance(groups, Sets):
        return np.unique(np.asarray(groups), return_inverse=True)[1]
    return join(find_copies(images), groups)


def join(copies: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """`inseparable`, from the result of `find_copies`."""
    if groups is None:
        return copies
    members = len(copies) + np.unique(groups, return_inverse=True)[1]
    return connect(members.max() + 1, copies, members)[copies]


def hold_out(labels: np.ndarray, groups: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Mark about `share` of each class, in whole groups. A class whose groups allow nothing near that gives none."""
    members, contents, totals = _tabulate(labels, groups)
    order = rng.permutation(len(contents)).tolist()
    for limit in _LIMITS:
        held = _choose(contents, totals, order, share, max(limit, _NEAR * share))
        if held:
            break
    return np.isin(members, list(held))


def folds(labels: np.ndarray, groups: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each image's fold, with whole groups and each class spread as evenly as they allow.

    The folds are numbered from 0 and none is empty, so with fewer than `count` groups there are fewer folds. A class
    that lies in one group lies in one fold.
    """
    members, contents, totals = _tabulate(labels, groups)
    sizes, order = np.bincount(members), rng.permutation(len(contents))
    taken, filled = [[0] * len(totals) for _ in range(count)], [0] * count
    chosen = np.empty(len(contents), dtype=np.intp)
    for group in order[np.argsort(-sizes[order], kind="stable")]:  # small groups come last, to even the folds out
        crowding = [sum(fold[label] * n / totals[label] ** 2 for label, n in contents[group]) for fold in taken]
        _, _, best = min(zip(crowding, filled, range(count), strict=True))
        chosen[group] = best
        filled[best] += sizes[group]
        for label, n in contents[group]:
            taken[best][label] += n
    return chosen[members]


def _tabulate(labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, list[Contents], list[int]]:
    """Each image's group number, each group's contents, and each class's size."""
    targets, members = (np.unique(values, return_inverse=True)[1] for values in (labels, groups))
    totals = np.bincount(targets).tolist()
    cells, counts = np.unique(members * len(totals) + targets, return_counts=True)
    contents: list[Contents] = [[] for _ in range(members.max() + 1)]
    for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
        contents[cell // len(totals)].append((cell % len(totals), count))
    return members, contents, totals


def _choose(contents: list[Contents], totals: list[int], order: list[int], share: float, limit: float) -> set[int]:
    """The groups to hold out, none of which takes a class past `limit` of its images."""
    held: set[int] = set()
    taken = [0] * len(totals)

    def fits(group: int, most: float) -> bool:
        return group not in held and all(taken[label] + n <= most * totals[label] for label, n in contents[group])

    def too_few(label: int, count: int) -> bool:
        return count < _LEAST * share * totals[label]

    def toggle(group: int) -> None:
        for label, n in contents[group]:
            taken[label] += -n if group in held else n
        held.symmetric_difference_update([group])

    def added_cost(group: int) -> float:  # in the squared distances of the classes' shares from `share`
        return sum(
            n / totals[label] * ((2 * taken[label] + n) / totals[label] - 2 * share) for label, n in contents[group]
        )

    full: set[int] = set()
    for most in (_NEAR * share, limit):
        for group in order:
            if not fits(group, most) or all(label in full for label, _ in contents[group]):
                continue
            if added_cost(group) < 0:
                toggle(group)
            else:  # topping a class up from its smallest groups would favour them, and they may be the easy ones
                full.update(label for label, _ in contents[group] if _NEAR * taken[label] >= share * totals[label])
    for group in [group for group in held if all(too_few(label, taken[label]) for label, _ in contents[group])]:
        toggle(group)
    # A class that has given too few may still overshoot, by its smallest group that is enough.
    for group in sorted(order, key=added_cost):
        mends = (too_few(label, taken[label]) and not too_few(label, taken[label] + n) for label, n in contents[group])
        if any(mends) and fits(group, limit):
            toggle(group)
    return held
