"""A network for the op, given by its shapes, with random weights and images."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..nn import RotateConvMax
from ..ops.checks import split_inputs


class ScoreMaps(nn.Module):
    """A layer's dense maps as a module's output."""

    def __init__(self, layer: RotateConvMax) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, images: Tensor) -> Tensor:
        return self.layer.score_maps(images)


@dataclass(frozen=True)
class Workload:
    """`options` are keywords of `rotate_conv_max`. A `dense` workload computes `score_maps` instead."""

    images: tuple[int, int, int, int]
    channels: tuple[int, ...]
    kernels: tuple[int, ...]
    heads: int
    options: dict[str, Any] = field(default_factory=dict)
    input_gradient: bool = False
    dense: bool = False

    def shapes(self, scale: int = 1) -> list[tuple[int, ...]]:
        """Of the images, weights, biases and readout, for `scale` times the batch."""
        groups, widths = self.options.get("groups", 1), (self.images[1], *self.channels)
        weights = [(groups * o, i, k, k) for i, o, k in zip(widths, self.channels, self.kernels, strict=False)]
        biases, readout = [shape[:1] for shape in weights], (groups * self.heads, widths[-1])
        return [(self.images[0] * scale, *self.images[1:]), *weights, *biases, readout]

    def inputs(self, device: str | torch.device, scale: int = 1) -> list[Tensor]:
        """Random tensors of those shapes, scaled so that about half of the ReLUs are live."""
        generator = torch.Generator().manual_seed(0)
        images, weights, biases, readout = split_inputs(self.shapes(scale))
        tensors = [
            torch.randn(images, generator=generator),
            *(torch.randn(shape, generator=generator) * (2 / shape[1]) ** 0.5 / shape[2] for shape in weights),
            *(torch.rand(shape, generator=generator) * 0.1 for shape in biases),
            torch.randn(readout, generator=generator) / readout[1] ** 0.5,
        ]
        tensors[-1][:, 0].abs_()  # with negative weights only, a head's maximum would be a plateau of zeros
        return [x.to(device).requires_grad_(i > 0 or self.input_gradient) for i, x in enumerate(tensors)]

    def build(self, device: str | torch.device, scale: int = 1) -> tuple[nn.Module, Tensor]:
        """The same tensors, as a module and its images."""
        images, weights, biases, readout = split_inputs(self.inputs(device, scale))
        sizes = self.images[1], self.channels, self.kernels, self.heads
        layer = RotateConvMax(*sizes, **self.options, generator=torch.Generator(), device=device)
        targets = (*layer.weights, *layer.biases, layer.readout)
        for target, source in zip(targets, (*weights, *biases, readout), strict=True):
            target.detach().copy_(source.detach())
        return ScoreMaps(layer) if self.dense else layer, images
