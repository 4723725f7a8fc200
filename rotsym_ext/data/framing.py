"""Choose the square that a training set is fitted into, and how much of it each image fills."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from .entries import Entry
from .images import from_array, image_shape
from .objects import window

MIN_SIDE = 8
SMALL_SIDE = 64  # the budget shrinks no set below this
OWN_SIDE = 256
BUDGET_BYTES = 2**30

_SAMPLES = 256  # files whose headers are read
_TAIL = 0.02  # so few images at either end do not speak for the set
_VARIED = 1.25  # between the sizes at those two ends
_LEAST_SHARE = 0.4  # of the square's side, for the small end


class Framing(NamedTuple):
    """The fields of `Preprocessing` that place an image on the square."""

    side: int
    usual: int | None
    full_size: int | None = None
    size_power: float = 0.0


def span(longer: float, full_size: int | None, size_power: float) -> float:
    """The pixels that the square's side covers, for an image whose longer side is `longer`."""
    return longer if full_size is None else longer / min(longer / full_size, 1) ** size_power


def choose_framing(entries: Sequence[Entry], side: int | None, limits: tuple[int, int], size: int) -> Framing:
    """Without a `side`, one is chosen within `limits`. `size` serves the objects that have none of their own.

    Raises MemoryError if the set cannot be held.
    """
    sizes, channels = _survey(entries, size)
    small, usual, large = (round(value) for value in np.quantile(sizes, [_TAIL, 0.5, 1 - _TAIL]))
    full_size, power = None, 0.0
    if large >= _VARIED * small:
        full_size, power = large, round(min(math.log(_LEAST_SHARE) / math.log(small / large), 1), 3)
    pixel_bytes = 4 * channels * len(entries)
    if side is None:
        affordable = max(math.isqrt(BUDGET_BYTES // pixel_bytes), SMALL_SIDE)
        side = max(min(round(span(usual, full_size, power)), limits[1], affordable), limits[0])
    check_memory(len(entries), channels, side)
    return Framing(side, usual, full_size, power)


def check_memory(count: int, channels: int, side: int) -> None:
    """Linux grants such an array, and kills the process once enough of it has been filled."""
    needed, there = 4 * count * channels * side**2, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > there:
        raise MemoryError(
            f"{count:,} images of {channels}×{side}×{side} take {needed / 2**30:.0f} GiB, "
            f"and this machine has {there / 2**30:.0f}"
        )


def _survey(entries: Sequence[Entry], size: int) -> tuple[list[int], int]:
    """The longer sides of a sample that does not depend on the entries' order, and the most channels in it."""
    order = sorted(range(len(entries)), key=lambda index: (entries[index].name, entries[index].place or ()))
    shapes: dict[str, tuple[int, ...]] = {}
    sizes = []
    for index in np.random.default_rng(0).permutation(order)[:_SAMPLES].tolist():
        entry = entries[index]
        with suppress(ValueError, OSError):  # reading the image reports the cause
            if entry.name not in shapes and not (entry.place and shapes):
                shapes[entry.name] = _shape(entry)
            sizes.append(window(entry.place.size or size) if entry.place else max(shapes[entry.name][1:]))
    return sizes or [size], max((shape[0] for shape in shapes.values()), default=1)


def _shape(entry: Entry) -> tuple[int, ...]:
    if entry.array is not None:
        return from_array(entry.array, entry.name).samples.shape
    channels, *sides = image_shape(entry.files[0])
    return channels * len(entry.files), *sides
