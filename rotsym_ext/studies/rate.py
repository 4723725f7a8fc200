"""The excess risk of Theorem 1's network against the number of training images, where the truth is known."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from ..arguments import whole_number
from ..data.hierarchical import HierarchicalModel
from ..data.squares import check_size
from ..files import StrPath
from ..learn.training import Recipe, default_device, error_rate, predict, squared_error, train
from .paper import TEST_IMAGES
from .plots import save_rate_plot
from .runs import MAX_SEED, Record, complete, run_seed, spread, write_report
from .theorem import Architecture, theorem_architecture

OUTPUTS = ("results.json", "table.md", "rate.png")
RATE_RECIPE = Recipe(epochs=10, batch_size=16, learning_rate=2e-3, schedule="one-cycle")


def measure_rate(
    directory: StrPath,
    *,
    resolutions: Sequence[int] = (8, 16),
    samples: Sequence[int] = (100, 200, 400, 800, 1600, 3200),
    level: int = 1,
    smoothness: float = 1.0,
    depth_constant: float = 0.1,
    runs: int = 5,
    seed: int = 0,
    recipe: Recipe = RATE_RECIPE,
    test_images: int = TEST_IMAGES,
    jobs: int | None = None,
) -> Record:
    """Run or resume the experiment in `directory`, and return what its results.json holds."""
    sides, sizes = sorted(set(resolutions)), sorted(set(samples))
    if not sides or len(sizes) < 2:
        raise ValueError("a slope needs at least one resolution and two different sample sizes")
    networks = {
        (side, size): theorem_architecture(size, level, side, smoothness=smoothness, depth_constant=depth_constant)
        for side, size in product(sides, sizes)
    }
    check_size(max(sizes[-1], whole_number("test_images", test_images, 1)), sides[-1])
    runs, seed = whole_number("runs", runs, 1), whole_number("seed", seed, 0, MAX_SEED)
    settings = {"data": "hierarchical model", "test_images": test_images, "resolutions": sides, "samples": sizes}
    settings |= {"level": level, "smoothness": smoothness, "depth_constant": depth_constant, "seed": seed}
    settings |= asdict(recipe)

    def name(cell: tuple[int, int], run: int) -> str:
        return f"{cell[0]}px-n{cell[1]}-run{run}"

    plan = {
        name(cell, run): partial(_run_once, network, level, *cell, test_images, recipe, run_seed(seed, run, *cell))
        for run in range(runs)
        for cell, network in networks.items()
    }
    directory = Path(directory)
    records = complete(directory, settings, plan, OUTPUTS, jobs)

    cells = []
    for (side, size), network in networks.items():
        found = [records[name((side, size), run)] for run in range(runs)]
        risks = [record["excess_risk"] for record in found]
        cells.append(
            {"resolution": side, "samples": size, "layers": len(network.kernel_sizes), "runs": runs, **spread(risks)}
            | {"excess_risks": risks, "bayes_risk": float(np.mean([record["bayes_risk"] for record in found]))}
        )
    slopes = [{"resolution": side, "slope": _slope([c for c in cells if c["resolution"] == side])} for side in sides]
    results = {"settings": settings, "cells": cells, "slopes": slopes, "theorem_slope": network.slope}
    write_report(directory, results, format_rate_table(results))
    save_rate_plot(results, directory / "rate.png")
    return results


def format_rate_table(results: Record) -> str:
    """The excess risks and their slopes, in Markdown."""
    lines = [
        "| resolution |     n | layers | runs | Bayes risk | median excess risk (IQR) |",
        "|-----------:|------:|-------:|-----:|-----------:|-------------------------:|",
    ]
    for cell in results["cells"]:
        lines.append(
            f"| {cell['resolution']:10} | {cell['samples']:5} | {cell['layers']:6} | {cell['runs']:4} "
            f"| {cell['bayes_risk']:10.4f} | {cell['median']:15.4f} ({cell['iqr']:.4f}) |"
        )
    slopes = ", ".join(f"{fit['slope']:.2f} at {fit['resolution']} px" for fit in results["slopes"])
    return "\n".join([*lines, "", f"Slope in log-log: {slopes}. Theorem 1's bound: {results['theorem_slope']:.2f}.\n"])


def _run_once(
    network: Architecture, level: int, resolution: int, samples: int, test_images: int, recipe: Recipe, seed: int
) -> Record:
    truth = HierarchicalModel(level)
    images, labels, _ = truth.sample(samples, resolution, run_seed(seed, 1))
    test = truth.sample(test_images, resolution, run_seed(seed, 2))
    model = network.build(torch.Generator().manual_seed(run_seed(seed, 3))).to(default_device())
    train(model, images, labels, squared_error, recipe, seed=seed, label=None)
    estimates = predict(model, test.images)
    return {
        "excess_risk": test.excess_risk(estimates),
        "bayes_risk": test.bayes_risk,
        "error": error_rate(estimates, test.labels),
        "train_error": error_rate(predict(model, images), labels),
    }


def _slope(cells: list[Record]) -> float:
    """The least-squares slope of the log median against log n. A median of 0 counts as 1e-6."""
    sizes, medians = zip(*((cell["samples"], max(cell["median"], 1e-6)) for cell in cells), strict=True)
    return float(np.polyfit(np.log(sizes), np.log(medians), 1)[0])
