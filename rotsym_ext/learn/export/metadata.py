"""What an exported model tells a program that has never heard of this package."""

import json
from typing import Any

from ...data.preprocessing import Preprocessing
from ..description import describe_model, describe_values
from ..image_model import ImageModel

INPUT, OUTPUT = "images", "probabilities"
DESCRIPTION = (
    f"A rotation-invariant image classifier. '{INPUT}' is float32 (batch, channels, side, side), made as the "
    f"metadata's 'preprocessing' says. '{OUTPUT}' is (batch, classes), in the order of its 'labels'; they are "
    "nearly equal for an image unlike the training images."
)
_STEPS = [
    "Read the image upright, at its full bit depth, as (channels, height, width). Colours are in the order R, G, B, "
    "and channels from separate files in the order of channel_names. A FITS image has its first row at the bottom, "
    "unless that would mirror the sky.",
    "For an object in a larger field, cut the square of whole pixels that is nearest to its size and centre. Without a "
    "size, take usual_size.",
    "Divide the values by divide_by. They must be stored as the training images were: see trained_on.",
    "Take a square about the image's centre. With L the image's longer side, the square is L pixels long or, if "
    "full_size is not null, L / min(L / full_size, 1) ** size_power.",
    "Resize the square to side by side, by bilinear interpolation with antialiasing: a triangle filter whose radius is "
    "one pixel of the coarser grid, as in Pillow's BILINEAR.",
    "Where the square reaches past the image, it holds each channel's median over the image's first and last rows and "
    "columns. If full_size is not null, the image's edge is continued, and fades linearly to that median over "
    "max(side / 16, 2) pixels of the result.",
    "For a model of 3 channels, repeat a grey image. For one of 1, take 0.299 R + 0.587 G + 0.114 B of a colour image.",
]


def metadata(model: ImageModel) -> dict[str, str]:
    """Each value is JSON."""
    entries = {
        "labels": model.classifier.classes_.tolist(),
        "preprocessing": describe_preprocessing(model.preprocessing),
        "model": describe_model(model),
    }
    return {name: json.dumps(value) for name, value in entries.items()}


def describe_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    values = preprocessing.values
    return {
        "channels": preprocessing.channels,
        "side": preprocessing.side,
        "channel_names": preprocessing.channel_names,
        "usual_size": preprocessing.usual,
        "full_size": preprocessing.full_size,
        "size_power": preprocessing.size_power,
        "divide_by": round(1 / values.encoding.step, 6),
        "trained_on": describe_values(values),
        "steps": _STEPS,
    }
