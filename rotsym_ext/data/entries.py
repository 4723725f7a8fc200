"""One image of a source, before it is read: a file, an object in a field, or an array."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Place(NamedTuple):
    """An object's centre, as a column and a row counted from 0, and the side of the square that is cut around it."""

    x: float
    y: float
    size: float | None = None


class Entry(NamedTuple):
    """`name` is what a `path` column shows. There is one of `files` for each of a table's `channels` columns."""

    name: str
    files: tuple[Path, ...] = ()
    label: Any = None
    group: Any = None
    place: Place | None = None
    channels: tuple[str, ...] = ()
    origin: str | None = None  # the table and row that list it
    array: np.ndarray | None = None

    @property
    def title(self) -> str:
        """What a message calls it."""
        return self.name if self.origin is None else f"{self.origin}: {self.name}"


def coordinate(value: float) -> str:
    """The shortest text that gives the number back."""
    return repr(float(value)).removesuffix(".0")
