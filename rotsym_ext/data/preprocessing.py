"""Turn pictures of mixed sizes and encodings into one array, the same way in training and in use."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from ..files import StrPath
from .entries import Entry
from .framing import MIN_SIDE, Framing, span
from .images import MAX_CHANNELS, Picture, read_image
from .mixed_scales import unify_scales
from .picture import LUMA, STACK_ADVICE, UNNAMED
from .readers import read_entries
from .resize import fit_square
from .sources import Sources, find_entries
from .value_range import Encoding, Extremes, ValueRange

MAX_SIDE = 512
_FIELD = 6  # times the longest side in training, past which an image is a whole field and not a crop
_TRAINING = "the training images"

Result = TypeVar("Result")
Reads = Generator[tuple[int, Result | Exception], None, None]  # each entry's index, and what came of reading it


class Prepared(NamedTuple):
    """A model's input, and whether the picture is far larger than any that it was trained on."""

    pixels: np.ndarray
    oversized: bool


@dataclass(frozen=True)
class Fitted:
    """A picture on its square, with what is needed to reconcile it with others."""

    name: str
    pixels: np.ndarray
    encoding: Encoding
    longer_side: int  # before resizing
    planes: str | None

    @classmethod
    def of(cls, picture: Picture, name: str, framing: Framing | None) -> "Fitted":
        """Without a `framing`, the picture keeps its size."""
        samples, longer = picture.samples, max(picture.samples.shape[1:])
        if framing is not None:
            covered = None if framing.full_size is None else span(longer, framing.full_size, framing.size_power)
            samples = fit_square(samples, framing.side, covered)
        encoding = Encoding.of_file(picture.full, picture.declared)
        return cls(name, Picture(samples, picture.full).pixels, encoding, longer, picture.planes)

    @property
    def is_stack(self) -> bool:
        return self.planes in ("depth", "time", UNNAMED) and len(self.pixels) > 1


@dataclass(frozen=True)
class Preprocessing:
    """What a model's images look like: `channels` × `side` × `side`, on one scale of values.

    `longest` and `usual` are the largest and the median longer side of the training images, if known. Where those
    varied, an image fills the share (its longer side / `full_size`) ** `size_power` of the square's side, up to all.
    `channel_names` are the columns of a table that kept the channels in separate files. `first_side` is that of a
    larger square, if the training images were shrunk from one. A model that takes rectangles, as one fitted on arrays
    may, has their shorter side in `height`, and its files are not resized.
    """

    side: int
    channels: int
    values: ValueRange
    longest: int | None = None
    height: int | None = None
    usual: int | None = None
    full_size: int | None = None
    size_power: float = 0.0
    channel_names: tuple[str, ...] = ()
    first_side: int | None = None

    def __post_init__(self) -> None:
        check_side(self.side)
        check_side(self.first_side or self.side)
        if not 1 <= self.channels <= MAX_CHANNELS:
            raise ValueError(f"no images have {self.channels} channels")
        object.__setattr__(self, "channel_names", tuple(self.channel_names))  # JSON gives a list

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height or self.side, self.side

    def span(self, height: int, width: int) -> float:
        """The side of the box that the square shows, in the pixels of an image of this size, on whose centre it is."""
        return span(max(height, width), self.full_size, self.size_power)

    def prepare(self, picture: Picture, name: str) -> Prepared:
        """Raises a ValueError that names an image which cannot be brought to the model's channels or scale."""
        ((_, prepared),) = raising(self._on_scale({0: self._fit(picture, name)}))
        return prepared

    def prepare_entries(self, entries: Sequence[Entry]) -> Reads[Prepared]:
        """Each entry's index with its input, or with the error that names it. Objects come field by field."""
        entries = with_channel_order(entries, self.channel_names)
        batches = read_entries(entries, self._fit, self.usual or self.longest or self.side)
        return (pair for batch in batches for pair in self._on_scale(batch))

    def read(self, path: StrPath) -> np.ndarray:
        """Read one file as float32 (channels, side, side)."""
        return self.prepare(read_image(path), str(path)).pixels

    def load(self, sources: Sources) -> np.ndarray:
        """Read files, folders, tables and .npz files as float32 (n, channels, side, side), in `predict`'s order."""
        entries = find_entries(sources)
        return self.stack(self.prepare_entries(entries), len(entries))[0]

    def stack(self, prepared: Reads[Prepared], count: int) -> tuple[np.ndarray, np.ndarray]:
        """What `prepare_entries` gives, as the images and their `oversized` marks. The first error is raised."""
        images, oversized = np.empty((count, *self.shape), np.float32), np.empty(count, bool)
        for index, image in raising(prepared):
            images[index], oversized[index] = image
        return images, oversized

    def _fit(self, picture: Picture, name: str) -> Fitted:
        if self.height is not None:
            height, width = picture.samples.shape[1:]
            if sorted((height, width)) != [self.height, self.side]:
                raise ValueError(f"{name}: is {width}×{height}, but this model takes only {self.side}×{self.height}")
            picture = picture._replace(samples=np.rot90(picture.samples, int(height > width), (1, 2)))
        framing = Framing(self.first_side or self.side, self.usual, self.full_size, self.size_power)
        image = Fitted.of(picture, name, None if self.height else framing)
        pixels = _with_channels(image, self.channels, _TRAINING, colours=not self.channel_names)
        return replace(image, pixels=fit_square(pixels, self.side) if self.first_side else pixels)

    def _on_scale(self, batch: dict[int, Fitted | Exception]) -> Reads[Prepared]:
        """A field has one scale, so the factor that suits most of its objects serves the bright and empty ones too."""
        yield from ((index, error) for index, error in batch.items() if isinstance(error, Exception))
        images = {index: image for index, image in batch.items() if isinstance(image, Fitted)}
        if not images:
            return
        encoding = next(iter(images.values())).encoding
        extremes = Extremes(*np.hstack([Extremes.of(image.pixels[None]) for image in images.values()]))
        factors = self.values.factors(extremes, encoding)
        known, counts = np.unique(factors[~np.isnan(factors)], return_counts=True)
        if 2 * counts.sum() >= len(factors):
            factors[:] = known[counts.argmax()]
        for row, ((index, image), factor) in enumerate(zip(images.items(), factors.tolist(), strict=True)):
            if np.isnan(factor):
                yield index, self.values.refusal(image.name, extremes.at(np.array([row])), encoding, _TRAINING)
            else:
                oversized = self.longest is not None and image.longer_side > _FIELD * self.longest
                yield index, Prepared(image.pixels if factor == 1 else image.pixels * factor, oversized)


def fit_entries(entries: Sequence[Entry], framing: Framing, size: int) -> Reads[Fitted]:
    """`Preprocessing.prepare_entries` for training images, whose channels and scale are not settled yet."""
    return (
        pair for batch in read_entries(entries, partial(Fitted.of, framing=framing), size) for pair in batch.items()
    )


def gather(fitted: Reads[Fitted], names: Sequence[str], framing: Framing) -> tuple[np.ndarray, Preprocessing]:
    """Collect the named images in one array as they arrive. Grey ones join colour ones; other mixtures are refused."""
    rows: dict[Encoding, list[int]] = {}
    longest, first, stack = 0, None, None
    for index, image in raising(fitted):
        if first is None:
            first, images = image, np.empty((len(names), *image.pixels.shape), dtype=np.float32)
        if (images.shape[1], len(image.pixels)) == (1, 3) and not image.planes:
            images = images.repeat(3, axis=1)
        if first.is_stack:
            _with_channels(first, len(image.pixels), f"images such as {image.name}")
        images[index] = _with_channels(image, images.shape[1], f"the images from {first.name} on", not first.planes)
        rows.setdefault(image.encoding, []).append(index)
        longest, stack = max(longest, image.longer_side), stack or (image if image.is_stack else None)
    if stack:
        warnings.warn(
            f"{stack.name} is a stack of {len(stack.pixels)} planes in {stack.planes}, which are taken as channels, "
            f"so each must mean the same in every file; if they do not, {STACK_ADVICE}",
            stacklevel=3,
        )
    values = unify_scales(images, {encoding: np.array(part) for encoding, part in rows.items()}, names)
    return images, Preprocessing(channels=images.shape[1], values=values, longest=longest, **framing._asdict())


def with_channel_order(entries: Sequence[Entry], names: tuple[str, ...]) -> list[Entry]:
    """Put the files of each entry that has several in the order of the columns `names`, if there are any."""

    def ordered(entry: Entry) -> Entry:
        if len(entry.files) < 2 or entry.channels == names:
            return entry
        if not set(names) <= set(entry.channels):
            raise ValueError(
                f"{entry.origin}: has the channels {', '.join(entry.channels)}, but {_TRAINING} have {', '.join(names)}"
            )
        files = tuple(entry.files[entry.channels.index(name)] for name in names)
        return entry._replace(name=str(files[0]), files=files, channels=names)

    return list(map(ordered, entries)) if names else list(entries)


def raising(results: Reads[Result]) -> Iterator[tuple[int, Result]]:
    """Stops the readers' threads too, which an error's traceback would otherwise keep, with their limit on BLAS."""
    with closing(results):
        for index, result in results:
            if isinstance(result, Exception):
                raise result
            yield index, result


def _with_channels(image: Fitted, channels: int, others: str, colours: bool = True) -> np.ndarray:
    """Grey and RGB become one another only where the three channels are `colours`."""
    found = len(image.pixels)
    if found == channels:
        return image.pixels
    if (found, channels) == (1, 3) and colours:
        return image.pixels.repeat(3, axis=0)
    if (found, channels) == (3, 1) and not image.planes:
        return np.tensordot(LUMA.astype(np.float32), image.pixels, 1)[None]
    if image.is_stack:
        raise ValueError(
            f"{image.name}: is a stack of {found} planes in {image.planes}, but {others} have {channels} channel(s); "
            f"{STACK_ADVICE}"
        )
    advice = f"; if they are depth or time, {STACK_ADVICE}" * (found > max(channels, 4))
    raise ValueError(f"{image.name}: has {found} channel(s), but {others} have {channels}{advice}")


def check_side(side: int) -> None:
    if not isinstance(side, int) or not MIN_SIDE <= side <= MAX_SIDE:
        raise ValueError(f"the size must be from {MIN_SIDE} to {MAX_SIDE} pixels, got {side}")
