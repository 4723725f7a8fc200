"""Read one image file, whatever its encoding, as channels at their full depth."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from ..files import StrPath
from .missing import fill_missing, fits_float32

if TYPE_CHECKING:
    import tifffile

SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".tif", ".tiff", ".webp")
UNSUPPORTED_SUFFIXES = (".avif", ".czi", ".dcm", ".fit", ".fits", ".heic", ".jp2", ".lif", ".nd2", ".pdf")
MAX_PIXELS = 80_000_000
MAX_VALUES = 4 * MAX_PIXELS
MAX_CHANNELS = 64
# Both black and white drawings on a transparent ground stay visible on mid grey.
_UNDER_TRANSPARENCY = 0.5

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH = 24  # offset in the file
_ORIENTATION_TAG = 274
_STRIP_PIXELS = 2**18
# EXIF orientation -> (mirror left to right first, counter-clockwise quarter turns)
_UPRIGHT = {2: (True, 0), 3: (False, 2), 4: (True, 2), 5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}


class Picture(NamedTuple):
    """Samples (C, H, W) in the file's own type, and the value of full brightness if that type has one."""

    samples: np.ndarray
    full: int | None
    declared: int | None = None  # the largest value that the file says its samples can take, if below the type's

    @property
    def pixels(self) -> np.ndarray:
        """float32. Integers of up to 16 bits become fractions of `full`, so that every depth of one picture agrees."""
        return np.divide(self.samples, self.full or 1, dtype=np.float32)

    def with_pixels(self, pixels: np.ndarray) -> "Picture":
        return Picture(pixels, self.full and 1)


def read_image(path: StrPath) -> Picture:
    """Read an image upright, at its full depth. Raises ValueError, naming the file, if it cannot be used."""
    with open(path, "rb") as file:
        header = file.read(32)
    try:
        with _strict():
            return _read_tiff(path) if header.startswith(_TIFF_SIGNATURES) else _read_with_pillow(path, header)
    except _UnusableError as error:
        raise ValueError(f"{path}: {error}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"{path}: the image is past the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError(f"{path}: damaged, or not a PNG, JPEG, TIFF, BMP, WebP, GIF or PGM image") from None
    except Exception as error:  # each decoder has its own exception types
        raise ValueError(f"{path}: the image is damaged ({error})") from error


def from_array(array: np.ndarray, name: str) -> Picture:
    """Treat an (H, W), (C, H, W) or (H, W, C) array as `read_image` treats a file's samples."""
    try:
        array = channels_first(array)
        _check_size(*array.shape)
        return _finish(_picture(array), orientation=1)
    except _UnusableError as error:
        raise ValueError(f"{name}: {error}") from None


def channels_first(array: np.ndarray) -> np.ndarray:
    """View an image as (C, H, W). Of three axes, the last holds the channels if it is the shortest."""
    if array.ndim == 2:
        return array[None]
    return array.transpose(2, 0, 1) if array.shape[2] < min(array.shape[:2]) else array


class _UnusableError(Exception):
    """An image that decodes but cannot be used."""


def _read_with_pillow(path: StrPath, header: bytes) -> Picture:
    Image.preinit()  # the first five formats; to find any other, Pillow loads every plugin that it has
    with Image.open(path, formats=("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF")) as image:
        _check_size(1, image.height, image.width)
        if image.format != "MPO" and getattr(image, "is_animated", False):  # a phone's MPO is a JPEG with a preview
            raise _UnusableError("an animation, not a single image")
        if image.format == "PNG":
            with Image.open(path, formats=("PNG",)) as copy:
                copy.verify()  # decoding alone skips the checksums
        if image.mode in ("I", "I;16") and not image.has_transparency_data:  # Pillow stretches a deep PGM to 16 bits
            samples = np.asarray(image).astype(np.uint16, copy=False)
        elif image.format == "PNG" and header[_PNG_BIT_DEPTH] == 16:  # Pillow would cut colour to 8 bits
            import imagecodecs

            samples = imagecodecs.png_decode(Path(path).read_bytes())
        elif image.has_transparency_data:
            samples = _pillow_samples(image, "RGBA")
        else:
            samples = _pillow_samples(image, image.mode if image.mode in ("L", "F") else "RGB")
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
    picture = _picture(np.atleast_3d(samples).transpose(2, 0, 1))
    if len(picture.samples) in (2, 4):
        picture = _flatten(picture, premultiplied=False)
    return _finish(picture, orientation)


def _pillow_samples(image: Image.Image, mode: str) -> np.ndarray:
    """Pillow copies what it hands to NumPy twice, so a large image goes in strips that stay in the cache."""
    width, height = image.size
    if width * height <= _STRIP_PIXELS:
        return np.asarray(image if image.mode == mode else image.convert(mode))
    samples = np.empty((height, width, len(mode)), np.float32 if mode == "F" else np.uint8)
    rows = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height)))
        samples[top : top + rows] = np.atleast_3d(np.asarray(strip if strip.mode == mode else strip.convert(mode)))
    return samples


def _note_complaint(record: logging.LogRecord) -> bool:
    complaints = _complaints.get()
    if complaints is not None:
        complaints.append(record.getMessage())
    return complaints is None


_complaints: ContextVar[list[str] | None] = ContextVar("complaints", default=None)
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addFilter(_note_complaint)


@contextmanager
def _strict() -> Iterator[None]:
    """tifffile only logs that part of a file is missing, and goes on with a guess. Make that an error.

    The decoders' other remarks are dropped.
    """
    complaints: list[str] = []
    token = _complaints.set(complaints)
    try:
        yield
    finally:
        _complaints.reset(token)
    if any(word in complaint for complaint in complaints for word in ("offset", "corrupt", "missing")):
        raise OSError("part of the file is missing")


def _read_tiff(path: StrPath) -> Picture:
    import tifffile  # only now, since that takes as long as reading hundreds of small files

    kinds = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(path) as tiff:
        page = tiff.series[0].keyframe
        if page.photometric == kinds.YCBCR:
            return _read_with_pillow(path, b"")
        if page.photometric not in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB, kinds.PALETTE, kinds.SEPARATED):
            raise _UnusableError("this TIFF's colour space is not supported; save it as grey or RGB")
        samples = _tiff_samples(tiff)
        if page.photometric == kinds.PALETTE and len(samples) == 1 and page.colormap is not None:
            # Writers fill the low byte of an 8-bit palette in different ways, so it is dropped.
            palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
            picture = _picture(palette.astype(np.uint8)[:, samples[0].astype(np.uint16)])
        else:
            picture = _picture(samples, page.bitspersample if isinstance(page.bitspersample, int) else None)
        if page.photometric == kinds.MINISWHITE and picture.full:
            picture = picture.with_pixels(1 - picture.pixels)
        if page.photometric == kinds.SEPARATED:
            inks = picture.pixels
            picture = picture.with_pixels(np.concatenate([(1 - inks[:3]) * (1 - inks[3]), inks[4:]]))
        alpha = tifffile.EXTRASAMPLE
        marked = len(page.extrasamples) == 1 and page.extrasamples[0] in (alpha.ASSOCALPHA, alpha.UNASSALPHA)
        # tifffile marks the last of any four channels as alpha, so in its files that may be a measurement.
        if marked and (not tiff.is_shaped or _opaque(picture)):
            picture = _flatten(picture, premultiplied=page.extrasamples[0] == alpha.ASSOCALPHA)
        return _finish(picture, page.tags.valueof(_ORIENTATION_TAG, 1))


def _tiff_samples(tiff: "tifffile.TiffFile") -> np.ndarray:
    """(C, H, W): the samples of one page, or a stack of grey pages."""
    first = tiff.series[0]
    parts = [part for part in tiff.series if part is first or not part.keyframe.is_reduced]
    shape = [length for length, axis in zip(first.shape, first.axes, strict=True) if length > 1 or axis in "YX"]
    if len(shape) + (len(parts) > 1) > 3 or any(part.shape != first.shape for part in parts):
        raise _UnusableError("holds several images; save each one, with its channels, in a file of its own")
    axes = first.axes.replace("Q", "") if len(shape) == 2 else first.axes
    # tifffile stores an (H, W, C) array that is not RGB as H pages, with an unnamed first axis.
    last = len(shape) == 3 and (axes[-1] != "X" or (axes[0] == "Q" and shape[2] < min(shape[:2])))
    channels, height, width = (shape[2], *shape[:2]) if last else (len(parts), *shape)[-3:]
    _check_size(channels, height, width)
    pages = [page for part in parts for page in part.pages if page is not None]
    ends = [start + size for page in pages for start, size in zip(page.dataoffsets, page.databytecounts, strict=False)]
    if max(ends, default=0) > tiff.filehandle.size:  # tifffile would put zeros in their place
        raise OSError("part of the file is missing")
    samples = np.stack([part.asarray(maxworkers=1) for part in parts]) if len(parts) > 1 else first.asarray()
    if last:
        return samples.reshape(shape).transpose(2, 0, 1)
    return samples.reshape(channels, height, width)


def _check_size(channels: int, height: int, width: int) -> None:
    if channels * height * width == 0:
        raise _UnusableError("the image is empty")
    if height * width > MAX_PIXELS:
        raise _UnusableError(f"{width}×{height} is past the limit of {MAX_PIXELS:,} pixels")
    if channels > MAX_CHANNELS:
        raise _UnusableError(f"{channels} channels are past the limit of {MAX_CHANNELS}")
    if channels * height * width > MAX_VALUES:
        raise _UnusableError(f"{channels} channels of {width}×{height} are past the limit of {MAX_VALUES:,} values")


def _picture(samples: np.ndarray, bits: int | None = None) -> Picture:
    kind = samples.dtype.kind
    if kind not in "buif":
        raise _UnusableError(f"pixels of type {samples.dtype} are not supported")
    if kind == "f" or samples.itemsize > 2:
        try:
            samples = fill_missing(samples)
        except ValueError as error:
            raise _UnusableError(error) from None
        if not fits_float32(samples):
            raise _UnusableError("has values too large for float32")
        return Picture(samples, None)
    return Picture(samples, 1 if kind == "b" else 2 ** ((bits or 8 * samples.itemsize) - (kind == "i")) - 1)


def _opaque(picture: Picture) -> bool:
    return bool((picture.samples[-1] == (picture.full or 1)).all())


def _flatten(picture: Picture, premultiplied: bool) -> Picture:
    if _opaque(picture):
        return Picture(picture.samples[:-1], picture.full)
    pixels = picture.pixels
    colour, alpha = pixels[:-1], pixels[-1]
    if not premultiplied:
        colour *= alpha
    colour += _UNDER_TRANSPARENCY * (1 - alpha)
    return picture.with_pixels(colour)


def _finish(picture: Picture, orientation: int) -> Picture:
    samples = picture.samples
    # Grey that was saved as colour. One row settles most colour images.
    if len(samples) == 3 and all((part[1:] == part[0]).all() for part in (samples[:, samples.shape[1] // 2], samples)):
        samples = samples[:1]
    if orientation in _UPRIGHT:
        mirror, turns = _UPRIGHT[orientation]
        samples = np.rot90(samples[..., ::-1] if mirror else samples, turns, (1, 2))
    return Picture(samples, picture.full)
