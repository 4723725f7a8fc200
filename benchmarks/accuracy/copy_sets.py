"""Real sets of images, and the copies of them that users make, as files would give them."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from rotsym_ext.data import make_squares, read_mnist
from rotsym_ext.data.resize import fit_square

Edit = Callable[[Image.Image, np.random.Generator], Image.Image]
Resampling = Image.Resampling


def originals(data: Path, name: str, count: int) -> tuple[list[Image.Image], np.ndarray]:
    """Up to `count` pictures of a set, in a fixed random order, and their labels."""
    if name == "squares":
        images, labels = (tensor.numpy() for tensor in make_squares(count, 32))
        return [Image.fromarray((image[0] * 255).astype(np.uint8)) for image in images], labels
    if name in ("mnist", "ones"):
        images, labels = (tensor.numpy() for tensor in read_mnist(data / "mnist"))
        rows = np.flatnonzero((labels == 1) | (name == "mnist"))[:count]
        return [Image.fromarray(image[0]) for image in images[rows]], labels[rows]
    paths = sorted((data / name).glob("*/*.jp*g"))
    paths = [paths[row] for row in np.random.default_rng(0).permutation(len(paths))[:count]]
    return [Image.open(io.BytesIO(path.read_bytes())) for path in paths], np.array([path.parent.name for path in paths])


def as_array(pictures: list[Image.Image], side: int) -> np.ndarray:
    """(n, C, side, side), as `load_labelled` gives."""
    return np.array([fit_square(np.atleast_3d(picture).transpose(2, 0, 1), side) / 255 for picture in pictures], "f")


def jpeg(quality: int) -> Edit:
    def edit(picture: Image.Image, _: np.random.Generator) -> Image.Image:
        picture.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file)

    return edit


def turn(fill: str, expand: bool = False, resample: Resampling = Resampling.BILINEAR) -> Edit:
    return lambda picture, rng: picture.rotate(rng.uniform(0, 360), resample, expand, fillcolor=fill)


def rescale(factor: float) -> Edit:
    return lambda picture, _: ImageOps.scale(picture, factor)


def chain(*edits: Edit) -> Edit:
    def edit(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
        for each in edits:
            picture = each(picture, rng)
        return picture

    return edit


def quarter(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    return picture.transpose(Image.Transpose(rng.integers(7)))


def reflected(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    pixels, pad = np.asarray(picture), max(picture.size) // 4
    padded = Image.fromarray(np.pad(pixels, [(pad, pad), (pad, pad), (0, 0)][: pixels.ndim], "reflect"))
    return ImageOps.crop(turn("black")(padded, rng), pad)


def off_centre(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    """About the centre of the pixel (width / 2, height / 2), as the usual OpenCV recipe turns."""
    centre = (picture.width / 2 + 0.5, picture.height / 2 + 0.5)
    return picture.rotate(rng.uniform(0, 360), Resampling.BILINEAR, center=centre)


def brightness(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageEnhance.Brightness(picture).enhance(rng.uniform(0.6, 1.1))


EDITS: dict[str, Edit] = {
    "quarter turn or mirror": quarter,
    "JPEG 90": jpeg(90),
    "JPEG 75": jpeg(75),
    "JPEG 50": jpeg(50),
    "half size": rescale(0.5),
    "1.5 times the size": rescale(1.5),
    "brightness": brightness,
    "any angle, black corners": turn("black"),
    "white corners, nearest pixel": turn("white", resample=Resampling.NEAREST),
    "reflected corners": reflected,
    "about an off-centre pixel": off_centre,
    "expanded, black corners": turn("black", expand=True),
    "expanded, white corners": turn("white", expand=True),
    "mirrored, turned, 0.8 times, JPEG 85": chain(quarter, turn("black"), rescale(0.8), jpeg(85)),
}
SIDES = {"blood": 64, "galaxies": 64, "rice": 64, "eurosat": 64, "mnist": 28, "ones": 28, "squares": 32}
