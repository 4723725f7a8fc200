"""Read PNG, JPEG, BMP, GIF, WebP and Netpbm files."""

from pathlib import Path

import numpy as np
from PIL import Image

from ..files import StrPath
from .picture import (
    ORIENTATION_TAG,
    Picture,
    UnusableError,
    check_size,
    finish,
    flatten,
    make_picture,
    with_declared_bits,
)

_PNG_BIT_DEPTH = 24  # offset in the file
_PNG_CHUNKS = 8  # offset of the first
_STRIP_PIXELS = 2**18


def read_with_pillow(path: StrPath, header: bytes = b"", page: int = 0) -> Picture:
    """`header` is the start of the file, and `page` chooses among a TIFF's."""
    bits = None
    with _open(path) as image:
        if page:
            image.seek(page)
        check_size(1, image.height, image.width)
        # A phone's MPO is a JPEG with a preview.
        if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
            raise UnusableError("an animation, not a single image")
        if image.format == "PNG":
            with Image.open(path, formats=("PNG",)) as copy:
                copy.verify()  # decoding alone skips the checksums
        deep_png = image.format == "PNG" and header[_PNG_BIT_DEPTH] == 16
        if image.mode in ("I", "I;16") and not image.has_transparency_data:  # Pillow stretches a deep PGM to 16 bits
            samples = np.asarray(image).astype(np.uint16, copy=False)
        elif deep_png:  # Pillow would cut colour to 8 bits
            import imagecodecs

            samples = imagecodecs.png_decode(Path(path).read_bytes())
        elif image.has_transparency_data:
            samples = _samples(image, "RGBA")
        else:
            samples = _samples(image, image.mode if image.mode in ("L", "F") else "RGB")
        orientation = _orientation(image)
    samples = np.atleast_3d(samples).transpose(2, 0, 1)
    if len(samples) in (2, 4):
        picture = flatten(make_picture(samples[:-1]), make_picture(samples[-1:]), premultiplied=False)
    else:
        picture = make_picture(samples)
    if deep_png and picture.full != 1:
        bits = _unstretched_bits(path, picture.samples)
    return finish(with_declared_bits(picture, bits), orientation)


def pillow_shape(path: StrPath) -> tuple[int, ...]:
    with _open(path) as image:
        return 1 if Image.getmodebase(image.mode) == "L" else 3, image.height, image.width


def _open(path: StrPath) -> Image.Image:
    Image.preinit()  # the first five formats; to find any other, Pillow loads every plugin that it has
    return Image.open(path, formats=("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF"))


def _samples(image: Image.Image, mode: str) -> np.ndarray:
    """Pillow copies what it hands to NumPy twice, so a large image goes in strips that stay in the cache."""
    image.load()  # which turns a TIFF upright
    width, height = image.size
    if width * height <= _STRIP_PIXELS:
        return np.asarray(image if image.mode == mode else image.convert(mode))
    samples = np.empty((height, width, len(mode)), np.float32 if mode == "F" else np.uint8)
    rows = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height)))
        samples[top : top + rows] = np.atleast_3d(np.asarray(strip if strip.mode == mode else strip.convert(mode)))
    return samples


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ORIENTATION_TAG)
    except Exception:  # broken EXIF fails in many ways, none of which harms the pixels
        return None


def _unstretched_bits(path: StrPath, samples: np.ndarray) -> int | None:
    """The depth in a 16-bit PNG's sBIT chunk, which Pillow drops, if the writer left the samples in the low bits."""
    with open(path, "rb") as file:
        file.seek(_PNG_CHUNKS)
        while (chunk := file.read(8))[4:] not in (b"sBIT", b"IDAT", b""):
            file.seek(int.from_bytes(chunk[:4], "big") + 4, 1)  # its body and checksum
        bits = file.read(1)[0] if chunk[4:] == b"sBIT" else 16
    # A stretched picture that is dark enough to fit the declared range has 0 or 1 in the spare bits.
    return bits if 0 < bits < 16 and (samples % 2 ** (16 - bits)).max() > 1 else None
