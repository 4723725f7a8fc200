"""Find the images that are copies of one another."""

import hashlib

import numpy as np


def find_copies(images: np.ndarray) -> np.ndarray:
    """One integer for each of `images` (n, C, H, W), equal for copies. They count up from 0 in order of appearance."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(_digest(image), len(numbers)) for image in images], dtype=np.intp)


def _digest(image: np.ndarray) -> bytes:
    """The same for an image's exact quarter turns and mirrors."""
    views = [
        view[:, ::down, ::right] for view in (image, image.swapaxes(1, 2)) for down in (1, -1) for right in (1, -1)
    ]
    first = min(views, key=lambda view: (view.shape, view[0].tobytes()))
    return hashlib.sha256(first.tobytes()).digest()
