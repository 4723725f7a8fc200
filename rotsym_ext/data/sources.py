"""List the images of folders, files, .npz files and tables, without reading them."""

import functools
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from ..files import StrPath
from ..outputs import is_output
from .entries import Entry
from .labels import unify_groups
from .listing import find_images, list_classes
from .npz import read_labelled_npz, read_npz_images
from .sheets import TABLE_SUFFIXES
from .tables import OwnTableError, read_table

Sources = StrPath | Iterable[StrPath]


def as_paths(sources: Sources) -> list[Path]:
    paths = list(map(Path, [sources] if isinstance(sources, str | os.PathLike) else sources))
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
    return paths


def find_entries(sources: Sources, on_error: Callable[[Exception], None] | None = None) -> list[Entry]:
    """Every image of the sources, in order. Labels are not needed, and not read.

    Among several sources, a table or .npz that cannot be read goes to `on_error`, as a damaged image would.
    """
    paths, entries = as_paths(sources), list[Entry]()
    for path in paths:
        if not (_is_table(path) or (path.suffix.lower() == ".npz" and path.is_file())):
            entries += [Entry(str(file), (file,)) for file in find_images([path])]
            continue
        try:
            entries += _table(path, False, len(paths)) if _is_table(path) else _arrays(path, read_npz_images(path))
        except ValueError as error:
            if on_error is None or len(paths) == 1:
                raise
            on_error(error)
    return entries


def labelled_entries(sources: Sources, group_pattern: str | None, training: bool) -> list[Entry]:
    """The labelled images of the sources, each once. A test set may have one class, and no use for the pattern."""
    paths, entries = as_paths(sources), list[Entry]()
    pattern, matched = None if group_pattern is None else _compile(group_pattern), False
    for path in paths:
        if path.is_dir():
            classes = list_classes(path, 2 if training and len(paths) == 1 else 1)
            found = [Entry(str(file), (file,), label) for label, files in classes.items() for file in files]
        elif _is_table(path):
            found = _table(path, True, len(paths))
        elif is_output(path) and len(paths) > 1:
            warnings.warn(f"{path}: left out, as rotsym wrote it", stacklevel=2)
            continue
        else:
            found = _arrays(path, *read_labelled_npz(path))
        if pattern and found and found[0].group is None:
            found, matched = [entry._replace(group=_match_group(pattern, entry, path)) for entry in found], True
        entries += found
    if not entries:
        raise ValueError("there is no labelled image: name a folder of classes, a table or an .npz file")
    if training and pattern and not matched:
        raise ValueError(f"{paths[0]}: gives its own groups, so the group pattern {group_pattern!r} would not be used")
    return _without_repeats(entries)


def groups_of(entries: Sequence[Entry], least_fields: int) -> np.ndarray | None:
    """Where no group is given, an image takes that of another row of its file.

    Failing that, an object's group is its field if there are enough, and any other image is alone.
    """
    if all(entry.group is None and entry.place is None for entry in entries):
        return None
    rows = list(zip(real_files(entry.name for entry in entries), entries, strict=True))
    known = {file: entry.group for file, entry in rows if entry.group is not None}
    groups = [known.get(file) if entry.group is None else entry.group for file, entry in rows]
    fields = {file for file, entry in rows if entry.place and file not in known}
    if fields and len(fields) + len(set(groups) - {None}) < least_fields:
        warnings.warn(
            f"the objects lie in only {len(fields)} field(s), too few to hold whole fields out: a measured error "
            "holds for other objects of these fields, and may be higher in new ones. A group column sets the split",
            stacklevel=3,
        )
        if not known:
            return None
        rows = [(entry.title if entry.place else file, entry) for file, entry in rows]
    given = iter(unify_groups([group for group in groups if group is not None]).tolist())
    return np.array([file if group is None else next(given) for (file, _), group in zip(rows, groups, strict=True)])


def real_files(names: Iterable[str]) -> list[str]:
    """One name for each file, by whichever path or link it is reached."""
    return list(map(functools.cache(os.path.realpath), names))


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def _table(path: Path, labelled: bool, sources: int) -> list[Entry]:
    try:
        return read_table(path, labelled)
    except OwnTableError as error:
        if sources == 1:
            raise
        warnings.warn(str(error), stacklevel=2)
        return []


def _arrays(
    path: Path, images: np.ndarray, labels: np.ndarray | None = None, groups: np.ndarray | None = None
) -> list[Entry]:
    columns = ([None] * len(images) if values is None else values.tolist() for values in (labels, groups))
    return [
        Entry(f"{path}[{index}]", label=label, group=group, array=image)
        for index, (image, label, group) in enumerate(zip(images, *columns, strict=True))
    ]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the group pattern {pattern!r} is not a regular expression: {error}") from None


def _match_group(pattern: re.Pattern[str], entry: Entry, source: Path) -> str:
    if not entry.files:
        raise ValueError(f"{source}: an .npz has no file names to match; store an array named groups in it")
    root = source.parent if entry.origin else source
    parts = entry.files[0].relative_to(root).parts if entry.files[0].is_relative_to(root) else entry.files[0].parts
    # A table of files in class folders gets the groups that those folders would.
    in_class_folder = len(parts) > 1 and (entry.origin is None or parts[0] == entry.label)
    below = unicodedata.normalize("NFC", "/".join(parts[in_class_folder:]))
    match = pattern.search(below) or pattern.search(below.rpartition("/")[2])
    group = match and match.group(min(pattern.groups, 1))
    if not group:
        raise ValueError(f"{entry.title}: the group pattern {pattern.pattern!r} does not match this name")
    return group


def _without_repeats(entries: list[Entry]) -> list[Entry]:
    """A link to a file, or one image under two labels, stays twice, and is treated with the other copies."""
    real_folder, kept, repeats = functools.cache(os.path.realpath), dict[object, Entry](), []
    for entry in entries:
        folder, name = os.path.split(entry.name)
        key = real_folder(folder), name, entry.files[1:], entry.place, str(entry.label)
        if (first := kept.setdefault(key, entry)) is not entry:
            repeats.append(entry)
            if first.group is None:
                kept[key] = first._replace(group=entry.group)
    if repeats:
        warnings.warn(
            f"{len(repeats):,} image(s) are listed again and used only once, such as {repeats[0].title}", stacklevel=4
        )
    return list(kept.values())
