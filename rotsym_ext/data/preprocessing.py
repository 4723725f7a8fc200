"""Turn pictures of mixed sizes and encodings into one array, the same way in training and in use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ..files import StrPath
from .images import MAX_CHANNELS, Picture, read_image
from .resize import fit_square

MIN_SIDE = 8
MAX_SIDE = 512
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_MAX_READERS = 8
_THREADED_BYTES = 2**15  # on smaller files, threads spend more on passing the GIL than they gain
_READ_AHEAD = 8  # files for each reader

Result = TypeVar("Result")

# "fractions": integers of up to 16 bits. "large": floats far outside 0..1, which those cannot be compared with.
# "small": other floats, which go with either.
Scale = Literal["fractions", "large", "small"]
_SCALE_WORDS = {"fractions": "8- or 16-bit pixels, read as 0 to 1", "large": "values far outside 0 to 1"}


@dataclass(frozen=True)
class Fitted:
    """A picture on its square, with what is needed to reconcile it with others."""

    name: str
    pixels: np.ndarray
    scale: Scale

    @classmethod
    def of(cls, picture: Picture, name: str, side: int) -> "Fitted":
        pixels = Picture(fit_square(picture.samples, side), picture.full).pixels
        scale: Scale = "fractions" if picture.full else "large" if np.abs(pixels).max() > 2 else "small"
        return cls(name, pixels, scale)

    @classmethod
    def read(cls, path: StrPath, side: int) -> "Fitted":
        return cls.of(read_image(path), str(path), side)


def map_files(read: Callable[[Path], Result], paths: Sequence[Path]) -> Iterator[Result]:
    """`map` on a few threads, since decoders release the GIL. It reads only a little ahead, so a failure stops it."""
    readers = min(torch.get_num_threads(), _MAX_READERS)
    if not (len(paths) > 1 and paths[0].is_file() and paths[0].stat().st_size >= _THREADED_BYTES):
        yield from map(read, paths)
        return
    started: deque[Future[Result]] = deque()
    # The threads of NumPy's BLAS would spin on the cores that the readers need.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(readers) as pool:
        for path in paths:
            started.append(pool.submit(read, path))
            if len(started) > _READ_AHEAD * readers:
                yield started.popleft().result()
        yield from (future.result() for future in started)


@dataclass(frozen=True)
class Preprocessing:
    """What a model's images look like: `channels` × `side` × `side`, on one scale of values."""

    side: int
    channels: int
    scale: Scale

    def __post_init__(self) -> None:
        check_side(self.side)
        if not 1 <= self.channels <= MAX_CHANNELS or self.scale not in ("fractions", "large", "small"):
            raise ValueError(f"no images have {self.channels} channels on the scale {self.scale!r}")

    def conform(self, image: Fitted, others: str = "the training images") -> np.ndarray:
        """(channels, side, side), or a ValueError that names the image."""
        if {image.scale, self.scale} == {"fractions", "large"}:
            raise ValueError(
                f"{image.name}: has {_SCALE_WORDS[image.scale]}, but {others} have "
                f"{_SCALE_WORDS[self.scale]}; save them all on one scale"
            )
        channels = len(image.pixels)
        if channels == self.channels:
            return image.pixels
        if (channels, self.channels) == (1, 3):
            return image.pixels.repeat(3, axis=0)
        if (channels, self.channels) == (3, 1):
            return np.tensordot(_LUMA, image.pixels, 1)[None]
        raise ValueError(f"{image.name}: has {channels} channel(s), but {others} have {self.channels}")

    def read(self, path: StrPath) -> np.ndarray:
        """Read one file as float32 (channels, side, side)."""
        return self.conform(Fitted.read(path, self.side))

    def load(self, paths: Iterable[StrPath]) -> np.ndarray:
        """Read files as float32 (n, channels, side, side)."""
        images = list(map_files(self.read, list(map(Path, paths))))
        return np.array(images, dtype=np.float32).reshape(-1, self.channels, self.side, self.side)


def gather(fitted: Iterable[Fitted], count: int) -> tuple[np.ndarray, Preprocessing]:
    """Collect `count` images in one array as they arrive. Grey ones join colour ones; other mixtures are refused."""
    stream = iter(fitted)
    first = next(stream)
    channels, side, _ = first.pixels.shape
    preprocessing = Preprocessing(side, channels, first.scale)
    images = np.empty((count, channels, side, side), dtype=np.float32)
    images[0] = first.pixels
    for index, image in enumerate(stream, start=1):
        if (preprocessing.channels, len(image.pixels)) == (1, 3):
            preprocessing, images = replace(preprocessing, channels=3), images.repeat(3, axis=1)
        if preprocessing.scale == "small":
            preprocessing = replace(preprocessing, scale=image.scale)
        images[index] = preprocessing.conform(image, f"the images from {first.name} on")
    return images, preprocessing


def check_side(side: int) -> None:
    if not isinstance(side, int) or not MIN_SIDE <= side <= MAX_SIDE:
        raise ValueError(f"the size must be from {MIN_SIDE} to {MAX_SIDE} pixels, got {side}")
