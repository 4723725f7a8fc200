"""Find the image files in folders, and tell the user of any that would be passed over or misunderstood."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from ..files import StrPath
from ..outputs import is_output
from .formats import ARRAY_SUFFIXES
from .images import SUFFIXES, UNSUPPORTED_SUFFIXES
from .labels import loose_name
from .npy import may_be_image
from .sheets import TABLE_SUFFIXES

_CLUTTER = ("__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN")
_TRAINING_SPLITS = {"train", "training"}
_OTHER_SPLITS = {"test", "testing", "val", "valid", "validation"}
_IMAGE_FOLDER = re.compile(r"(.*[ _-])?(images?|imgs?|raw|inputs?|originals?)")
_MASK_FOLDER = re.compile(r"(.*[ _-])?(masks?|labels?|annotations?|segmentations?|ground[ _-]?truths?|gt)")
_SIDECAR_ENDING = re.compile(r"[ _.-][a-z]+$", re.IGNORECASE)
_KNOWN_TYPES = f"known types: {', '.join(SUFFIXES)}"


def find_images(paths: Iterable[StrPath]) -> Iterator[Path]:
    """Each named file, and the images at any depth in each named folder, in sorted order.

    This package's own figures are left out.
    """
    found = []
    for path in map(Path, paths):
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
        if path.is_dir():
            found.append(_images_in(path, "no images in this folder"))
        elif is_output(path):
            warnings.warn(f"{path}: left out, as rotsym wrote it", stacklevel=2)
        else:
            found.append([path])
    return chain.from_iterable(found)


def list_classes(root: Path, least: int) -> dict[str, list[Path]]:
    """The images of each class, in a folder with one sub-folder per class."""
    entries = _visible(root)
    for entry in filter(_is_dangling, entries):
        raise FileNotFoundError(f"{entry.path}: a link to {os.readlink(entry.path)}, which does not exist")
    folders = [Path(entry.path) for entry in entries if entry.is_dir() and not _holds_only_output(Path(entry.path))]
    if len(folders) < least:
        found = f"only {folders[0].name!r}" if folders else "none"
        tables = [entry.path for entry in entries if entry.name.lower().endswith(TABLE_SUFFIXES)]
        advice = f". If {tables[0]} has the labels, name that table" if tables else ""
        classes_needed = "each of at least two classes" if least > 1 else "each class"
        raise ValueError(f"{root}: needs one sub-folder for {classes_needed}, found {found}{advice}")
    _check_class_names(root, [folder.name for folder in folders])
    classes = {
        unicodedata.normalize("NFC", folder.name): _without_sidecars(_images_in(folder, "this class has no images"))
        for folder in folders  # macOS parts accents
    }
    _check_for_masks({root / folder for path in chain(*classes.values()) for folder in path.relative_to(root).parents})
    _warn_of(_users(filter(_is_image, entries)), "outside the class folders")
    return classes


def _images_in(folder: Path, absence: str) -> list[Path]:
    """A dangling link counts as an image: it may have led to some, and reading it names it."""
    entries = list(_walk(folder))
    images = _users(entry for entry in entries if _is_image(entry) or _is_dangling(entry))
    others = _users(entry for entry in entries if entry.name.lower().endswith(UNSUPPORTED_SUFFIXES))
    if not images:
        but = f" of a known type; convert files such as {others[0].name}" if others else ""
        raise ValueError(f"{folder}: {absence}{but} ({_KNOWN_TYPES})")
    _warn_of(others, f"of types that are not searched for ({_KNOWN_TYPES})")
    return images


def _without_sidecars(files: list[Path]) -> list[Path]:
    """An array named after a picture beside it, such as a.npy or a_mask.npy for a.png, is no further example."""
    arrays = [file for file in files if file.name.lower().endswith(ARRAY_SUFFIXES)]
    pictures = {os.path.splitext(file)[0] for file in set(files).difference(arrays)} if arrays else set()
    stems = {file: os.path.splitext(file)[0] for file in arrays}
    sidecars = {file for file, stem in stems.items() if {stem, _SIDECAR_ENDING.sub("", stem)} & pictures}
    _warn_of(sorted(sidecars), "named after a picture beside them")
    return [file for file in files if file not in sidecars] if sidecars else files


def _users(entries: Iterable[os.DirEntry[str]]) -> list[Path]:
    """The paths of those files that are the user's own."""
    return [path for path in (Path(entry.path) for entry in entries) if not is_output(path)]


def _warn_of(paths: Sequence[Path], reason: str) -> None:
    if paths:
        warnings.warn(f"left out {len(paths):,} image(s) {reason}, such as {paths[0]}", stacklevel=3)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    entries = (entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name not in _CLUTTER)
    return sorted(entries, key=lambda entry: entry.name)


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """Everything but folders, at any depth."""
    real = folder.resolve()
    if any(walked.is_relative_to(real) for walked in above):  # a link back up
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*above, real))
        else:
            yield entry


def _is_image(entry: os.DirEntry[str]) -> bool:
    name = entry.name.lower()
    return name.endswith(SUFFIXES) and not entry.is_dir() and (not name.endswith(".npy") or may_be_image(entry.path))


def _is_dangling(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not os.path.exists(entry.path)


def _holds_only_output(folder: Path) -> bool:
    """Whether there is something of this package's in the folder, and no image of the user's."""
    found = False
    for entry in _walk(folder):
        if is_output(Path(entry.path)):
            found = True
        elif _is_image(entry) or _is_dangling(entry):
            return False
    return found


def _check_class_names(root: Path, names: Sequence[str]) -> None:
    lower = {name.lower() for name in names}
    if lower <= _TRAINING_SPLITS | _OTHER_SPLITS or (lower & _TRAINING_SPLITS and lower & _OTHER_SPLITS):
        raise ValueError(f"{root}: its sub-folders are splits, not classes; name the one that holds the classes")
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(loose_name(name), name)) != name:
            raise ValueError(
                f"{root}: the folders {other!r} and {name!r} differ only in case or spacing; "
                "merge them if they are one class, or else rename one"
            )


def _check_for_masks(folders: set[Path]) -> None:
    """Sets made for segmentation keep a folder of masks beside each folder of images."""
    images = {folder.parent: folder.name for folder in folders if _IMAGE_FOLDER.fullmatch(folder.name.lower())}
    for folder in sorted(folders):
        if folder.parent in images and _MASK_FOLDER.fullmatch(folder.name.lower()):
            raise ValueError(
                f"{folder.parent}: {folder.name!r} beside {images[folder.parent]!r} looks like those images' masks, "
                "which are neither a class nor examples of one; move that folder out, or rename it"
            )
