"""Trace a prediction back to places in the image."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, map_coordinates
from torch import Tensor

from ..data.resize import source_position, square_position
from .network import Network
from .orientation import find_orientation

_PATH_STEPS = 8
# Widths of Gaussians, as shares of the image's side.
_START_BLUR = 1 / 8
_HEAT_BLUR = 1 / 14


@dataclass(frozen=True)
class Evidence:
    """What speaks for the predicted class in one image.

    `heat` (H, W) is positive where the image speaks for the class and negative where against. It peaks at column `x`
    and row `y`. Turning the image `angle` degrees counter-clockwise brings it to the pose that the model keeps for the
    class. `period` is 360, or 180 if a half turn more would do as well. Both are None if no angle stands out.
    """

    heat: np.ndarray
    x: float
    y: float
    angle: float | None
    period: int | None

    def on_image(self, height: int, width: int) -> "Evidence":
        """Evidence on a square, in the pixels of the `height` × `width` image that was fitted into that square."""
        side, longest = len(self.heat), max(height, width)
        if self.heat.shape == (height, width):
            return self
        rows, columns = (square_position(np.arange(length), side, length, longest) for length in (height, width))
        heat = map_coordinates(self.heat, np.meshgrid(rows, columns, indexing="ij"), order=1, mode="nearest")
        x, y = self.position(height, width)
        return replace(self, heat=heat, x=x, y=y)

    def position(self, height: int, width: int) -> tuple[float, float]:
        """The `x` and `y` of `on_image`, without the cost of its heat map."""
        x, y = (
            float(np.clip(source_position(value, len(self.heat), length, max(height, width)), 0, length - 1))
            for value, length in ((self.x, width), (self.y, height))
        )
        return x, y


@torch.no_grad()
def find_evidence(network: Network, image: Tensor) -> Evidence:
    """Share the predicted class's lead out among the pixels of (C, side, side), by integrated gradients.

    A feature's field spans most of the image, so the op's winning positions would place the evidence only roughly.
    """
    logits = network(image[None])[0]
    label = logits.argmax()
    lead = -logits.index_fill(0, label, -math.inf).softmax(0)  # over its rivals, by their probability
    lead[label] = 1
    side = image.shape[-1]
    # Against a blurred copy, shapes and textures count; against the plain background, brightness and colour too.
    blurred = torch.from_numpy(gaussian_filter(image.numpy(), side * _START_BLUR, axes=(1, 2)))
    starts = torch.stack([blurred, network.centre.expand_as(image)])
    steps = (torch.arange(_PATH_STEPS, dtype=image.dtype).view(-1, 1, 1, 1, 1) + 0.5) / _PATH_STEPS
    path = torch.lerp(starts, image, steps).requires_grad_()
    with torch.enable_grad():
        (slopes,) = torch.autograd.grad((network(path.flatten(0, 1)) @ lead).sum(), path)
    heat = gaussian_filter(
        (slopes.mean(0) * (image - starts)).mean(0).sum(0).numpy(), side * _HEAT_BLUR, mode="constant"
    )
    y, x = divmod(int(heat.argmax()), side)
    angle, period = find_orientation(network, image, int(label)) or (None, None)
    return Evidence(heat, float(x), float(y), angle, period)
