"""The report's figures, as SVG whose text stays text."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...learn.evaluation.error_rate import error_interval
from ...learn.evaluation.results import Answers
from ...text import printable
from ..figures import render
from ..stability_plot import draw_movements
from .turning import Turning

_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "rotsym", "text.parse_math": False, "font.size": 9}
_MAX_COUNTED_CLASSES = 20  # up to which each cell is a vector square with its count
_MAX_NAMED_CLASSES = 120
_NAME_LENGTH = 28
_BINS = 10

Parameters = ParamSpec("Parameters")


def _as_svg(draw: Callable[Parameters, Figure]) -> Callable[Parameters, bytes]:
    @wraps(draw)
    def svg(*args: Parameters.args, **kwargs: Parameters.kwargs) -> bytes:
        with matplotlib.style.context(["default", _STYLE]):
            return render(draw(*args, **kwargs), ".svg", 72)

    return svg


@_as_svg
def confusion_svg(confusion: np.ndarray, classes: Sequence[str]) -> Figure:
    """Cells are shaded by their share of the row, so that a rare class shows as clearly as a common one."""
    count, counted = len(classes), len(classes) <= _MAX_COUNTED_CLASSES
    names = [printable(name, _NAME_LENGTH) for name in classes] if count <= _MAX_NAMED_CLASSES else []
    points = 9 if counted else 6
    side = max(count * (0.4 if counted else 0.105), 2) if names else 7  # inches, as are the margins
    margin = 0.6 + max(map(_width, names), default=3) * points / 72
    width, height = margin + side + 1, margin + side + 0.15
    figure = Figure(figsize=(width, height))  # a layout engine would take seconds over 200 labels
    axes = figure.add_axes((margin / width, margin / height, side / width, side / height))
    shares = confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    shading = ScalarMappable(PowerNorm(0.5, 0, 1), "Blues")  # the root lets a few mistakes show
    colours = shading.to_rgba(shares, bytes=not counted)
    edges = np.arange(count + 1) + 0.5
    if counted:
        axes.pcolormesh(edges, edges, colours, edgecolor="white", linewidth=0.5)
        for row, column in zip(*confusion.nonzero(), strict=True):
            ink = "white" if shares[row, column] > 0.35 else "black"
            axes.text(column + 1, row + 1, str(confusion[row, column]), ha="center", va="center", color=ink)
    else:
        axes.imshow(colours, interpolation="none", extent=(0.5, edges[-1], edges[-1], 0.5))
    axes.set(xlabel="predicted", ylabel="label", xlim=(0.5, edges[-1]), ylim=(edges[-1], 0.5))
    if names:
        axes.set_xticks(edges[:-1] + 0.5, names, rotation=90, fontsize=points)
        axes.set_yticks(edges[:-1] + 0.5, names, fontsize=points)
        axes.tick_params(length=0)
    else:
        axes.set(ylabel="label, by its row in the table of classes")
    bar = figure.add_axes(((margin + side + 0.12) / width, margin / height, 0.12 / width, side / height))
    figure.colorbar(shading, bar, ticks=[0, 0.05, 0.25, 0.5, 1], format=PercentFormatter(1), label="share of the row")
    return figure


@_as_svg
def calibration_svg(answers: Answers) -> Figure:
    """A reliability diagram of the predicted class's probability, over a histogram of it."""
    counted = answers.counted
    probability, right, sets = answers.probability[counted], ~answers.wrong[counted], answers.sets[counted]
    bins = np.minimum((probability * _BINS).astype(int), _BINS - 1)
    parts = [bins == index for index in np.unique(bins)]
    claimed, found = ([values[part].mean() for part in parts] for values in (probability, right))
    low, high = np.transpose([error_interval(right[part], sets[part]) for part in parts])
    figure = Figure(figsize=(3.9, 4.4), layout="constrained")
    axes, counts = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    axes.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label="perfect calibration")
    axes.vlines(claimed, low, high, alpha=0.5, label="95% interval")
    axes.plot(claimed, found, "o", markersize=4, clip_on=False, label="measured")
    axes.set(ylabel="share of predictions that are right", xlim=(0, 1), ylim=(0, 1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, fontsize="small", frameon=False, columnspacing=1)
    counts.bar((np.arange(_BINS) + 0.5) / _BINS, np.bincount(bins, minlength=_BINS), 0.9 / _BINS, color="0.6")
    counts.set(xlabel="probability of the predicted class", ylabel="images")
    counts.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    return figure


@_as_svg
def stability_svg(turning: Turning) -> Figure:
    figure = Figure(figsize=(5.4, 3), layout="constrained")
    axes, angles = figure.subplots(), [movement.amount for movement in turning.movements]
    draw_movements(axes, turning.movements)
    axes.set(xlabel="angle (degrees)", xticks=angles, xlim=(0, angles[-1]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, fontsize="small", frameon=False)
    return figure


def _width(name: str) -> float:
    """In units of the font's size, and generous, as the reader's own fonts will draw it."""
    return sum(0.64 if letter.isascii() and not letter.isupper() else 1.0 for letter in name)
