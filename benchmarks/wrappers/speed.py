"""Time `Invariant` and `Equivariant` beside hand-written averaging by `grid_sample`, and measure a step's memory."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

import models
import torch
import typer
from torch import Tensor, nn

import rotsym_ext as rs
from rotsym_ext.benchmarking.report import SUMMARY_HEADING
from rotsym_ext.benchmarking.settings import EAGER, OURS, Settings
from rotsym_ext.benchmarking.worker import Worker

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


def build(workload: Workload) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    module = workload.module().train(workload.training)
    wrapper = rs.nn.Equivariant if workload.dense else rs.nn.Invariant
    return wrapper(module, workload.angles, reduce=workload.reduce), torch.randn(workload.images)


@app.command()
def speed(
    names: Annotated[list[str] | None, typer.Argument(help="Only the rows that contain one of these.")] = None,
    compiled: Annotated[bool, typer.Option(help="Add torch.compile to the baselines.")] = False,
    seconds: Annotated[float, typer.Option(help="For each contender in each mode.")] = 0.6,
    avx2: Annotated[bool, typer.Option(help="Hold every contender to AVX2.")] = False,
) -> None:
    """Inference / forward plus backward. On one thread, processor time is counted."""
    settings = Settings((*EAGER, *["compiled"] * compiled), seconds=seconds)
    print(f"| module | images | {' | '.join(SUMMARY_HEADING)} |\n|---|---|---|---|---|---|")
    with Worker(avx2=avx2) as worker:
        for name, workload in WORKLOADS.items():
            if not names or any(part in name for part in names):
                report = worker.measure(*build(workload), settings)
                row = f"| {name} | {'×'.join(map(str, workload.images))} | {' | '.join(report.summary())} |"
                print(row, *report.failures(), sep="\n", flush=True)


@app.command()
def memory() -> None:
    """A ResNet-18 training step at 8 and at 64 angles."""
    settings = Settings((), ("training",), seconds=0, memory=True)
    print("| batch norm | `reduce` | 8 angles, MB | 64 angles, MB | ratio |\n|---|---|---|---|---|")
    with Worker() as worker:
        for training, reduce in ((False, "mean"), (False, "max"), (True, "mean")):
            workload = WORKLOADS["ResNet-18"]._replace(training=training, reduce=reduce)
            reports = (worker.measure(*build(workload._replace(angles=angles)), settings) for angles in (8, 64))
            few, many = (report.training[OURS].peak_bytes / 1e6 for report in reports)
            print(f"| {'training' if training else 'frozen'} | {reduce} | {few:.0f} | {many:.0f} | {many / few:.2f} |")


if __name__ == "__main__":
    app()
