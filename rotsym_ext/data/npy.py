"""Read an image from a NumPy .npy file."""

import numpy as np

from ..files import StrPath
from .picture import (
    STACK_ADVICE,
    Picture,
    UnusableError,
    channels_first,
    check_size,
    finish,
    make_picture,
    unnamed_planes,
)

_LEAST_SIDE = 5  # narrower arrays are lists, such as of positions or boxes


def read_npy(path: StrPath) -> Picture:
    mapped = _mapped(path)
    picture = finish(make_picture(np.array(mapped, mapped.dtype.newbyteorder("="))))
    return picture._replace(planes=unnamed_planes(len(mapped)))


def npy_shape(path: StrPath) -> tuple[int, ...]:
    return _mapped(path).shape


def may_be_image(path: StrPath) -> bool:
    """False for the labels, coordinates and pickled results that programs leave beside images."""
    try:
        shape = _open(path).shape
    except UnusableError:
        return False
    except (ValueError, OSError):  # reading it reports the cause
        return True
    return len(shape) >= 2 and sorted(shape)[-2] >= _LEAST_SIDE


def _open(path: StrPath) -> np.ndarray:
    """Mapped, so that a limit is checked before any pixel is read."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        if "Python objects" in str(error):
            raise UnusableError("holds pickled Python objects, not an image") from None
        raise


def _mapped(path: StrPath) -> np.ndarray:
    array = _open(path)
    shape = array.shape
    if array.ndim > 3:
        array = array.squeeze()
    if array.ndim < 2:
        raise UnusableError("holds a list of numbers, not an image")
    if array.ndim > 3:
        raise UnusableError(
            f"is a stack of shape {shape}; {STACK_ADVICE}. If it is a set of images, save it as an .npz"
        )
    array = channels_first(array)
    check_size(*array.shape)
    return array
