"""Find image files, and load a labelled set from a folder of classes or an .npz file."""

import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ..files import StrPath
from ..progress import track
from .images import SUFFIXES, from_array, read_image
from .preprocessing import MIN_SIDE, Fitted, Preprocessing, check_side, gather, map_files

DEFAULT_SIDE = 64
_SIZE_SAMPLES = 9
_CLUTTER = ("__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN")
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}
_ARRAY_NAMES = (("images", "labels"), ("X", "y"), ("x", "y"), ("arr_0", "arr_1"))
_KNOWN_TYPES = f"known types: {', '.join(SUFFIXES)}"


@dataclass(frozen=True)
class LabelledImages:
    """float32 images (n, C, side, side), their labels, and each one's patient, slide or other group, if known."""

    images: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None
    preprocessing: Preprocessing


def find_images(paths: Iterable[StrPath]) -> Iterator[Path]:
    """Each named file, and the images at any depth in each named folder, in sorted order."""
    named = [Path(path) for path in paths]
    for path in named:
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
        if path.is_dir() and next(_walk(path), None) is None:
            raise ValueError(f"{path}: no images in this folder ({_KNOWN_TYPES})")
    return (file for path in named for file in (_walk(path) if path.is_dir() else [path]))


def load_labelled(source: StrPath, *, side: int | None = None, group_pattern: str | None = None) -> LabelledImages:
    """Load a folder with one sub-folder per class, or an .npz with `images`, `labels` and perhaps `groups`.

    `side` defaults to the images' usual longer side, up to 64 pixels. `group_pattern` is a regular expression that is
    searched in each file's path below its class folder; its first group, or else the whole match, names the group.
    """
    source = Path(source)
    if side is not None:
        check_side(side)
    if not source.exists():
        raise FileNotFoundError(f"{source}: no such file or folder")
    if source.is_dir():
        paths, labels = _list_classes(source)
        groups = None if group_pattern is None else _match_groups(source, paths, group_pattern)
        side = side or _usual_side(map_files(_longer_side, paths[:: -(-len(paths) // _SIZE_SAMPLES)]))
        fitted: Iterable[Fitted] = map_files(partial(Fitted.read, side=side), paths)
    else:
        if group_pattern is not None:
            raise ValueError(f"{source}: an .npz has no file names to match; store an array named groups in it")
        arrays, labels, groups = _read_npz(source)
        side = side or _usual_side([max(from_array(arrays[0], f"{source}[0]").samples.shape[1:])])
        names = (f"{source}[{index}]" for index in range(len(arrays)))
        fitted = (Fitted.of(from_array(array, name), name, side) for array, name in zip(arrays, names, strict=True))
    images, preprocessing = gather(track(fitted, "Reading", len(labels)), len(labels))
    return LabelledImages(images, labels, groups, preprocessing)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    entries = (entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name not in _CLUTTER)
    return sorted(entries, key=lambda entry: entry.name)


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if any(walked.is_relative_to(real) for walked in above):  # a link back up
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*above, real))
        elif entry.name.lower().endswith(SUFFIXES):
            yield folder / entry.name


def _list_classes(root: Path) -> tuple[list[Path], np.ndarray]:
    folders = [root / entry.name for entry in _visible(root) if entry.is_dir()]
    if len(folders) < 2:
        found = f"only {folders[0].name!r}" if folders else "none"
        raise ValueError(f"{root}: needs one sub-folder for each of at least two classes, found {found}")
    if {folder.name.lower() for folder in folders} <= _SPLIT_NAMES:
        raise ValueError(f"{root}: its sub-folders are splits, not classes; name the one that holds the classes")
    paths: list[Path] = []
    labels: list[str] = []
    for folder in folders:
        files = list(_walk(folder))
        if not files:
            raise ValueError(f"{folder}: this class has no images ({_KNOWN_TYPES})")
        paths += files
        labels += [unicodedata.normalize("NFC", folder.name)] * len(files)  # macOS stores accents apart
    return paths, np.array(labels)


def _match_groups(root: Path, paths: Sequence[Path], pattern: str) -> np.ndarray:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the group pattern {pattern!r} is not a regular expression: {error}") from None
    groups = []
    for path in paths:
        match = expression.search(unicodedata.normalize("NFC", "/".join(path.relative_to(root).parts[1:])))
        group = match and match.group(min(expression.groups, 1))
        if not group:
            raise ValueError(f"{path}: the group pattern {pattern!r} does not match this name")
        groups.append(group)
    return np.array(groups)


def _longer_side(path: Path) -> int:
    return max(read_image(path).samples.shape[1:])


def _usual_side(sides: Iterable[int]) -> int:
    return int(np.clip(np.median(list(sides)), MIN_SIDE, DEFAULT_SIDE))


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path}: expected a folder of classes or a whole .npz file")
    try:
        with np.load(path, allow_pickle=False) as file:
            names = next((pair for pair in _ARRAY_NAMES if set(pair) <= set(file.files)), None)
            if names is None:
                raise ValueError(f"expected arrays named images and labels, or X and y, found {file.files[:10]}")
            images, labels = (file[name] for name in names)
            groups = file["groups"].ravel() if "groups" in file.files else None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from error
    if images.ndim not in (3, 4):
        raise ValueError(f"{path}: expected images as (n, H, W), (n, C, H, W) or (n, H, W, C), got {images.shape}")
    for name, values in (("label", labels), ("group", groups)):
        if values is not None and values.shape not in ((len(images),), (len(images), 1)):
            raise ValueError(f"{path}: expected one {name} for each of {len(images)} images, got {values.shape}")
    labels = np.char.decode(labels.ravel(), "utf-8") if labels.dtype.kind == "S" else labels.ravel()
    if len(np.unique(labels)) < 2:
        raise ValueError(f"{path}: needs at least two classes, found {len(np.unique(labels))}")
    return images, labels, groups
