"""Read one image file, whatever its encoding, as channels at their full depth."""

import logging
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from ..files import StrPath
from .formats import HEADER_BYTES, SUFFIXES, TIFF_SIGNATURES, UNSUPPORTED_SUFFIXES, unsupported_format
from .missing import fits_float32
from .picture import MAX_CHANNELS, MAX_PIXELS, Picture, UnusableError, channels_first, check_size, finish, make_picture
from .pillow import read_with_pillow

__all__ = [
    "MAX_CHANNELS",
    "SUFFIXES",
    "UNSUPPORTED_SUFFIXES",
    "Picture",
    "channels_first",
    "fits_float32",
    "from_array",
    "read_image",
]

# The decoders log remarks on metadata, which would reach the terminal with no file's name. What matters is raised.
_reading = ContextVar("reading", default=False)
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addFilter(lambda _: not _reading.get())


def read_image(path: StrPath) -> Picture:
    """Read an image upright, at its full depth. Raises ValueError, naming the file, if it cannot be used."""
    with open(path, "rb") as file:
        header = file.read(HEADER_BYTES)
    token = _reading.set(True)
    try:
        if header.startswith(TIFF_SIGNATURES):
            from .tiff import read_tiff  # importing tifffile takes as long as reading hundreds of small files

            return read_tiff(path)
        return read_with_pillow(path, header)
    except Exception as error:  # each decoder has its own exception types
        raise ValueError(f"{path}: {_cause(error, unsupported_format(header, Path(path).suffix))}") from error
    finally:
        _reading.reset(token)


def from_array(array: np.ndarray, name: str) -> Picture:
    """Treat an (H, W), (C, H, W) or (H, W, C) array as `read_image` treats a file's samples."""
    try:
        array = channels_first(array)
        check_size(*array.shape)
        return finish(make_picture(array))
    except UnusableError as error:
        raise ValueError(f"{name}: {error}") from None


def _cause(error: Exception, other_format: str | None) -> str:
    if other_format:
        return f"{other_format} files are not supported; export the image as TIFF or PNG"
    if isinstance(error, UnusableError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"the image is past the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return "damaged, or not a PNG, JPEG, TIFF, BMP, WebP, GIF or PGM image"
    return f"the image is damaged ({error})"
