"""Standard units for pixel values."""

import math

from torch import Tensor

_KNEE = 2.0  # in standard units; brighter pixels are compressed, as stars and specks need


def pixel_statistics(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's centre and scale, as (C, 1, 1), in a sample (N, C, H, W) of the training images."""
    # The median is the background where there is one, which then matches the layers' zero padding.
    centre = sample.transpose(0, 1).flatten(1).median(1).values[:, None, None]
    spreads = (sample.double() - centre).square().mean((2, 3)).sqrt()
    return centre, spreads.where(spreads > 0, math.nan).nanmedian(0).values.nan_to_num(1).float()[:, None, None]


def compress(images: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    """In standard units, and logarithmic far from the centre."""
    values = ((images - centre) / (_KNEE * scale)).clamp(-1e9, 1e9)
    # This is asinh, which torch does not vectorise.
    return _KNEE * (values.abs() + (values * values + 1).sqrt()).log() * values.sign()
