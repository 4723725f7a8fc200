"""Notice a cut or damaged TIFF, where tifffile would log a remark and go on with zeros or defaults."""

import json
import math
import struct
from collections.abc import Iterable

import tifffile

from .picture import MAX_VALUES, UnusableError

MAX_PAGES = 1024  # room for 64 channels, each with a pyramid. tifffile groups pages in quadratic time
MAX_ARRAY_PAGES = 100_000  # tifffile stores an (H, W, C) array as H pages
# The tags that say what the samples are. Any other may be broken.
_NEEDED_TAGS = {254, 256, 257, 258, 259, 262, 266, 270, 273, 274, 277, 278, 279, 284, 317, 320, 322, 323, 324, 325}
_NEEDED_TAGS |= {338, 339, 347, 530, 33629, 42113}


def check_chain(tiff: tifffile.TiffFile) -> None:
    """The list of pages must end properly, and soon enough."""
    if not tiff.pages:
        raise OSError("it has no pages")
    if _has_page(tiff, MAX_PAGES):
        description = tiff.pages.first.shaped_description or ""
        rows = math.prod(json.loads(description)["shape"]) // tiff.pages.first.size if description[:1] == "{" else 0
        limit = min(max(rows, MAX_PAGES), MAX_ARRAY_PAGES)
        if _has_page(tiff, limit):
            raise UnusableError(f"is past the limit of {limit:,} pages; save each image in a file of its own")
    if _number_at(tiff, tiff.pages.next_page_offset or 0, tiff.tiff.offsetformat) != 0:
        raise OSError("part of the file is missing")


def check_tags(page: tifffile.TiffPage) -> None:
    """tifffile drops a tag that it cannot read, so compare its list with the file's."""
    tiff, layout = page.parent, page.parent.tiff
    count = _number_at(tiff, page.offset, layout.tagnoformat)
    if count == len(page.tags):
        return
    for index in range(count):
        code = _number_at(tiff, page.offset + layout.tagnosize + index * layout.tagsize, tiff.byteorder + "H")
        if code in _NEEDED_TAGS and code not in page.tags:
            raise OSError(f"its {tifffile.TIFF.TAGS[code]} tag cannot be read")


def check_segments(key: tifffile.TiffPage, pages: Iterable[tifffile.TiffPage | tifffile.TiffFrame | None]) -> None:
    """Every strip or tile of pages that are laid out as `key` must lie within the file, or be marked as sparse."""
    if key.dtype is None:
        raise UnusableError(f"samples of {key.bitspersample} bits in format {key.sampleformat} are not supported")
    if key.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(key.compression, "name", key.compression)
        raise UnusableError(f"the compression {name} is not supported; save it with LZW, Deflate or none")
    if math.prod(key.chunks) > MAX_VALUES:
        raise UnusableError(f"its tiles are past the limit of {MAX_VALUES:,} values")
    needed = 1 if key.is_contiguous else math.prod(key.chunked)
    for page in pages:
        segments = list(zip(page.dataoffsets, page.databytecounts, strict=False)) if page is not None else []
        if len(segments) < needed or max(map(sum, segments)) > key.parent.filehandle.size:
            raise OSError("part of the file is missing")
        if not key.is_mask and not any(offset and size for offset, size in segments):
            raise UnusableError("has a page with nothing but missing pixels: none of its strips or tiles was written")


def _has_page(tiff: tifffile.TiffFile, index: int) -> bool:
    """Unlike `len`, this stops on a chain of pages that loops."""
    return tiff.pages.get(index, tiff.pages.first) is not tiff.pages.first


def _number_at(tiff: tifffile.TiffFile, offset: int, layout: str) -> int:
    tiff.filehandle.seek(offset)
    return struct.unpack(layout, tiff.filehandle.read(struct.calcsize(layout)))[0]
