"""Read the first image of a FITS file, the way round that it is on the sky."""

import math
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..files import StrPath
from .picture import (
    MAX_CHANNELS,
    STACK_ADVICE,
    Picture,
    UnusableError,
    check_size,
    finish,
    make_picture,
    unnamed_planes,
)

_CUBE_AXIS = re.compile(r"FREQ|VELO|VRAD|VOPT|FELO|WAVE|AWAV|WAVN|ENER|ZOPT|LAMBDA|TIME|UTC|TAI|MJD|DEPTH")
_LONGITUDE, _LATITUDE = re.compile(r"RA--|[GES]LON"), re.compile(r"DEC-|[GES]LAT")
_FILTERS = threading.Lock()  # all threads share the filters of warnings


def read_fits(path: StrPath) -> Picture:
    with _first_image(path) as unit:
        shape, header = _shape(unit), unit.header.copy()  # astropy drops the scaling from it once that is applied
        samples = unit.data.reshape(shape)
    samples = samples.astype(samples.dtype.newbyteorder("="), copy=False)
    # astropy turns BLANK into NaN, but for the integers that BZERO makes unsigned.
    blank = header.get("BLANK") if samples.dtype.kind in "iu" else None
    missing = samples == blank + int(header.get("BZERO", 0)) if isinstance(blank, int) else None
    picture = finish(make_picture(samples, missing=missing))
    if shape[0] > 1:
        unnamed = None if header.get("CTYPE3") else unnamed_planes(shape[0])
        picture = picture._replace(planes=unnamed or "channels")
    return picture._replace(samples=picture.samples[:, ::-1], bottom_up=True) if _bottom_up(header) else picture


def fits_shape(path: StrPath) -> tuple[int, ...]:
    with _first_image(path) as unit:
        return _shape(unit)


@contextmanager
def _first_image(path: StrPath) -> Iterator[Any]:
    try:
        from astropy.io import fits
    except ImportError:
        raise UnusableError("reading FITS needs astropy: pip install astropy") from None
    with _FILTERS, warnings.catch_warnings(), open(path, "rb") as file:
        # Its remarks on header cards name no file, and a cut file fails when its pixels are read.
        warnings.filterwarnings("ignore", module="astropy")
        units = fits.open(file, memmap=False)
        images = (unit for unit in units if unit.is_image and len(unit.shape) >= 2 and all(unit.shape))
        if (unit := next(images, None)) is None:
            raise UnusableError("holds no image; if it is a catalogue, save it as CSV")
        yield unit


def _shape(unit: Any) -> tuple[int, ...]:
    """Radio images have axes of length 1 for frequency and polarisation."""
    *outer, height, width = unit.shape
    axes = [str(unit.header.get(f"CTYPE{len(unit.shape) - i}", "")) for i, length in enumerate(outer) if length > 1]
    planes = math.prod(outer)
    if len(axes) > 1 or (axes and _CUBE_AXIS.match(axes[0].upper())) or planes > MAX_CHANNELS:
        along = " × ".join(filter(None, axes)) or "depth or time"
        raise UnusableError(f"is a cube of {planes:,} planes along {along}; {STACK_ADVICE}")
    check_size(planes, height, width)
    return planes, height, width


def _bottom_up(header: Any) -> bool:
    """Viewers draw the first row at the bottom. Where that shows the sky mirrored, the other order shows it truly."""
    first, second = (str(header.get(f"CTYPE{axis}", "")) for axis in (1, 2))
    usual, swapped = (_LONGITUDE.match(a) and _LATITUDE.match(b) for a, b in ((first, second), (second, first)))
    if (usual or swapped) and (determinant := _determinant(header)):
        return (determinant < 0) == bool(usual)  # longitude grows to the left of north
    return str(header.get("ROWORDER", "")).upper() != "TOP-DOWN"


def _determinant(header: Any) -> float:
    """Of the linear part of the map from pixels to the sky, or 0 if the header has none."""
    if any(f"CD{i}_{j}" in header for i in (1, 2) for j in (1, 2)):
        return np.linalg.det([[float(header.get(f"CD{i}_{j}", 0)) for j in (1, 2)] for i in (1, 2)])
    if "CDELT1" not in header and "PC1_1" not in header:
        return 0
    matrix = [[float(header.get(f"PC{i}_{j}", i == j)) for j in (1, 2)] for i in (1, 2)]
    return np.linalg.det(matrix) * float(header.get("CDELT1", 1)) * float(header.get("CDELT2", 1))
