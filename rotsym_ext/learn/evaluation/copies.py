"""Find the images that are copies of one another: turned, mirrored, rescaled, re-compressed or brightened.

No one threshold tells a copy from a look-alike: two grains of rice differ less than a satellite tile and its JPEG. So
a pair are copies if, once aligned, they differ far less than the image does from its further neighbours.
"""

import hashlib

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .discs import Discs
from .neighbours import nearest, nearest_among

_MIN_SIDE = 8  # smaller images are copies only if their pixels are equal
_MAX_RESIDUAL = 0.15
_NEIGHBOURS = 64
# (rank, ratio): a copy's residual is under `ratio` times that of the neighbour of that rank, where each set of copies
# found so far counts once. A far rank sees past many copies, but also past a few look-alikes, so it is strict.
_RATIO_TESTS = ((_NEIGHBOURS, 0.015), (24, 0.04), (8, 0.15))
_FAR_RATIO = 0.004  # for more copies than neighbours, against the furthest rank allowed
_FAR_SAMPLE = 256
_MIN_SETS = 8  # no rank goes past an eighth of the images: so many alike are a class
_REFERENCES = 3  # descriptors rank only roughly, so the least residual of this many neighbours stands for a rank
_SLACK = 4  # a pair is aligned only if its descriptors come within this factor of passing the test
_DRIFT = 2  # the first images of two sets must come within this factor of passing too, or a continuum would chain
_MAX_FAILURES = 2  # for one image in one test


def find_copies(images: np.ndarray) -> np.ndarray:
    """One integer for each of `images` (n, C, H, W), equal for copies. They count up from 0 in order of appearance."""
    numbers: dict[bytes, int] = {}
    exact = np.array([numbers.setdefault(_digest(image), len(numbers)) for image in images], dtype=np.intp)
    if max(images.shape[2:]) < _MIN_SIDE or len(numbers) < 3:
        return exact
    return _near_copies(Discs(images, np.unique(exact, return_index=True)[1]))[exact]


def connect(count: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Number the connected components of a graph with `count` nodes, in order of their first."""
    links = coo_array((np.ones(len(starts)), (starts, ends)), shape=(count, count))
    return connected_components(links, directed=False)[1].astype(np.intp)


def _digest(image: np.ndarray) -> bytes:
    """The same for an image's exact quarter turns and mirrors."""
    views = [view[:, ::y, ::x] for view in (image, image.swapaxes(1, 2)) for y in (1, -1) for x in (1, -1)]
    rows = [(view.shape, view[:, view.shape[1] // 3].tobytes()) for view in views]  # one row usually picks the view
    chosen = (view for view, row in zip(views, rows, strict=True) if row == min(rows))
    return min(hashlib.sha256(view.tobytes()).digest() for view in chosen)


def _near_copies(discs: Discs) -> np.ndarray:
    rows = np.flatnonzero(discs.descriptors[:, 0].any(axis=1))
    if len(rows) < 3:
        return np.arange(len(discs.descriptors))
    search = _Search(discs, rows)
    if search.far_columns is not None:
        search.merge(search.far_columns, _FAR_RATIO)
    for rank, ratio in _RATIO_TESTS:
        search.merge(search.columns_at(rank), ratio)
    return connect(len(discs.descriptors), rows, search.firsts()[search.sets])


class _Search:
    """The images `rows` of `discs`, a table of each one's neighbours, and the sets of copies found so far."""

    def __init__(self, discs: Discs, rows: np.ndarray) -> None:
        self.discs, self.rows, self.sets = discs, rows, np.arange(len(rows))
        descriptors = discs.descriptors[rows]
        self.near = min(min(_furthest_rank(len(rows)), _NEIGHBOURS) + _REFERENCES - 1, len(rows) - 1)
        self.others, self.distances = nearest(descriptors, self.near)
        self.far_columns = None
        if _furthest_rank(len(rows)) > _NEIGHBOURS:  # a sample gives that rank without comparing all pairs
            sample = np.random.default_rng(0).choice(len(rows), _FAR_SAMPLE, replace=False)
            others, distances = nearest_among(descriptors, self.sets, sample, _furthest_rank(len(sample)) + _REFERENCES)
            self.others = np.hstack([self.others, others[:, -_REFERENCES:]])
            self.distances = np.hstack([self.distances, distances[:, -_REFERENCES:]])
            self.far_columns = np.tile(self.near + np.arange(_REFERENCES), (len(rows), 1))
        self._residuals = np.full(self.others.shape, np.nan, dtype=np.float32)

    def columns_at(self, rank: int) -> np.ndarray:
        """(n, references): where each image's neighbours of that rank and the next are, or else its last one."""
        sets = self.sets[self.others[:, : self.near]]
        order = sets.argsort(axis=1, kind="stable")
        opens = np.empty(sets.shape, dtype=bool)
        np.put_along_axis(opens, order, np.diff(np.take_along_axis(sets, order, 1), prepend=-1) > 0, 1)
        ranks, first = opens.cumsum(axis=1), min(rank, _furthest_rank(len(self.sets)))
        columns = np.stack([(ranks < first + step).sum(axis=1) for step in range(_REFERENCES)], axis=1)
        return np.minimum(columns, self.near - 1)

    def merge(self, references: np.ndarray, ratio: float) -> None:
        """Join each image's set with those of its neighbours whose residual is under `ratio` times the references'."""
        reach = _SLACK * ratio * np.take_along_axis(self.distances, references[:, :1], 1)
        untried, failures = self.distances[:, : self.near] <= reach, np.zeros(len(self.sets), dtype=int)
        while True:
            untried &= self.sets[self.others[:, : self.near]] != self.sets[:, None]
            images = np.flatnonzero(untried.any(axis=1) & (failures < _MAX_FAILURES))
            if not len(images):
                return
            columns = untried[images].argmax(axis=1)
            untried[images, columns] = False
            failures[images] += 1
            residuals = self._aligned(images, columns)
            limits = np.full(len(images), _MAX_RESIDUAL)
            for reference in references[images].T:
                left = residuals < limits
                limits[left] = np.minimum(limits[left], ratio * self._aligned(images[left], reference[left]))
            images, columns, limits = (values[residuals < limits] for values in (images, columns, limits))
            pairs = np.stack([self.sets[images], self.sets[self.others[images, columns]]])
            close = self._between_firsts(pairs) < _DRIFT * limits
            failures[images[close]] -= 1
            self.sets = connect(self.sets.max() + 1, *pairs[:, close])[self.sets]

    def firsts(self) -> np.ndarray:
        """Each set's first image, as a row of `discs`."""
        return self.rows[np.unique(self.sets, return_index=True)[1]]

    def _between_firsts(self, pairs: np.ndarray) -> np.ndarray:
        """The residual between the first images of each pair (2, n) of sets; 0 where they have no others."""
        grown, residuals = (np.bincount(self.sets)[pairs] > 1).any(axis=0), np.zeros(pairs.shape[1])
        keys, inverse = np.unique((len(self.sets), 1) @ np.sort(pairs[:, grown], axis=0), return_inverse=True)
        residuals[grown] = self.discs.residuals(*self.firsts()[np.array(np.divmod(keys, len(self.sets)))])[inverse]
        return residuals

    def _aligned(self, images: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The residuals of those cells of the table. Each is computed once."""
        new = np.isnan(self._residuals[images, columns])
        cells = images[new], columns[new]
        self._residuals[cells] = self.discs.residuals(self.rows[images[new]], self.rows[self.others[cells]])
        return self._residuals[images, columns]


def _furthest_rank(count: int) -> int:
    return max(count // _MIN_SETS, 2)
