"""Read a TIFF by what it declares about its samples: colour space, alpha, no-data value and depth."""

import json

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from ..files import StrPath
from .picture import (
    ORIENTATION_TAG,
    Picture,
    UnusableError,
    finish,
    flatten,
    full_scale,
    make_picture,
    with_declared_bits,
)
from .pillow import read_with_pillow
from .tiff_layout import Layout, find_layout, written_by_tifffile

_COLOUR_SPACES = ("MINISWHITE", "MINISBLACK", "RGB", "PALETTE", "SEPARATED", "YCBCR")
_GDAL_TAGS = (33550, 33922, 34264, 34735, 42112, 42113)  # georeferencing, metadata and no-data
_NODATA_ROUNDING = 5e-6  # of a number that was printed to six digits


def read_tiff(path: StrPath) -> Picture:
    with _open(path) as tiff:
        layout = find_layout(tiff)
        page = layout.key
        space = _colour_space(page)
        interleaved_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
        if space == PHOTOMETRIC.YCBCR and (page.extrasamples or not interleaved_jpeg):  # which tifffile leaves as YCbCr
            layout.check()
            if page.is_subifd:
                raise UnusableError("YCbCr in a SubIFD is not supported; save it as grey or RGB")
            return read_with_pillow(path, page=page.index)
        nodata = _nodata(page)
        samples, alpha = _split_alpha(layout.read(nodata), layout)
        missing = [_nodata_pixels(samples, nodata, space), layout.masked(samples.shape)]
        if alpha is not None and _is_gdal(page):  # GDAL's alpha band says which pixels were measured
            missing, alpha = [*missing, alpha.samples == 0], None
        picture = _in_colour(samples, _union(missing), space, layout)
        if alpha is not None:
            picture = flatten(picture, alpha, premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples)
        return finish(picture, page.tags.valueof(ORIENTATION_TAG))._replace(planes=layout.stacked_along)


def tiff_shape(path: StrPath) -> tuple[int, ...]:
    with _open(path) as tiff:
        return find_layout(tiff).shape


def _open(path: StrPath) -> tifffile.TiffFile:
    # These three kinds of series would open the other files of a set.
    return tifffile.TiffFile(path, is_ome=False, is_mmstack=False, is_ndtiff=False)


def _colour_space(page: tifffile.TiffPage) -> int:
    if "PhotometricInterpretation" not in page.tags and page.photometric == 0 and page.bitspersample != 1:
        return PHOTOMETRIC.MINISBLACK  # tifffile's default suits only a fax
    name = getattr(page.photometric, "name", page.photometric)
    if page.photometric not in [PHOTOMETRIC[known] for known in _COLOUR_SPACES]:
        raise UnusableError(f"the colour space {name} is not supported; save it as grey or RGB")
    return page.photometric


def _bits(page: tifffile.TiffPage) -> int | None:
    return page.bitspersample if isinstance(page.bitspersample, int) else None


def _is_gdal(page: tifffile.TiffPage) -> bool:
    return any(code in page.tags for code in _GDAL_TAGS)


def _nodata(page: tifffile.TiffPage) -> float | None:
    """The declared no-data value as the samples' type holds it, or None if no sample can have it."""
    try:
        value = float(str(page.tags.valueof("GDAL_NODATA")).replace(",", "."))
    except ValueError:
        return None
    with np.errstate(all="ignore"):
        stored = np.array(value).astype(page.dtype)
    return stored.item() if stored.dtype.kind == "f" or stored.item() == value else None


def _nodata_pixels(samples: np.ndarray, nodata: float | None, space: int) -> np.ndarray | None:
    if nodata is None or not np.isfinite(nodata):  # NaN and infinities are missing in any file
        return None
    if samples.dtype.kind == "f":
        slack = abs(nodata) * _NODATA_ROUNDING
        with np.errstate(over="ignore"):
            found = (samples >= nodata - slack) & (samples <= nodata + slack)
    else:
        found = samples == nodata
    in_every_band = np.logical_and.reduce(found)
    if samples.dtype == np.uint8 and space in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED):
        return in_every_band  # 8-bit colour has no value to spare: pure red has two bands of 0 and one of 255
    if nodata == 0:  # a band of flags may well be zero throughout
        found[found.all(axis=(1, 2))] = in_every_band
    return found


def _union(masks: list[np.ndarray | None]) -> np.ndarray | None:
    union = None
    for mask in masks:
        if mask is not None:
            union = mask if union is None else union | mask
    return union


def _split_alpha(samples: np.ndarray, layout: Layout) -> tuple[np.ndarray, Picture | None]:
    """Take out the alpha channel, unless it is a measured band that its writer marked as alpha by default."""
    page, extras = layout.key, layout.key.extrasamples
    marked = [place for place, kind in enumerate(extras) if kind in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)]
    if not marked or len(samples) != page.samplesperpixel or len(samples) <= len(extras):
        return samples, None
    index = len(samples) - len(extras) + marked[-1]
    band = samples[index : index + 1]
    opaque = full_scale(samples.dtype, _bits(page)) or (255 if _is_gdal(page) and band.max() > 1 else 1)
    opaque_count = np.count_nonzero(band == opaque)
    mostly_opaque = 2 * opaque_count >= np.count_nonzero(band)  # of the pixels that show at all
    if layout.kind in ("shaped", "ome"):  # an array's or a microscope's channels
        is_alpha = len(extras) == 1 and opaque_count == band.size
    elif _is_gdal(page):
        is_alpha = mostly_opaque
    elif len(extras) > 1:  # blending would spoil the other bands
        is_alpha = False
    elif extras[0] == EXTRASAMPLE.UNASSALPHA and _marks_any_fourth_band(page):
        is_alpha = mostly_opaque
    else:  # as declared, but 12 bits in 16 and counts in floats are no opacities
        is_alpha = samples.itemsize == 1 or band.max() == opaque
    if not is_alpha:
        return samples, None
    return samples[:-1] if index == len(samples) - 1 else np.delete(samples, index, 0), make_picture(band, _bits(page))


def _marks_any_fourth_band(page: tifffile.TiffPage) -> bool:
    """tifffile and GDAL do. GDAL does not sign its files, but unlike Pillow it states the default sample format."""
    return written_by_tifffile(page) or (not page.software and "SampleFormat" in page.tags)


def _in_colour(samples: np.ndarray, missing: np.ndarray | None, space: int, layout: Layout) -> Picture:
    """Grey, RGB or measured channels, in which a higher value is brighter."""
    page = layout.key
    if space == PHOTOMETRIC.PALETTE and page.colormap is not None:
        if len(samples) == 1:
            # Writers fill the low byte of an 8-bit palette in different ways, so it is dropped.
            palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
            indices = samples[0].view(np.uint8) if samples.dtype == bool else samples[0]
            return make_picture(palette.astype(np.uint8)[:, indices], missing=missing)
        # The palette of a stack of channels only tints them for display.
        if layout.kind == "generic" and (page.colormap[:, 1:] < page.colormap[:, :-1]).any():
            raise UnusableError("holds several images in palette colours; save each in a file of its own")
    picture = make_picture(samples, _bits(page), missing)
    if space == PHOTOMETRIC.MINISWHITE:
        if not picture.full and not 0 <= picture.samples.min() <= picture.samples.max() <= 1:
            raise UnusableError("declares that zero is white, but no value as black; save it with zero as black")
        return picture.with_pixels(1 - picture.pixels)
    if space == PHOTOMETRIC.SEPARATED and len(samples) >= 4 and page.tags.valueof("InkSet", 1) == 1:
        inks = picture.pixels
        return picture.with_pixels(np.concatenate([(1 - inks[:3]) * (1 - inks[3]), inks[4:]]))
    return with_declared_bits(picture, min(filter(None, (layout.ome_bits, _camera_bits(page))), default=None))


def _camera_bits(page: tifffile.TiffPage) -> int | None:
    """The depth that Micro-Manager, MetaMorph or the MaxSampleValue tag gives."""
    tiff = page.parent
    try:
        if tiff.is_micromanager:
            plane = tiff.pages.first.tags.valueof("MicroManagerMetadata")
            return int(plane.get("BitDepth") or (tiff.micromanager_metadata or {})["Summary"]["BitDepth"])
        if tiff.is_stk:
            properties = {entry["name"]: entry["value"] for entry in (tiff.stk_metadata or {})["PlaneProperty"]}
            return int(properties["Camera Bit Depth"])
        if tiff.is_metaseries:
            return int((tiff.metaseries_metadata or {})["PlaneInfo"]["Camera Bit Depth"])
        if info := (tiff.imagej_metadata or {}).get("Info"):  # where Micro-Manager saves one file for each plane
            return int(json.loads(info)["BitDepth"])
        largest = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    except Exception:  # a vendor's metadata is absent or malformed in many ways, none of which harms the pixels
        return None
    # Some writers put the brightest pixel there, which says nothing about the scale.
    return largest.bit_length() if largest >= 255 and largest & (largest + 1) == 0 else None
