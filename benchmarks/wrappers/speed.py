"""Time `Invariant` and `Equivariant` beside hand-written averaging by `grid_sample`, and measure a step's memory.

Run it with the allocator settings of the Makefile's `bench` target.
"""

import copy
import math
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

import models
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import rotsym_ext as rs

app = typer.Typer()


class Workload(NamedTuple):
    module: Callable[[], nn.Module]
    images: tuple[int, int, int, int]
    dense: bool = False
    angles: int = 8
    reduce: str = "mean"
    training: bool = False


WORKLOADS = {
    "CNN, mean": Workload(models.stock_cnn, (32, 3, 64, 64)),
    "CNN, maximum": Workload(partial(models.stock_cnn, pool=nn.AdaptiveMaxPool2d), (32, 3, 64, 64), reduce="max"),
    "filters": Workload(models.filters, (4, 1, 256, 256), dense=True),
    "ResNet-18": Workload(models.ResNet18, (8, 3, 128, 128), angles=16, reduce="max"),
    "CNN, batch norm training": Workload(models.stock_cnn, (16, 3, 64, 64), training=True),
    "U-Net": Workload(models.UNet, (2, 3, 96, 96), dense=True),
    "perceptron": Workload(models.perceptron, (8, 1, 28, 28)),
}


class ByHand(nn.Module):
    """What an expert would write: ready grids, and one `grid_sample` for all views of an image."""

    def __init__(self, module: nn.Module, workload: Workload, layout: torch.memory_format) -> None:
        super().__init__()
        self.module, self.workload, self.layout = module.to(memory_format=layout), workload, layout
        radians = 2 * math.pi * torch.arange(workload.angles, dtype=torch.float64) / workload.angles
        self.there, self.back = (self._grids(sign * radians, workload.images[2]) for sign in (1, -1))
        self.seen = (self.back.abs() <= 1).all(-1)[:, None]

    @staticmethod
    def _grids(radians: Tensor, side: int) -> Tensor:
        cos, sin, zero = radians.cos(), radians.sin(), torch.zeros_like(radians)
        matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
        return F.affine_grid(matrices, [len(radians), 1, side, side], align_corners=False).float()

    def forward(self, images: Tensor) -> Tensor:
        count, angles = len(images), self.workload.angles
        grid = self.there.flatten(0, 1).expand(count, -1, -1, -1)
        views = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
        views = views.unflatten(2, (angles, -1)).transpose(1, 2).flatten(0, 1)
        outputs = self.module(views.contiguous(memory_format=self.layout))
        if not self.workload.dense:
            outputs = outputs.unflatten(0, (count, angles))
            return outputs.mean(1) if self.workload.reduce == "mean" else outputs.max(1).values
        maps = F.grid_sample(outputs, self.back.repeat(count, 1, 1, 1), padding_mode="border", align_corners=False)
        return (maps.unflatten(0, (count, angles)) * (self.seen / self.seen.sum(0))).sum(1)


def build(workload: Workload) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    module = workload.module().train(workload.training)
    wrapper = rs.nn.Equivariant if workload.dense else rs.nn.Invariant
    return wrapper(module, workload.angles, reduce=workload.reduce), torch.randn(workload.images)


def step(model: nn.Module, images: Tensor, backward: bool) -> Tensor:
    with torch.set_grad_enabled(backward):
        outputs = model(images)
    if backward:
        torch.autograd.grad(outputs, list(model.parameters()), torch.ones_like(outputs))
    return outputs.detach()


def median_seconds(steps: dict[str, Callable[[], Tensor]], seconds: float) -> dict[str, float]:
    """The steps take turns, so that a busy spell slows all alike."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in steps}
    while len(times["ours"]) < 4 or sum(sum(each[1:]) for each in times.values()) < seconds:
        for name, run in steps.items():
            start = clock()
            run()
            times[name].append(clock() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


@app.command()
def speed(
    names: Annotated[list[str] | None, typer.Argument(help="Only the rows that contain one of these.")] = None,
    compiled: Annotated[bool, typer.Option(help="Add torch.compile to the baselines.")] = False,
    seconds: float = 2.0,
) -> None:
    """Inference / forward plus backward. On one thread, processor time is counted."""
    print("| module | images | ours, ms | by hand, ms | which | ratio |\n|---|---|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        if names and not any(part in name for part in names):
            continue
        ours, images = build(workload)
        layouts = {"eager": torch.contiguous_format, "channels-last": torch.channels_last}
        others = {key: ByHand(copy.deepcopy(ours.module), workload, layout) for key, layout in layouts.items()}
        if compiled:
            torch.compiler.reset()
            others["compiled"] = torch.compile(others["channels-last"], dynamic=False)
        values, cells = step(ours, images, False), []
        for other in others.values():
            torch.testing.assert_close(
                step(other, images, False), values, rtol=0, atol=1e-3 * values.abs().max().item()
            )
        for backward in (False, True):
            steps = {key: partial(step, model, images, backward) for key, model in {"ours": ours, **others}.items()}
            times = median_seconds(steps, seconds)
            own = times.pop("ours")
            best = min(times, key=times.__getitem__)
            cells.append((f"{1e3 * own:.4g}", f"{1e3 * times[best]:.4g}", best, f"{times[best] / own:.2f}"))
        columns = " | ".join(" / ".join(column) for column in zip(*cells, strict=True))
        print(f"| {name} | {'×'.join(map(str, workload.images))} | {columns} |", flush=True)


def peak_megabytes(workload: Workload) -> float:
    """The rise of this process's peak over one training step."""
    model, images = build(workload)
    step(model.module, images[:2, :, :32, :32], True)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step(model, images, True)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


@app.command()
def memory() -> None:
    """A ResNet-18 training step at 8 and at 64 angles, each in a new process."""
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", MALLOC_TRIM_THRESHOLD_="65536")  # freed memory goes back at once
    print("| batch norm | `reduce` | 8 angles, MB | 64 angles, MB | ratio |\n|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for training, reduce in ((False, "mean"), (False, "max"), (True, "mean")):
            workload = WORKLOADS["ResNet-18"]._replace(training=training, reduce=reduce)
            few, many = (pool.apply(peak_megabytes, [workload._replace(angles=angles)]) for angles in (8, 64))
            print(f"| {'training' if training else 'frozen'} | {reduce} | {few:.0f} | {many:.0f} | {many / few:.2f} |")


if __name__ == "__main__":
    app()
