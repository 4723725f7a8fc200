"""Nearest neighbours among images that each have a unit descriptor at several scales, (n, scales, features).

Each image's first descriptor is compared with all of the other's, and the distance is 1 less the largest cosine.
"""

import numpy as np
from sklearn.utils import gen_batches

_CELL_IMAGES = 300
_SPILL = 2  # a descriptor is listed in this many cells, so that one near a boundary is found from either side
_LLOYD_STEPS = 4
_BATCH_VALUES = 2**19


def nearest(descriptors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each image's `count` nearest others and their distances, both (n, count), nearest first.

    An inverted index keeps the time near linear: an image is compared only with those listed in its k-means cell.
    """
    everyone = np.arange(len(descriptors))
    others = np.empty((len(descriptors), count), dtype=np.intp)
    distances = np.empty(others.shape, dtype=np.float32)
    centres = _centres(descriptors[:, 0], -(-len(descriptors) // _CELL_IMAGES))
    batches = gen_batches(len(descriptors), _CELL_IMAGES)
    cells = np.concatenate([np.argsort(-descriptors[at] @ centres.T, axis=2)[..., :_SPILL].copy() for at in batches])
    for cell in np.unique(cells[:, 0, 0]):
        queries, listed = everyone[cells[:, 0, 0] == cell], everyone[(cells == cell).any(axis=(1, 2))]
        if len(listed) <= count:
            listed = everyone
        others[queries], distances[queries] = nearest_among(descriptors, queries, listed, count)
    return others, distances


def nearest_among(
    descriptors: np.ndarray, queries: np.ndarray, listed: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """`nearest` for the images `queries`, by comparing each with all of `listed`."""
    table = descriptors[listed].transpose(1, 2, 0).copy()
    others, distances = [], []
    for at in gen_batches(len(queries), max(_BATCH_VALUES // (len(table) * len(listed)), 1)):
        asked = descriptors[queries[at]].swapaxes(0, 1)
        apart = np.maximum(1 - np.maximum((asked[0] @ table).max(axis=0), (asked[1:] @ table[0]).max(axis=0)), 0)
        apart[queries[at, None] == listed] = np.inf
        best = np.argpartition(apart, count - 1, axis=1)[:, :count]
        best = np.take_along_axis(best, np.take_along_axis(apart, best, 1).argsort(axis=1), 1)
        others.append(listed[best])
        distances.append(np.take_along_axis(apart, best, 1))
    return np.concatenate(others), np.concatenate(distances)


def _centres(points: np.ndarray, count: int) -> np.ndarray:
    """Spherical k-means. scikit-learn's sums in an order that depends on its threads."""
    centres = points[np.random.default_rng(0).choice(len(points), count, replace=False)]
    for _ in range(_LLOYD_STEPS):
        cells = (points @ centres.T).argmax(axis=1)
        centres = np.array([points[cells == cell].sum(axis=0) for cell in np.unique(cells)])
        centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1e-9
    return centres
