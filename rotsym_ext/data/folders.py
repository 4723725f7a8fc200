"""Load a labelled set from a folder of classes or an .npz file."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ..files import StrPath
from ..progress import track
from .images import from_array, read_image
from .listing import list_classes
from .npz import read_npz
from .preprocessing import MIN_SIDE, Fitted, Preprocessing, check_side, gather, map_files

DEFAULT_SIDE = 64
_SIZE_SAMPLES = 9


@dataclass(frozen=True)
class LabelledImages:
    """float32 images (n, C, side, side), their labels, and each one's patient, slide or other group, if known."""

    images: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None
    preprocessing: Preprocessing
    names: Sequence[str] | None = None  # where each image came from


def load_labelled(source: StrPath, *, side: int | None = None, group_pattern: str | None = None) -> LabelledImages:
    """Load a folder with one sub-folder per class, or an .npz with `images`, `labels` and perhaps `groups`.

    `side` defaults to the images' usual longer side, up to 64 pixels. `group_pattern` is a regular expression that is
    searched in each file's path below its class folder, and then in its name alone; its first group, or else the whole
    match, names the group.
    """
    source = Path(source)
    if side is not None:
        check_side(side)
    if not source.exists():
        raise FileNotFoundError(f"{source}: no such file or folder")
    if source.is_dir():
        classes = list_classes(source)
        paths = [path for files in classes.values() for path in files]
        labels, names = np.repeat(list(classes), list(map(len, classes.values()))), list(map(str, paths))
        groups = None if group_pattern is None else _match_groups(source, paths, group_pattern)
        side = side or _usual_side(map_files(_longer_side, paths[:: -(-len(paths) // _SIZE_SAMPLES)]))
        fitted: Iterable[Fitted] = map_files(partial(Fitted.read, side=side), paths)
    else:
        if group_pattern is not None:
            raise ValueError(f"{source}: an .npz has no file names to match; store an array named groups in it")
        arrays, labels, groups = read_npz(source)
        names = [f"{source}[{index}]" for index in range(len(arrays))]
        side = side or _usual_side([max(from_array(arrays[0], names[0]).samples.shape[1:])])
        fitted = (Fitted.of(from_array(array, name), name, side) for array, name in zip(arrays, names, strict=True))
    images, preprocessing = gather(track(fitted, "Reading", len(labels)), names)
    return LabelledImages(images, labels, groups, preprocessing, names)


def _match_groups(root: Path, paths: Sequence[Path], pattern: str) -> np.ndarray:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the group pattern {pattern!r} is not a regular expression: {error}") from None
    groups = []
    for path in paths:
        below = unicodedata.normalize("NFC", "/".join(path.relative_to(root).parts[1:]))
        match = expression.search(below) or expression.search(below.rpartition("/")[2])
        group = match and match.group(min(expression.groups, 1))
        if not group:
            raise ValueError(f"{path}: the group pattern {pattern!r} does not match this name")
        groups.append(group)
    return np.array(groups)


def _longer_side(path: Path) -> int:
    return max(read_image(path).samples.shape[1:])


def _usual_side(sides: Iterable[int]) -> int:
    return int(np.clip(np.median(list(sides)), MIN_SIDE, DEFAULT_SIDE))
