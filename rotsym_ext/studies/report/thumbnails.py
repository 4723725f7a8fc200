"""Small pictures of a set's images, and the choice of those worth showing."""

import io
from collections import Counter

import numpy as np
from PIL import Image

from ...learn.evaluation.results import Answers

_MIN_SHOWN, _MAX_SHOWN = 14, 49  # a wide page has rows of seven
_SIDE = 128
_MAX_LOSSLESS_SIDE = 40
_CONTEXT = 1.25  # times the network's crop is shown
_CLIPPED = 0.1  # per cent of the pixels, at each end


def most_doubtful(answers: Answers) -> list[int]:
    """Worst first: the labels that lost to another class, or at least a few."""
    doubt = answers.doubt
    return np.argsort(-doubt, kind="stable")[: np.clip((doubt > 0.5).sum(), _MIN_SHOWN, _MAX_SHOWN)].tolist()


def typical_mistakes(answers: Answers) -> list[int]:
    """A random sample of the wrong answers, by their pair of classes, the commonest first."""
    wrong = np.flatnonzero(answers.wrong & answers.counted).tolist()
    pairs = dict(zip(wrong, zip(answers.targets[wrong], answers.predicted[wrong], strict=True), strict=True))
    counts, sample = Counter(pairs.values()), np.random.default_rng(0).permutation(wrong)[:_MAX_SHOWN].tolist()
    return sorted(sample, key=lambda index: (-counts[pairs[index]], pairs[index]))


def thumbnail(image: np.ndarray, white: float | None, crop: float) -> tuple[str, bytes]:
    """The media type and file of the middle of (C, H, W), with up to three channels.

    `white` is the value of full brightness in a photograph. Without it, each channel is stretched so that it shows.
    """
    top, left = (int(length * max(1 - _CONTEXT * crop, 0) / 2) for length in image.shape[1:])
    pixels = image[:3, top : image.shape[1] - top, left : image.shape[2] - left].astype(np.float64)
    if white is None:
        low, high = np.percentile(pixels, [_CLIPPED, 100 - _CLIPPED], axis=(1, 2), keepdims=True)
        high = np.where(high > low, high, pixels.max(axis=(1, 2), keepdims=True))  # a speck on a plain ground
        pixels = (pixels - low) / np.where(high > low, high - low, 1)
    else:
        pixels /= white
    colours = np.resize(pixels.clip(0, 1), (3, *pixels.shape[1:]))  # two channels become magenta and green
    picture, file = Image.fromarray(np.rint(255 * colours).astype(np.uint8).transpose(1, 2, 0)), io.BytesIO()
    picture.thumbnail((_SIDE, _SIDE))
    if max(picture.size) <= _MAX_LOSSLESS_SIDE:
        picture.save(file, "png")
        return "image/png", file.getvalue()
    picture.save(file, "jpeg", quality=85, optimize=True)
    return "image/jpeg", file.getvalue()
