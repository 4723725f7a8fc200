"""Turn pictures of mixed sizes and encodings into one array, the same way in training and in use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ..files import StrPath
from .images import MAX_CHANNELS, Picture, read_image
from .mixed_scales import unify_scales
from .picture import LUMA
from .resize import fit_square
from .value_range import Encoding, Extremes, ValueRange

MIN_SIDE = 8
MAX_SIDE = 512
_MAX_READERS = 8
_THREADED_BYTES = 2**15  # on smaller files, threads spend more on passing the GIL than they gain
_READ_AHEAD = 8  # files for each reader
_FIELD = 6  # times the longest side in training, past which an image is a whole field and not a crop

Result = TypeVar("Result")


@dataclass(frozen=True)
class Fitted:
    """A picture on its square, with what is needed to reconcile it with others."""

    name: str
    pixels: np.ndarray
    encoding: Encoding
    longer_side: int  # before resizing

    @classmethod
    def of(cls, picture: Picture, name: str, side: int | None) -> "Fitted":
        """Without a `side`, the picture keeps its size."""
        samples = picture.samples if side is None else fit_square(picture.samples, side)
        encoding = Encoding.of_file(picture.full, picture.declared)
        return cls(name, Picture(samples, picture.full).pixels, encoding, max(picture.samples.shape[1:]))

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
    """What a model's images look like: `channels` × `side` × `side`, on one scale of values.

    `longest` is the longest side of any training image, if known. A model that takes rectangles, as one fitted on
    arrays may, has their shorter side in `height`, and its files are not resized.
    """

    side: int
    channels: int
    values: ValueRange
    longest: int | None = None
    height: int | None = None

    def __post_init__(self) -> None:
        check_side(self.side)
        if not 1 <= self.channels <= MAX_CHANNELS:
            raise ValueError(f"no images have {self.channels} channels")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height or self.side, self.side

    def prepare(self, picture: Picture, name: str) -> tuple[np.ndarray, bool]:
        """The model's input, and whether the picture is far larger than any that it was trained on.

        Raises a ValueError that names an image which cannot be brought to the model's channels or scale.
        """
        if self.height is not None:
            height, width = picture.samples.shape[1:]
            if sorted((height, width)) != [self.height, self.side]:
                raise ValueError(f"{name}: is {width}×{height}, but this model takes only {self.side}×{self.height}")
            picture = picture._replace(samples=np.rot90(picture.samples, int(height > width), (1, 2)))
        image = Fitted.of(picture, name, None if self.height else self.side)
        others = "the training images"
        pixels = _with_channels(image, self.channels, others)
        extremes = Extremes.of(pixels[None])
        (factor,) = self.values.factors(extremes, image.encoding).tolist()
        if np.isnan(factor):
            raise self.values.refusal(name, extremes, image.encoding, others)
        return pixels * factor, self.longest is not None and image.longer_side > _FIELD * self.longest

    def read(self, path: StrPath) -> np.ndarray:
        """Read one file as float32 (channels, side, side)."""
        return self.prepare(read_image(path), str(path))[0]

    def load(self, paths: Iterable[StrPath]) -> np.ndarray:
        """Read files as float32 (n, channels, side, side)."""
        images = list(map_files(self.read, list(map(Path, paths))))
        return np.array(images, dtype=np.float32).reshape(-1, *self.shape)


def gather(fitted: Iterable[Fitted], names: Sequence[str]) -> tuple[np.ndarray, Preprocessing]:
    """Collect the named images in one array as they arrive. Grey ones join colour ones; other mixtures are refused."""
    rows: dict[Encoding, list[int]] = {}
    longest = 0
    for index, image in enumerate(fitted):
        if index == 0:
            images = np.empty((len(names), *image.pixels.shape), dtype=np.float32)
        if (images.shape[1], len(image.pixels)) == (1, 3):
            images = images.repeat(3, axis=1)
        images[index] = _with_channels(image, images.shape[1], f"the images from {names[0]} on")
        rows.setdefault(image.encoding, []).append(index)
        longest = max(longest, image.longer_side)
    values = unify_scales(images, {encoding: np.array(part) for encoding, part in rows.items()}, names)
    return images, Preprocessing(images.shape[2], images.shape[1], values, longest)


def _with_channels(image: Fitted, channels: int, others: str) -> np.ndarray:
    found = len(image.pixels)
    if found == channels:
        return image.pixels
    if (found, channels) == (1, 3):
        return image.pixels.repeat(3, axis=0)
    if (found, channels) == (3, 1):
        return np.tensordot(LUMA.astype(np.float32), image.pixels, 1)[None]
    raise ValueError(f"{image.name}: has {found} channel(s), but {others} have {channels}")


def check_side(side: int) -> None:
    if not isinstance(side, int) or not MIN_SIDE <= side <= MAX_SIDE:
        raise ValueError(f"the size must be from {MIN_SIDE} to {MAX_SIDE} pixels, got {side}")
