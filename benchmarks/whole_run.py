"""Time one whole run of the paper's study (selection, last training and test), fused and on the reference."""

import os
import time
from dataclasses import replace
from typing import Annotated
from unittest import mock

import torch
import typer

from rotsym_ext import ops
from rotsym_ext.ops import reference
from rotsym_ext.studies.paper import RECIPE, TEST_IMAGES
from rotsym_ext.studies.sources import Squares
from rotsym_ext.studies.tables import Cell, run_once


def main(
    model: str = "f4",
    resolution: int = 32,
    samples: int = 400,
    share: Annotated[float, typer.Option(help="Of the epochs and of the test images, on both sides.")] = 1.0,
    baseline: Annotated[bool, typer.Option(help="Also time the plain-PyTorch reference, which takes minutes.")] = True,
) -> None:
    if baseline and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        raise SystemExit("Set MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=8000000000.")
    cell, source = Cell(resolution, samples, model), Squares(round(share * TEST_IMAGES))
    recipe = replace(RECIPE, epochs=round(share * RECIPE.epochs))
    print(f"{cell}, {recipe.epochs} epochs, {source.test_images} test images, {torch.get_num_threads()} threads")

    def seconds(name: str) -> float:
        run_once(Squares(16), cell._replace(samples=20), 0, 0, replace(recipe, epochs=1))  # warm up
        start = time.perf_counter()
        record = run_once(source, cell, 0, 0, recipe)
        elapsed = time.perf_counter() - start
        print(f"{name:10} {elapsed:7.2f} s, test error {record['error']:.4f}, stalled: {record['stalled']}", flush=True)
        return elapsed

    fused = seconds("fused")
    if baseline:
        with mock.patch.object(ops, "rotate_conv_max", reference.rotate_conv_max):
            print(f"ratio      {seconds('reference') / fused:7.1f}")


if __name__ == "__main__":
    typer.run(main)
