"""Load a labelled set from folders of classes, tables and .npz files."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..progress import track
from .entries import Entry, coordinate
from .framing import MIN_SIDE, OWN_SIDE, SMALL_SIDE, check_memory, choose_framing
from .labels import known_labels, training_labels
from .preprocessing import Preprocessing, check_side, fit_entries, gather, with_channel_order
from .resize import fit_square
from .sources import Sources, as_paths, groups_of, labelled_entries, real_files
from .value_range import Extremes, ValueRange

_LEAST_FIELDS = 5  # with fewer, no fifth of them can be held out


@dataclass(frozen=True)
class LabelledImages:
    """float32 images (n, C, side, side), their labels, and each one's patient, slide or other group, if known."""

    images: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None
    preprocessing: Preprocessing
    names: Sequence[str] | None = None  # each image's file, or an .npz with an index
    places: np.ndarray | None = None  # (n, 3): each object's x, y and size in that file, and NaN where it has none
    oversized: np.ndarray | None = None  # of a test set: the images that are far larger than any in training
    default_side: bool = False  # no side was asked for

    @cached_property
    def files(self) -> np.ndarray:
        """The real path of each image's file, which is also its group where none was given. Empty if unknown."""
        return np.array([""] * len(self.labels) if self.names is None else real_files(self.names))

    def describe(self, row: int) -> str:
        """An image's name, with its place if it is an object in a field."""
        name = f"image {row}" if self.names is None else self.names[row]
        if self.places is None or np.isnan(self.places[row, 0]):
            return name
        return f"{name} at x {coordinate(self.places[row, 0])}, y {coordinate(self.places[row, 1])}"

    def small(self) -> "LabelledImages":
        """At up to 64 pixels unless a side was asked for: for a classifier that does not choose its own resolution."""
        preprocessing = self.preprocessing
        if not self.default_side or preprocessing.side <= SMALL_SIDE:
            return self
        images = np.stack([fit_square(image, SMALL_SIDE) for image in self.images])
        values = ValueRange.of(Extremes.in_batches(images), preprocessing.values.encoding)
        preprocessing = replace(preprocessing, side=SMALL_SIDE, first_side=preprocessing.side, values=values)
        return replace(self, images=images, preprocessing=preprocessing)


def load_labelled(
    source: Sources,
    side: int | None = None,
    group_pattern: str | None = None,
    *,
    min_side: int = MIN_SIDE,
    max_side: int = OWN_SIDE,
) -> LabelledImages:
    """Load one source or several: a folder with one sub-folder per class, a table, or an .npz.

    `side` defaults to what keeps the usual image at its own size, up to `max_side`. It is less if the set would pass
    1 GiB, but never under `min_side`. `group_pattern` is a regular expression that is searched in each file's path
    below its class folder or table, and then in its name alone; its first group, or else the whole match, is the group.
    """
    for each in (min_side, max_side) if side is None else (side,):
        check_side(each)
    paths = as_paths(source)
    entries = labelled_entries(paths, group_pattern, training=True)
    labels = training_labels(entries)
    if (labels == labels[0]).all():
        raise ValueError(f"{', '.join(map(str, paths))}: needs at least two classes, found only '{labels[0]}'")
    channels = next((entry.channels for entry in entries if len(entry.files) > 1), ())
    entries = with_channel_order(entries, channels)
    size = side or max(min_side, SMALL_SIDE)
    if bare := next((entry for entry in entries if entry.place and entry.place.size is None), None):
        warnings.warn(f"{bare.origin}: with no size column, {size} pixels are cut around each object", stacklevel=2)
    groups, framing = groups_of(entries, _LEAST_FIELDS), choose_framing(entries, side, (min_side, max_side), size)
    fitted = track(fit_entries(entries, framing, size), "Reading", len(entries))
    images, preprocessing = gather(fitted, [entry.title for entry in entries], framing)
    preprocessing = replace(preprocessing, channel_names=channels)
    return LabelledImages(images, labels, groups, preprocessing, *_where(entries), default_side=side is None)


def load_test(
    source: Sources, preprocessing: Preprocessing, classes: Iterable[Any], group_pattern: str | None = None
) -> LabelledImages:
    """Load labelled sources as a model sees them: through its `preprocessing`, and with labels among its `classes`."""
    entries = with_channel_order(labelled_entries(source, group_pattern, training=False), preprocessing.channel_names)
    labels = known_labels(entries, classes)
    check_memory(len(entries), preprocessing.channels, preprocessing.side)
    prepared = track(preprocessing.prepare_entries(entries), "Reading", len(entries))
    images, oversized = preprocessing.stack(prepared, len(entries))
    return LabelledImages(images, labels, groups_of(entries, 1), preprocessing, *_where(entries), oversized)


def _where(entries: Sequence[Entry]) -> tuple[list[str], np.ndarray | None]:
    names = [entry.name for entry in entries]
    if not any(entry.place for entry in entries):
        return names, None
    return names, np.array([entry.place or (math.nan,) * 3 for entry in entries], dtype=np.float64)
