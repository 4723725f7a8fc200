"""What wrapping gains on real images, in error and in stability against the angle, beside the bare module.

Each FOLDER has one sub-folder of colour images per class. It needs microsoft/resnet-50, from the Hugging Face hub.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from transformers import AutoModel

import rotsym_ext as rs
from rotsym_ext.data.warp import rotations, warp

SIDE = 64
TRAINING, TEST, PROBED = 400, 500, 24
BATCH_SIZE = 20
NOISE = 0.1  # of the range from black to white
SPREAD = 0.25  # what pixels are divided by, near ImageNet's


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


class Result(NamedTuple):
    score: float
    quarter_turns: float
    other_angles: float


def read(folder: Path) -> tuple[Split, Split]:
    paths = sorted(folder.glob("*/*"))
    labels = torch.from_numpy(np.unique([path.parent.name for path in paths], return_inverse=True)[1])
    rows = np.random.default_rng(0).permutation(len(paths))[: TRAINING + TEST]
    pixels = np.array([Image.open(paths[row]).convert("RGB").resize((SIDE, SIDE)) for row in rows])
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.45).contiguous() / SPREAD
    return Split(images[:TRAINING], labels[rows[:TRAINING]]), Split(images[TRAINING:], labels[rows[TRAINING:]])


def train(module: nn.Module, loss: Callable[[Tensor], Tensor], epochs: int) -> nn.Module:
    """`loss` takes the rows of a batch."""
    optimiser = torch.optim.AdamW(module.to(memory_format=torch.channels_last).parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=epochs * TRAINING // BATCH_SIZE)
    for _ in range(epochs):
        for rows in torch.randperm(TRAINING).split(BATCH_SIZE):
            optimiser.zero_grad()
            loss(rows).backward()
            optimiser.step()
            schedule.step()
    return module.eval()


@torch.no_grad()
def run(module: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return torch.cat([module(batch) for batch in images.split(BATCH_SIZE)])


def variants(module: nn.Module, wrapper: type[nn.Module]) -> list[nn.Module]:
    return [module, wrapper(module, 4), wrapper(module, 8)]


def result(score: float, module: Callable[[Tensor], Tensor], images: Tensor, dense: bool = False) -> Result:
    """With the mean relative error at quarter turns and at the other multiples of 30°."""
    report = rs.measure_invariance(module, images[:PROBED], dense, angles=12)
    errors, square = np.array(report.errors[1:-1]), np.array(report.angles[1:-1]) % 90 == 0
    return Result(score, errors[square].mean(), errors[~square].mean())


def classified(module: Callable[[Tensor], Tensor], test: Split) -> Result:
    error = (run(module, test.images).argmax(1) != test.labels).float().mean().item()
    return result(100 * error, module, test.images)


def cnn(training: Split, test: Split, turns: bool = False) -> Iterator[Result]:
    module = models.stock_cnn(int(training.labels.max()) + 1)

    def loss(rows: Tensor) -> Tensor:
        images = training.images[rows]
        images = warp(images, rotations(2 * math.pi * torch.rand(len(rows)))) if turns else images
        return F.cross_entropy(module(images), training.labels[rows])

    return (classified(each, test) for each in variants(train(module, loss, 30), rs.nn.Invariant))


class Features(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = AutoModel.from_pretrained("microsoft/resnet-50").to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).pooler_output.flatten(1)


def resnet(training: Split, test: Split) -> Iterator[Result]:
    for features in variants(Features().eval(), rs.nn.Invariant):
        head = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
        head.fit(run(features, training.images), training.labels)
        yield classified(lambda x, f=features, head=head: torch.from_numpy(head.decision_function(f(x))), test)


def unet(training: Split, test: Split) -> Iterator[Result]:
    def noisy(images: Tensor) -> Tensor:
        return images + NOISE / SPREAD * torch.randn_like(images)

    module, inputs, clean = models.UNet(), noisy(test.images[:100]), test.images[:100]
    train(module, lambda rows: F.mse_loss(module(noisy(training.images[rows])), training.images[rows]), 10)
    for each in variants(module, rs.nn.Equivariant):
        decibels = -10 * math.log10(SPREAD**2 * F.mse_loss(run(each, inputs), clean).item())
        yield result(decibels, each, inputs, dense=True)


def main(folders: list[Path], seeds: int = 3) -> None:
    """Each cell is bare / 4 quarter turns / 8 bilinear views."""
    jobs = {
        "CNN, error in %": (cnn, seeds),
        "CNN trained on random turns, error in %": (lambda *splits: cnn(*splits, turns=True), seeds),
        "ResNet-50 probe, error in %": (resnet, 1),  # draws no random numbers
        "U-Net denoiser, PSNR in dB": (unet, seeds),
    }
    print("| module | set | score | moved by a quarter turn | by other angles |\n|---|---|---|---|---|")
    sets = {folder.name: read(folder) for folder in folders}
    for name, (job, count) in jobs.items():
        for title, splits in sets.items():
            runs = []
            for seed in range(count):
                torch.manual_seed(seed)
                runs.append(list(job(*splits)))
            columns = zip(np.mean(runs, 0).T, (".1f", ".3f", ".3f"), strict=True)
            cells = " | ".join(" / ".join(f"{value:{form}}" for value in column) for column, form in columns)
            print(f"| {name} | {title} | {cells} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
