"""The classifiers that ours is measured against: a steerable CNN and a plain CNN, trained alike."""

import math
import warnings
from collections.abc import Callable

import numpy as np
import torch
from augment import augment
from e2cnn import gspaces
from e2cnn import nn as enn
from torch import Tensor, nn

FIELDS = (4, 4, 8, 8, 16)
KERNEL_SIZES = (5, 5, 5, 5, 3)
HALVE_AFTER = (1, 3)
ORIENTATIONS = 8
BATCH_SIZE = 20

warnings.filterwarnings("ignore", message="indexing with dtype torch.uint8", module="e2cnn")


class SteerableCNN(nn.Module):
    """e2cnn on the group of eight rotations, with regular fields."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        space = gspaces.Rot2dOnR2(ORIENTATIONS)
        self.input_type = current = enn.FieldType(space, channels * [space.trivial_repr])
        layers = []
        for index, (fields, size) in enumerate(zip(FIELDS, KERNEL_SIZES, strict=True)):
            previous, current = current, enn.FieldType(space, fields * [space.regular_repr])
            layers += [
                enn.R2Conv(previous, current, size, padding=size // 2, bias=False),
                enn.InnerBatchNorm(current),
                enn.ReLU(current, inplace=True),
            ]
            if index in HALVE_AFTER:
                layers.append(enn.PointwiseAvgPoolAntialiased(current, sigma=0.66, stride=2))
        self.trunk = enn.SequentialModule(*layers, enn.GroupPooling(current))
        self.head = nn.Sequential(nn.BatchNorm1d(FIELDS[-1]), nn.Linear(FIELDS[-1], classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.trunk(enn.GeometricTensor(images, self.input_type)).tensor.mean((2, 3)))


def plain_cnn(channels: int, classes: int) -> nn.Module:
    """The steerable CNN's layers and widths with free weights, so that only augmentation teaches it rotation."""
    layers: list[nn.Module] = []
    for index, (fields, size) in enumerate(zip(FIELDS, KERNEL_SIZES, strict=True)):
        previous, channels = channels, fields * ORIENTATIONS
        layers += [nn.Conv2d(previous, channels, size, padding="same", bias=False), nn.BatchNorm2d(channels), nn.ReLU()]
        if index in HALVE_AFTER:
            layers.append(nn.AvgPool2d(2))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(channels), nn.Linear(channels, classes))
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


class Peer:
    """Trains a network with torch's stock AdamW and one-cycle schedule, sharing no code with the estimator."""

    def __init__(self, build: Callable[[int, int], nn.Module], epochs: int, flip: bool, seed: int, device: str) -> None:
        self.build, self.epochs, self.flip, self.seed, self.device = build, epochs, flip, seed, device

    def fit(self, images: np.ndarray, labels: np.ndarray) -> "Peer":
        torch.manual_seed(self.seed)
        self.mean, self.std = images.mean((0, 2, 3), keepdims=True), images.std((0, 2, 3), keepdims=True)
        inputs, targets = self._standardised(images), torch.from_numpy(labels).to(self.device)
        self.network = self.build(images.shape[1], int(labels.max()) + 1).to(self.device)
        optimiser = torch.optim.AdamW(self.network.parameters(), weight_decay=0.02)
        steps = self.epochs * math.ceil(len(inputs) / BATCH_SIZE)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
        for _ in range(self.epochs):
            for rows in torch.randperm(len(inputs), device=self.device).split(BATCH_SIZE):
                outputs = self.network(augment(inputs[rows], self.flip))
                optimiser.zero_grad()
                nn.functional.cross_entropy(outputs, targets[rows], label_smoothing=0.05).backward()
                optimiser.step()
                schedule.step()
        self.network.eval()
        return self

    @torch.no_grad()
    def predict_proba(self, images: np.ndarray) -> np.ndarray:
        batches = self._standardised(images).split(50)
        return torch.cat([self.network(batch).softmax(1) for batch in batches]).cpu().numpy()

    def _standardised(self, images: np.ndarray) -> Tensor:
        return torch.from_numpy((images - self.mean) / self.std).to(self.device)
