"""A picture in memory, its limits, and the steps that every file format shares."""

from typing import NamedTuple

import numpy as np

from .missing import fill_missing, fits_float32

MAX_PIXELS = 80_000_000
MAX_LENGTH = 1_000_000  # of one side. Decoders pay for each row, however short
MAX_VALUES = 4 * MAX_PIXELS
MAX_CHANNELS = 64
LUMA = np.array([0.299, 0.587, 0.114])  # the weights of red, green and blue, as JPEG has them
STACK_ADVICE = "save one plane or a projection of it, such as the maximum, or each plane in a file of its own"
UNNAMED = "an unnamed axis"
_USUAL_CHANNELS = 4
_LEAST_SIDE = 8
ORIENTATION_TAG = 274
# Both black and white drawings on a transparent ground stay visible on mid grey.
_UNDER_TRANSPARENCY = 0.5
# EXIF orientation -> (mirror left to right first, counter-clockwise quarter turns)
_UPRIGHT = {2: (True, 0), 3: (False, 2), 4: (True, 2), 5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}


class UnusableError(Exception):
    """An image that is not damaged, but cannot be used. The caller adds its name."""


class Picture(NamedTuple):
    """Samples (C, H, W), and the value of full brightness if the file's type has one.

    The samples are in the file's own type, or in float32 on the same scale where missing pixels were filled.
    """

    samples: np.ndarray
    full: int | None
    declared: int | None = None  # the largest value that the file says its samples can take, if below `full`
    planes: str | None = None  # "depth", "time", "channels" or UNNAMED, where the planes are no colours
    bottom_up: bool = False  # the file counts its rows from the bottom of the picture

    @property
    def pixels(self) -> np.ndarray:
        """float32. Integers of up to 16 bits become fractions of `full`, so that every depth of one picture agrees."""
        return np.divide(self.samples, self.full or 1, dtype=np.float32)

    def with_pixels(self, pixels: np.ndarray) -> "Picture":
        return Picture(pixels, self.full and 1)


def channels_first(array: np.ndarray) -> np.ndarray:
    """View an image as (C, H, W). Of three axes, the last holds the channels if it is the shortest."""
    if array.ndim == 2:
        return array[None]
    first, second, last = array.shape
    if _LEAST_SIDE <= first == second < last <= MAX_CHANNELS:
        raise UnusableError(
            f"may hold {first} channels of {last}×{second} or {last} channels of {second}×{first}; "
            f"save it with its axes named, or as ({last}, {first}, {second}) or ({first}, {last}, {second})"
        )
    return array.transpose(2, 0, 1) if array.shape[2] < min(array.shape[:2]) else array


def unnamed_planes(count: int) -> str | None:
    """For planes of which a file says nothing: a few are channels, and more may as well be depth or time."""
    return UNNAMED if count > _USUAL_CHANNELS else None


def check_size(channels: int, height: int, width: int) -> None:
    if channels * height * width == 0:
        raise UnusableError("the image is empty")
    if height * width > MAX_PIXELS:
        raise UnusableError(f"{width}×{height} is past the limit of {MAX_PIXELS:,} pixels")
    if max(height, width) > MAX_LENGTH:
        raise UnusableError(f"{width}×{height} is past the limit of {MAX_LENGTH:,} pixels a side")
    if channels > MAX_CHANNELS:
        raise UnusableError(
            f"{channels} channels are past the limit of {MAX_CHANNELS}; if they are depth or time, {STACK_ADVICE}"
        )
    if channels * height * width > MAX_VALUES:
        raise UnusableError(f"{channels} channels of {width}×{height} are past the limit of {MAX_VALUES:,} values")


def full_scale(dtype: np.dtype, bits: int | None = None) -> int | None:
    """The value of full brightness, for integers of up to 16 bits."""
    if dtype.kind not in "buif":
        raise UnusableError(f"pixels of type {dtype} are not supported")
    if dtype.kind == "f" or dtype.itemsize > 2:
        return None
    return 1 if dtype.kind == "b" else 2 ** ((bits or 8 * dtype.itemsize) - (dtype.kind == "i")) - 1


def make_picture(samples: np.ndarray, bits: int | None = None, missing: np.ndarray | None = None) -> Picture:
    """Fill what is missing, and give the samples their scale."""
    full = full_scale(samples.dtype, bits)
    try:
        samples = fill_missing(samples, missing)
    except ValueError as error:
        raise UnusableError(error) from None
    if samples.itemsize > 4 and not fits_float32(samples):
        raise UnusableError("has values too large for float32")
    return Picture(samples, full)


def with_declared_bits(picture: Picture, bits: int | None) -> Picture:
    """Note the depth that a file declares, if that is less than its type's and the samples respect it."""
    if not (bits and picture.full and 0 < bits < picture.full.bit_length()):
        return picture
    respected = picture.samples.min() >= 0 and round(float(picture.samples.max())) < 2**bits
    return picture._replace(declared=2**bits - 1) if respected else picture


def flatten(colour: Picture, alpha: Picture, premultiplied: bool) -> Picture:
    """Lay a picture over mid grey."""
    if (alpha.samples == (alpha.full or 1)).all():
        return colour
    pixels, opacity = colour.pixels, alpha.pixels
    if not premultiplied:
        pixels *= opacity
    pixels += _UNDER_TRANSPARENCY * (1 - opacity)
    return colour.with_pixels(pixels)


def finish(picture: Picture, orientation: object = 1) -> Picture:
    """Turn a picture upright, and reduce grey that was saved as colour to one channel."""
    samples = picture.samples
    # One row settles most colour images.
    if len(samples) == 3 and all((part[1:] == part[0]).all() for part in (samples[:, samples.shape[1] // 2], samples)):
        samples = samples[:1]
    if isinstance(orientation, int) and orientation in _UPRIGHT:
        mirror, turns = _UPRIGHT[orientation]
        samples = np.rot90(samples[..., ::-1] if mirror else samples, turns, (1, 2))
    return picture._replace(samples=samples)
