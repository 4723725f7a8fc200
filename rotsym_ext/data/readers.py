"""Read many images, a few files at a time, and each field once for all its objects."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from .entries import Entry
from .images import from_array, read_image
from .objects import cut
from .picture import Picture, UnusableError, check_size

_MAX_READERS = 8
_THREADED_BYTES = 2**15  # on smaller files, threads spend more on passing the GIL than they gain
_READ_AHEAD = 8  # files for each reader
_FIELDS_AHEAD = 1
_OBJECTS = 64  # in one batch

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_entries(
    entries: Sequence[Entry], convert: Callable[[Picture, str], Result], size: float
) -> Iterator[dict[int, Result | Exception]]:
    """Batches of each entry's index and its converted picture, or the error that names it.

    A batch is one image, or objects from all over one field. `size` serves the objects that have none of their own.
    """
    whole = [index for index, entry in enumerate(entries) if entry.place is None]
    fields: dict[tuple[Path, ...], list[int]] = {}
    for index, entry in enumerate(entries):
        if entry.place is not None:
            fields.setdefault(entry.files, []).append(index)

    def read_whole(index: int) -> dict[int, Result | Exception]:
        entry = entries[index]
        return {index: _attempt(lambda: convert(_picture(entry), entry.title))}

    def read_object(field: Picture | Exception, entry: Entry) -> Result:
        assert entry.place is not None
        if isinstance(field, Exception):
            raise _at_row(entry, field)
        try:
            return convert(cut(field, entry.place, entry.place.size or size), entry.title)
        except UnusableError as error:
            raise ValueError(f"{entry.title}: {error}") from None

    if whole:
        yield from map_ahead(read_whole, whole, _READ_AHEAD * _MAX_READERS * _is_large(entries[whole[0]].files))
    if fields:
        ahead = _FIELDS_AHEAD * _is_large(next(iter(fields)))
        decoded = map_ahead(lambda files: _attempt(partial(read_channels, files)), list(fields), ahead)
        for indices in fields.values():
            field, batches = next(decoded), math.ceil(len(indices) / _OBJECTS)
            for start in range(batches):
                yield {i: _attempt(partial(read_object, field, entries[i])) for i in indices[start::batches]}
            del field  # before the next is decoded


def read_channels(files: Sequence[Path]) -> Picture:
    """One picture from the channels of several files."""
    first, *others = pictures = list(map(read_image, files))
    if not others:
        return first
    _, height, width = first.samples.shape
    for file, picture in zip(files, pictures, strict=True):
        if picture.samples.shape[1:] != (height, width):
            raise ValueError(
                f"{file}: is {picture.samples.shape[2]}×{picture.samples.shape[1]}, but {files[0]} is "
                f"{width}×{height}; the channels of one image must have one size"
            )
        if picture.bottom_up != first.bottom_up:
            raise ValueError(
                f"{file}: counts its rows from the other end than {files[0]}, so the channels would not line up; "
                "save them in one format, and FITS files with the same world coordinates"
            )
    try:
        check_size(sum(len(picture.samples) for picture in pictures), height, width)
    except UnusableError as error:
        raise ValueError(f"{files[0]}, with its other channels: {error}") from None
    first = first._replace(planes=next((picture.planes for picture in pictures if picture.planes), "channels"))
    if all(picture.full == first.full for picture in others):
        declared = first.declared if all(picture.declared == first.declared for picture in others) else None
        return first._replace(samples=np.concatenate([picture.samples for picture in pictures]), declared=declared)
    full = 1 if all(picture.full for picture in pictures) else None
    return first._replace(samples=np.concatenate([picture.pixels for picture in pictures]), full=full, declared=None)


def map_ahead(read: Callable[[Item], Result], items: Sequence[Item], ahead: int) -> Iterator[Result]:
    """`map` on a few threads, since decoders release the GIL. It reads only so far `ahead`, so a failure stops it."""
    if not ahead or len(items) < 2:
        yield from map(read, items)
        return
    readers = min(torch.get_num_threads(), _MAX_READERS)
    started: deque[Future[Result]] = deque()
    # The threads of NumPy's BLAS would spin on the cores that the readers need.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(readers) as pool:
        for item in items:
            started.append(pool.submit(read, item))
            if len(started) > min(ahead, _READ_AHEAD * readers):
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def _is_large(files: Sequence[Path]) -> bool:
    with suppress(OSError, ValueError):  # reading the file reports the cause
        return sum(file.stat().st_size for file in files) >= _THREADED_BYTES
    return False


def _picture(entry: Entry) -> Picture:
    if entry.array is not None:
        return from_array(entry.array, entry.name)
    try:
        return read_channels(entry.files)
    except (ValueError, OSError) as error:
        raise _at_row(entry, error) from None


def _at_row(entry: Entry, error: Exception) -> Exception:
    if entry.origin is None:
        return error
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"{entry.origin}: {error.filename}: no such file; paths are relative to the table")
    cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    return ValueError(f"{entry.origin}: {cause}")


def _attempt(read: Callable[[], Result]) -> Result | Exception:
    try:
        return read()
    except (ValueError, OSError) as error:
        error.__cause__ = error.__context__ = None  # their frames would keep a full-size image alive
        return error.with_traceback(None)
