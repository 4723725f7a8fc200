"""The figures of the reproduced tables and of the rate experiment."""

from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..outputs import STUDY
from .figures import save_figure
from .runs import Record


def save_box_plot(results: Record, path: Path) -> None:
    """One panel per resolution and sample size: our runs as boxes, and the paper's medians beside them."""
    panels = {key: list(cells) for key, cells in groupby(results["cells"], lambda c: (c["resolution"], c["samples"]))}
    figure = Figure(figsize=(max(5, 1 + 2.4 * len(panels)), 3.6), layout="constrained")
    (row,) = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, ((resolution, samples), cells) in zip(row, panels.items(), strict=True):
        boxes = axes.boxplot([cell["errors"] for cell in cells], widths=0.4, medianprops={"color": "C0", "lw": 2})
        boxes["medians"][0].set_label(f"ours, {cells[0]['runs']} runs")
        if cells[0]["paper"]:
            places = np.arange(len(cells)) + 1.35
            axes.plot(places, [cell["paper"]["median"] for cell in cells], "C1D", label="paper's median")
        axes.set_xticks(range(1, len(cells) + 1), [cell["model"].upper() for cell in cells])
        axes.set_title(f"{resolution} px, n = {samples}")
        axes.grid(axis="y", alpha=0.3)
    row[0].set(ylabel="test error", ylim=(0, None))
    row[-1].legend(fontsize="small")
    figure.suptitle(results["settings"]["data"])
    save_figure(figure, path, kind=STUDY)


def save_rate_plot(results: Record, path: Path) -> None:
    """Excess risk against n in log-log, with the theorem's slope drawn through the highest first point."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    sizes = np.array(results["settings"]["samples"])
    start = 0.0
    for fit in results["slopes"]:
        risks = [cell["excess_risks"] for cell in results["cells"] if cell["resolution"] == fit["resolution"]]
        low, median, high = np.percentile(risks, [25, 50, 75], axis=1)
        axes.plot(sizes, median, "o-", label=f"{fit['resolution']} px, slope {fit['slope']:.2f}")
        axes.fill_between(sizes, low, high, alpha=0.2)
        start = max(start, median[0])
    slope = results["theorem_slope"]
    axes.plot(sizes, start * (sizes / sizes[0]) ** slope, "k--", label=f"Theorem 1's slope, {slope:.2f}")
    axes.set(xscale="log", yscale="log", xlabel="training images", ylabel="excess risk (median and quartiles)")
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_xticks([], minor=True)
    axes.legend()
    save_figure(figure, path, kind=STUDY)
