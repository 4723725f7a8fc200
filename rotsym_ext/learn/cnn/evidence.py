"""Trace a prediction back to places in the image."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, map_coordinates
from torch import Tensor

from ...data.resize import source_position, square_position
from .frames import zoom
from .network import Network
from .orientation import find_orientation

_PATH_STEPS = 8
# Widths of Gaussians, as shares of the crop's side.
_BASELINE_BLUR = 1 / 8
_HEAT_BLUR = 1 / 14
# Before calibration, label smoothing leaves a sure label about this many times as likely as all the others together.
_SURE_ODDS = 4
_LEAST_SPREAD = 0.1  # as a share of the features' mean spread, for those that hardly vary in training
_LEAST_DISTANCE = 0.1  # in spreads; a baseline nearer than this is the image itself, but for noise or rounding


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
        x, y = self.position(height, width, longest)
        return replace(self, heat=heat, x=x, y=y)

    def position(self, height: int, width: int, span: float) -> tuple[float, float]:
        """`x` and `y` in an image of that size, whose central box of side `span` the square shows."""
        x, y = (
            float(np.clip(source_position(value, len(self.heat), length, span), 0, length - 1))
            for value, length in ((self.x, width), (self.y, height))
        )
        return x, y


@torch.no_grad()
def find_evidence(network: Network, image: Tensor, label: int | None = None) -> Evidence:
    """Share the predicted class's lead out among the pixels of (C, side, side), by integrated gradients.

    A feature's field spans most of the image, so the op's winning positions would place the evidence only roughly.
    The linear expert helps to choose the class, but is not traced: its descriptors are logarithms of contrasts, so on
    the way from a smooth baseline they change most with the ground's noise.
    """
    side = image.shape[-1]
    label = int(network(image[None]).argmax()) if label is None else label
    shares = torch.stack([_integrate(network, image, baseline, label) for baseline in _baselines(network, image)])
    heat = gaussian_filter(shares.mean(0).cpu().numpy(), side * network.architecture.crop * _HEAT_BLUR, mode="constant")
    y, x = divmod(int(heat.argmax()), side)
    angle, period = find_orientation(network, image, label) or (None, None)
    return Evidence(heat, float(x), float(y), angle, period)


def _baselines(network: Network, image: Tensor) -> list[Tensor]:
    """Against a blurred copy, textures count; against the image's ground, objects; against the usual one, colour."""
    architecture = network.architecture
    width = image.shape[-1] * architecture.crop * _BASELINE_BLUR
    blurred = image.new_tensor(gaussian_filter(image.cpu().numpy(), width, axes=(1, 2)))
    ground = zoom(image, architecture.crop, architecture.usual_size).flatten(1).median(1).values[:, None, None]
    return [blurred, ground.expand_as(image), network.centre.expand_as(image)]


def _integrate(network: Network, image: Tensor, baseline: Tensor, label: int) -> Tensor:
    """(side, side): each pixel's share of the label's lead, gained on the straight path from `baseline` to `image`.

    A network must give even a blank some class, often that of its smallest or faintest objects. Such an object then
    adds nothing to the lead, or takes from it. But a baseline shows no class, so the label should trail there by as
    much as a sure label leads. Any excess over that goes to the pixels too, as far as each moves the network's features
    from the baseline's to the image's.
    """
    logits, features = network.convolve(torch.stack([baseline, image]))
    sure_lead = math.log(_SURE_ODDS * network.architecture.classes) * network.votes.sum()
    excess = (_lead(logits[0], label) + sure_lead).relu()
    spread = network.feature_spread.clamp(min=_LEAST_SPREAD * network.feature_spread.mean())
    change = (features[1] - features[0]) / spread
    progress = change / spread / (change @ change + _LEAST_DISTANCE**2)  # features @ this rises by 1 along the path
    steps = (torch.arange(_PATH_STEPS).to(image).view(-1, 1, 1, 1) + 0.5) / _PATH_STEPS
    path = torch.lerp(baseline, image, steps).requires_grad_()
    with torch.enable_grad():
        logits, features = network.convolve(path)
        (slopes,) = torch.autograd.grad((_lead(logits, label) + excess * (features @ progress)).sum(), path)
    return (slopes.mean(0) * (image - baseline)).sum(0)


def _lead(logits: Tensor, label: int) -> Tensor:
    """Over the mean of the other classes. Over the runner-up alone, an object that fits both would not count."""
    classes = logits.shape[-1]
    return (logits[..., label] - logits.mean(-1)) * classes / (classes - 1)
