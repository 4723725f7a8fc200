"""Rotated handwritten digits: the files of MNIST-rot (Larochelle et al. 2007), or a rebuild from MNIST's."""

import gzip
import math
import struct
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..files import StrPath
from .warp import rotations, warp

SIDE = 28
ARCHIVE = "mnist_rotation_new.zip"
TABLES = ("*train_valid.amat", "*test.amat")
TRAIN_SHARE, TEST_SHARE = 12 / 70, 50 / 70  # MNIST-rot's 12,000 and 50,000 of MNIST's 70,000
MAX_DIGITS = 1_000_000
DAMAGE = (ValueError, EOFError, zlib.error, struct.error, gzip.BadGzipFile, zipfile.BadZipFile)


class RotatedDigits(NamedTuple):
    """Images are (n, 1, 28, 28) in [0, 1] on black. A label is the digit's place among those asked for."""

    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor
    rebuilt: bool


def load_mnist_rot(path: StrPath, digits: Sequence[int] = range(10), seed: int = 0) -> RotatedDigits:
    """Read MNIST-rot where `path` holds its files, and rebuild it where it holds MNIST's."""
    path = Path(path)
    if path.is_dir() and not (path / ARCHIVE).exists() and not any(path.glob("*.amat")):
        return rebuild_mnist_rot(path, digits, seed)
    return read_mnist_rot(path, digits)


def read_mnist_rot(path: StrPath, digits: Sequence[int] = range(10)) -> RotatedDigits:
    """Read the original from its zip file, from either .amat file, or from the folder that holds them."""
    path = Path(path)
    path.stat()
    if path.suffix.lower() == ".amat":
        path = path.parent
    elif (path / ARCHIVE).exists():
        path /= ARCHIVE
    if path.is_dir():
        train, test = (_read_table(_only(path, pattern, list(path.glob(pattern)))) for pattern in TABLES)
    else:
        try:
            archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{path} is damaged or not a zip file") from error
        with archive:
            names = [Path(name) for name in archive.namelist()]
            members = [_only(path, pattern, [name for name in names if name.match(pattern)]) for pattern in TABLES]
            train, test = (_read_table(zipfile.Path(archive, member.as_posix())) for member in members)
    return RotatedDigits(*_keep(*train, digits), *_keep(*test, digits), rebuilt=False)


def rebuild_mnist_rot(folder: StrPath, digits: Sequence[int] = range(10), seed: int = 0) -> RotatedDigits:
    """Shuffle MNIST, split it in MNIST-rot's proportions, and turn each digit through a uniform angle.

    A digit's side of the split and its angle depend on `seed` alone, not on the digits asked for.
    """
    images, labels = read_mnist(folder)
    random = np.random.default_rng(seed)
    order = torch.from_numpy(random.permutation(len(labels)))
    angles = torch.from_numpy(random.uniform(0, 2 * math.pi, len(labels))).float()
    train, test = round(TRAIN_SHARE * len(labels)), round(TEST_SHARE * len(labels))

    def turned(rows: Tensor) -> tuple[Tensor, Tensor]:
        rows, places = _keep(rows, labels[rows], digits)
        return warp(images[rows] / 255, rotations(angles[rows]), padding="zeros").clamp_(0, 1), places

    return RotatedDigits(*turned(order[:train]), *turned(order[train : train + test]), rebuilt=True)


def read_mnist(folder: StrPath) -> tuple[Tensor, Tensor]:
    """All of MNIST from its four idx files, gzipped or not: uint8 images (n, 1, 28, 28) and their digits."""
    images, labels = [], []
    for part in ("train", "t10k"):
        images.append(_read_idx(Path(folder), f"{part}-images?idx3-ubyte", (SIDE, SIDE)))
        labels.append(_read_idx(Path(folder), f"{part}-labels?idx1-ubyte", ()))
        if len(images[-1]) != len(labels[-1]):
            raise ValueError(f"{folder} has {len(images[-1])} {part} images but {len(labels[-1])} labels")
    return torch.from_numpy(np.concatenate(images))[:, None], torch.from_numpy(np.concatenate(labels)).long()


def _read_idx(folder: Path, pattern: str, shape: tuple[int, ...]) -> np.ndarray:
    paths = [path for path in (*folder.glob(pattern), *folder.glob(f"{pattern}.gz")) if path.is_file()]
    if not paths:
        raise ValueError(f"{folder} lacks MNIST's file {pattern.replace('?', '-')}.gz")
    try:
        with (gzip.open if paths[0].suffix == ".gz" else open)(paths[0], "rb") as file:
            magic, count, *sides = struct.unpack(f">{2 + len(shape)}I", file.read(8 + 4 * len(shape)))
            if magic != 0x801 + len(shape) or tuple(sides) != shape or count > MAX_DIGITS:
                raise ValueError(f"its header is not that of at most {MAX_DIGITS:,} of MNIST's digits")
            size = count * math.prod(shape)
            values = np.frombuffer(file.read(size + 1), np.uint8)
        if len(values) != size:
            raise ValueError(f"its length is not that of {count} digits")
    except DAMAGE as error:
        raise ValueError(f"{paths[0]} is damaged or not an idx file: {error}") from error
    return values.reshape(count, *shape)


def _only(place: Path, pattern: str, matches: list[Path]) -> Path:
    matches = [match for match in matches if not match.name.startswith(".")]
    if len(matches) != 1:
        raise ValueError(f"expected one file named {pattern} in {place}, found {len(matches)}")
    return matches[0]


def _read_table(path: Path | zipfile.Path) -> tuple[Tensor, Tensor]:
    try:
        with path.open(encoding="utf-8-sig") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no data")
            table = torch.from_numpy(np.loadtxt(file, np.float32, ndmin=2))
        if table.shape[1] != SIDE * SIDE + 1:
            raise ValueError(f"expected rows of {SIDE * SIDE} pixels and a label")
        pixels, labels = table[:, :-1], table[:, -1]
        if not (pixels.isfinite().all() and torch.isin(labels, torch.arange(10.0)).all()):
            raise ValueError("expected finite pixels and labels from 0 to 9")
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged or not an MNIST-rot table: {str(error).split(';')[0]}") from error
    return pixels.reshape(-1, 1, SIDE, SIDE), labels.long()


def _keep(items: Tensor, labels: Tensor, digits: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The items whose label is one of `digits`, and each one's place in `digits`."""
    if not len(digits) or len(set(digits)) != len(digits) or not set(digits) <= set(range(10)):
        raise ValueError(f"digits must be distinct and from 0 to 9, got {digits}")
    rows, places = (labels[:, None] == torch.tensor(list(digits))).nonzero(as_tuple=True)
    if missing := [digit for place, digit in enumerate(digits) if place not in places]:
        raise ValueError(f"the training or the test images hold no digit {missing[0]}")
    return items[rows], places.contiguous()
