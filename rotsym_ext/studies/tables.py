"""Tables 1 and 2 of Kohler and Walter: four classifiers on squares and on rotated digits."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..arguments import whole_number
from ..data.hierarchical import level_bound
from ..data.mnist import SIDE, load_mnist_rot
from ..files import StrPath
from ..learn.training import Recipe, default_device, error_rate, predict, select_model
from .paper import DIGITS, MODELS, RECIPE, TEST_IMAGES, candidates, published
from .plots import save_box_plot
from .runs import MAX_SEED, Record, complete, run_seed, spread, write_report
from .sources import Digits, Squares

OUTPUTS = ("results.json", "table.md", "boxplot.png")


class Cell(NamedTuple):
    resolution: int
    samples: int
    model: str


def reproduce_squares(
    directory: StrPath,
    *,
    resolutions: Sequence[int] = (32, 64),
    samples: Sequence[int] = (200, 400),
    models: Sequence[str] = tuple(MODELS),
    runs: int = 20,
    seed: int = 0,
    recipe: Recipe = RECIPE,
    test_images: int = TEST_IMAGES,
    jobs: int | None = None,
) -> Record:
    """Run or resume Table 1 in `directory`, and return what its results.json holds."""
    source = Squares(whole_number("test_images", test_images, 1))
    return _reproduce(Path(directory), source, resolutions, samples, models, runs, seed, recipe, jobs)


def reproduce_mnist_rot(
    directory: StrPath,
    data: StrPath,
    *,
    samples: Sequence[int] = (200, 400),
    models: Sequence[str] = tuple(MODELS),
    runs: int = 20,
    seed: int = 0,
    recipe: Recipe = RECIPE,
    jobs: int | None = None,
) -> Record:
    """Run or resume Table 2 in `directory`, on MNIST-rot's files or on a rebuild from MNIST's."""
    source = Digits(load_mnist_rot(data, DIGITS))
    return _reproduce(Path(directory), source, [SIDE], samples, models, runs, seed, recipe, jobs)


def run_once(source: Squares | Digits, cell: Cell, run: int, seed: int, recipe: Recipe) -> Record:
    """Select a candidate, train it again and test it. In one run, all four classifiers see the same images."""
    start = time.perf_counter()
    sample = source.draw(cell.resolution, cell.samples, run_seed(seed, run, cell.samples, 1))
    selection = select_model(
        candidates(cell.model),
        lambda candidate, generator: candidate.build(generator).to(default_device()),
        sample.train_images,
        sample.train_labels,
        recipe,
        shuffle=False,
        seed=run_seed(seed, run, cell.samples, 2),
        label=None,
    )
    return {
        "error": error_rate(predict(selection.model, sample.test_images), sample.test_labels),
        "train_error": error_rate(predict(selection.model, sample.train_images), sample.train_labels),
        "selected": asdict(selection.candidate),
        "validation_errors": selection.validation_errors,
        "stalled": selection.stalled,
        "seconds": round(time.perf_counter() - start, 2),
    }


def format_table(results: Record) -> str:
    """Our medians and IQRs beside the paper's, in Markdown."""

    def figure(values: Record | None) -> str:
        return f"{values['median']:.4f} ({values['iqr']:.4f})" if values else "none"

    lines = [
        f"Median test error (IQR) on {results['settings']['data']}",
        "",
        "| resolution |     n | model | runs |            ours |           paper |",
        "|-----------:|------:|------:|-----:|----------------:|----------------:|",
    ]
    for cell in results["cells"]:
        lines.append(
            f"| {cell['resolution']:10} | {cell['samples']:5} | {cell['model'].upper():>5} | {cell['runs']:4} "
            f"| {figure(cell)} | {figure(cell['paper']):>15} |"
        )
    return "\n".join(lines) + "\n"


def _reproduce(
    directory: Path,
    source: Squares | Digits,
    resolutions: Sequence[int],
    samples: Sequence[int],
    models: Sequence[str],
    runs: int,
    seed: int,
    recipe: Recipe,
    jobs: int | None,
) -> Record:
    names = sorted({model.lower() for model in models})
    largest = max((candidate.level for model in names for candidate in candidates(model)), default=1)
    sides = sorted({whole_number("resolution", side, least=2 * level_bound(largest) + 1) for side in resolutions})
    sizes = sorted({whole_number("samples", size, least=2) for size in samples})
    cells = [Cell(*values) for values in product(sides, sizes, names)]
    if not cells:
        raise ValueError("expected at least one resolution, one sample size and one model")
    for cell in cells:
        source.check(cell.resolution, cell.samples)
    runs, seed = whole_number("runs", runs, 1), whole_number("seed", seed, 0, MAX_SEED)
    # The number of runs is no setting, so that a study can be extended.
    settings = {"data": source.description, **source.identity, "resolutions": sides, "samples": sizes}
    settings |= {"models": names, "seed": seed, **asdict(recipe)}

    def name(cell: Cell, run: int) -> str:
        return f"{cell.resolution}px-n{cell.samples}-{cell.model}-run{run}"

    # Every cell's first run comes before any second one, so a study that is cut short is even.
    plan = {name(c, run): partial(run_once, source, c, run, seed, recipe) for run in range(runs) for c in cells}
    records = complete(directory, settings, plan, OUTPUTS, jobs)

    summaries = []
    for cell in cells:
        errors = [records[name(cell, run)]["error"] for run in range(runs)]
        paper = published(source.name, *cell)
        summaries.append({**cell._asdict(), "runs": runs, **spread(errors), "errors": errors, "paper": paper})
    results = {"settings": settings, "cells": summaries}
    write_report(directory, results, format_table(results))
    save_box_plot(results, directory / "boxplot.png")
    return results
