"""Networks as people write them, with no thought of rotation."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers import ResNetConfig, ResNetForImageClassification


def block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def stock_cnn(classes: int = 10, pool: type[nn.Module] = nn.AdaptiveAvgPool2d) -> nn.Sequential:
    blocks = [nn.Sequential(*block(*widths), nn.MaxPool2d(2)) for widths in pairwise((3, 16, 32, 64))]
    return nn.Sequential(*blocks, pool(1), nn.Flatten(), nn.Linear(64, classes))


def filters() -> nn.Sequential:
    layers = [(nn.Conv2d(*widths, 3, padding=1), nn.ReLU(inplace=True)) for widths in pairwise((1, 16, 16, 16, 16))]
    return nn.Sequential(*(part for layer in layers for part in layer))


def perceptron() -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 64), nn.GELU(), nn.Linear(64, 10))


class ResNet18(nn.Module):
    def __init__(self, outputs: int = 1) -> None:
        super().__init__()
        sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
        self.network = ResNetForImageClassification(ResNetConfig(**sizes, num_labels=outputs))

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).logits


class UNet(nn.Module):
    def __init__(self, channels: int = 3, widths: tuple[int, ...] = (12, 24, 48)) -> None:
        super().__init__()
        self.down = nn.ModuleList(block(*pair) for pair in pairwise((channels, *widths)))
        self.up = nn.ModuleList(block(wide + narrow, narrow) for wide, narrow in pairwise(widths[::-1]))
        self.last = nn.Conv2d(widths[0], channels, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.down[0](images)]
        for layer in self.down[1:]:
            skips.append(layer(nn.functional.max_pool2d(skips[-1], 2)))
        maps = skips.pop()
        for layer in self.up:
            maps = layer(torch.cat([nn.functional.interpolate(maps, scale_factor=2), skips.pop()], 1))
        return self.last(maps)
