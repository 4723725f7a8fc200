"""Read one image file, whatever its encoding, as channels at their full depth."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from ..files import StrPath
from .fits import fits_shape, read_fits
from .formats import (
    FITS_SIGNATURE,
    HEADER_BYTES,
    NPY_SIGNATURE,
    SUFFIXES,
    TIFF_SIGNATURES,
    UNSUPPORTED_SUFFIXES,
    unsupported_format,
)
from .missing import fits_float32
from .npy import npy_shape, read_npy
from .picture import MAX_CHANNELS, MAX_PIXELS, Picture, UnusableError, channels_first, check_size, finish, make_picture
from .pillow import pillow_shape, read_with_pillow
from .sheets import TABLE_SUFFIXES

__all__ = [
    "MAX_CHANNELS",
    "SUFFIXES",
    "UNSUPPORTED_SUFFIXES",
    "Picture",
    "channels_first",
    "fits_float32",
    "from_array",
    "image_shape",
    "read_image",
]

# The decoders log remarks on metadata, which would reach the terminal with no file's name. What matters is raised.
_reading = ContextVar("reading", default=False)
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addFilter(lambda _: not _reading.get())


def read_image(path: StrPath) -> Picture:
    """Read an image upright, at its full depth. Raises ValueError, naming the file, if it cannot be used."""
    with _decoder(path) as (read, _):
        return read(path)


def image_shape(path: StrPath) -> tuple[int, ...]:
    """(C, H, W) from the header alone, so before alpha is dropped, grey is recognised or the picture is turned."""
    with _decoder(path) as (_, shape):
        return shape(path)


@contextmanager
def _decoder(path: StrPath) -> Iterator[tuple[Callable[[StrPath], Picture], Callable[[StrPath], tuple[int, ...]]]]:
    """The functions for the format that the file's content has."""
    with open(path, "rb") as file:
        header = file.read(HEADER_BYTES)
    token = _reading.set(True)
    try:
        if header.startswith(TIFF_SIGNATURES):
            from .tiff import read_tiff, tiff_shape  # importing tifffile takes as long as reading hundreds of files

            yield read_tiff, tiff_shape
        elif header.startswith(FITS_SIGNATURE) or os.fspath(path).lower().endswith(".fits.gz"):
            yield read_fits, fits_shape
        elif header.startswith(NPY_SIGNATURE):
            yield read_npy, npy_shape
        else:
            yield partial(read_with_pillow, header=header), pillow_shape
    except Exception as error:  # each decoder has its own exception types
        raise ValueError(f"{path}: {_cause(error, header, Path(path).suffix.lower())}") from error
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


def _cause(error: Exception, header: bytes, suffix: str) -> str:
    if suffix in (*TABLE_SUFFIXES, ".npz"):
        return "a table or a set of images, where one image is expected"
    if other_format := unsupported_format(header, suffix):
        return f"{other_format} files are not supported; export the image as TIFF or PNG"
    if isinstance(error, UnusableError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"the image is past the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return "damaged, or not a PNG, JPEG, TIFF, BMP, WebP, GIF, PGM, FITS or NumPy image"
    return f"the image is damaged ({error})"
