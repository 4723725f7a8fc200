"""Find a file's own planes in its OME-XML.

tifffile's OME series joins the files of a set, puts zeros for absent ones, and allocates whatever sizes the XML
claims. Reading the TiffData elements here costs no more than the file is long.
"""

import math
from typing import NamedTuple
from xml.etree import ElementTree

import tifffile

from .picture import UnusableError

_SIDE_IMAGES = ("label image", "macro image", "thumbnail")  # as Bio-Formats names a slide's


class OmeImage(NamedTuple):
    """The part of an OME image that lies in one file."""

    pages: list[int]  # in the order of the planes
    axes: str  # those of Z, C and T along which the planes differ
    bits: int | None


def own_images(tiff: tifffile.TiffFile) -> list[OmeImage]:
    """The images with planes in this file. There are none if the XML is absent, broken, or not about these pages."""
    if not tiff.pages.first.is_ome:
        return []
    try:
        root = ElementTree.fromstring(tiff.pages.first.description)
        uuid = _own_uuid(root, tiff.filename)
        images = [
            _own_part(pixels, uuid, tiff)
            for image in root.iterfind("{*}Image")
            if image.get("Name", "").lower() not in _SIDE_IMAGES
            for pixels in image.iterfind("{*}Pixels")
        ]
    except (ElementTree.ParseError, KeyError, ValueError):
        return []
    return [image for image in images if image]


def _own_uuid(root: ElementTree.Element, filename: str) -> str | None:
    """Files get renamed, so the root's UUID counts before the name."""
    files = {(uuid.text or "").strip(): uuid.get("FileName", "") for uuid in root.iterfind(".//{*}TiffData/{*}UUID")}
    if root.get("UUID") in files:
        return root.get("UUID")
    alone = len(files) == 1 and all(len(block) for block in root.iterfind(".//{*}TiffData"))
    named = [uuid for uuid, name in files.items() if alone or name.lower() == filename.lower()]
    return named[0] if named else None


def _own_part(pixels: ElementTree.Element, own_uuid: str | None, tiff: tifffile.TiffFile) -> OmeImage | None:
    blocks = pixels.findall("{*}TiffData")
    own = [block for block in blocks if (uuid := block.findtext("{*}UUID")) is None or uuid.strip() == own_uuid]
    if not own:
        return None
    first = tiff.pages.get(min(int(own[0].get("IFD", 0)), len(tiff.pages) - 1)).aspage()
    size = int(pixels.attrib["SizeY"]), int(pixels.attrib["SizeX"])
    if first.is_reduced or size != (first.imagelength, first.imagewidth):  # a crop keeps its source's description
        return None
    sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in pixels.attrib["DimensionOrder"][2:]}  # fastest first
    sizes["C"] = max(sizes["C"] // first.samplesperpixel, 1)
    steps = {axis: math.prod(list(sizes.values())[:place]) for place, axis in enumerate(sizes)}
    total = math.prod(sizes.values())
    pages: dict[int, int] = {}  # plane -> page
    for block in own:
        plane = sum(int(block.get(f"First{axis}", 0)) * step for axis, step in steps.items())
        page = int(block.get("IFD", 0))
        count = int(block.get("PlaneCount", block.get("NumPlanes", 1 if "IFD" in block.attrib else len(tiff.pages))))
        count = min(count, total - plane)
        if max(page, len(pages)) + count > len(tiff.pages):
            raise OSError("its OME-XML lists pages that it does not have")
        pages.update((plane + offset, page + offset) for offset in range(count))
    if len(own) == len(blocks) and len(pages) < total:
        raise UnusableError(f"holds {len(pages)} of the {total} planes that its OME-XML declares; export it again")
    axes = "".join(axis for axis in sizes if len({plane // steps[axis] % sizes[axis] for plane in pages}) > 1)
    bits = pixels.get("SignificantBits", "")
    return OmeImage([pages[plane] for plane in sorted(pages)], axes, int(bits) if bits.isdigit() else None)
