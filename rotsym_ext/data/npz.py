"""Read images, and their labels, from an .npz file."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

_ARRAY_NAMES = (("images", "labels"), ("X", "y"), ("x", "y"), ("arr_0", "arr_1"))


def read_npz_images(path: Path) -> np.ndarray:
    with _open(path) as file:
        name = next((name for name, _ in _ARRAY_NAMES if name in file.files), None)
        if name is None:
            raise ValueError(f"expected an array named images or X, found {file.files[:10]}")
        return _checked(file[name])


def read_labelled_npz(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The images, their labels, and their groups if it has any."""
    with _open(path) as file:
        names = next((pair for pair in _ARRAY_NAMES if set(pair) <= set(file.files)), None)
        if names is None:
            raise ValueError(f"expected arrays named images and labels, or X and y, found {file.files[:10]}")
        images = _checked(file[names[0]])
        labels = _column(file[names[1]], "label", len(images))
        return images, labels, _column(file["groups"].ravel(), "group", len(images)) if "groups" in file.files else None


@contextmanager
def _open(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path}: expected a folder of classes, a table (.csv, .tsv or .xlsx) or a whole .npz file")
    try:
        with np.load(path, allow_pickle=False) as file:
            yield file
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from error


def _checked(images: np.ndarray) -> np.ndarray:
    if images.ndim not in (3, 4) or not len(images):
        advice = "; of a stack with depth or time, keep one plane or a projection" * (images.ndim > 4)
        raise ValueError(f"expected images as (n, H, W), (n, C, H, W) or (n, H, W, C), got {images.shape}{advice}")
    return images


def _column(values: np.ndarray, name: str, count: int) -> np.ndarray:
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(f"expected one {name} for each of {count} images, got {values.shape}")
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise ValueError(f"image {np.isnan(values).argmax()} has NaN for a {name}")
    return np.char.decode(values.ravel(), "utf-8") if values.dtype.kind == "S" else values.ravel()
