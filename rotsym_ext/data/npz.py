"""Read a labelled set from an .npz file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

_ARRAY_NAMES = (("images", "labels"), ("X", "y"), ("x", "y"), ("arr_0", "arr_1"))


def read_npz(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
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
