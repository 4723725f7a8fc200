"""The figures of a stability report and of an invariance report."""

from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .movement import Movement

if TYPE_CHECKING:
    from .invariance import InvarianceReport
    from .stability import StabilityReport

_BOUND_LABELS = {
    "bandlimited": r"band-limited bound, $4\sigma\,\Vert\tau\Vert_\infty \Vert f\Vert$",
    "sobolev": r"Sobolev bound, $4\,\Vert\tau\Vert_\infty \Vert\nabla f\Vert$",
    "lipschitz": r"Lipschitz bound, $\Vert T_\tau f - f\Vert$",
}


def stability_figure(report: "StabilityReport") -> Figure:
    """The output against the angle and against the deformation's size and, where they apply, the proven bounds."""
    panels = 2 if report.bounds is None else 3
    figure = Figure(figsize=(4.2 * panels, 3.7), layout="constrained")
    turning, deforming, *features = figure.subplots(1, panels)
    _draw_rotations(turning, report.rotations)
    turning.set(title="Rotation")
    draw_movements(deforming, report.deformations)
    deforming.set(title="Deformation")
    deforming.legend(fontsize="small", title=_count(report.images), loc="upper left")

    sizes = [movement.amount for movement in report.deformations]
    if report.bounds is not None:
        (axes,) = features
        for (name, label), style in zip(_BOUND_LABELS.items(), (":", "-.", "--"), strict=True):
            axes.plot(sizes, getattr(report.bounds, name), style, color="0.3", label=label)
        axes.plot(sizes, report.bounds.distance, "o-", label="measured")
        axes.set(title="Scattering features", ylabel="mean distance")
        if report.bounds.distance.min() > 0:
            axes.set_yscale("log")
            axes.set_ylim(bottom=report.bounds.distance.min().item() / 30)
        axes.legend(fontsize="small", loc="lower right")
    for axes in (deforming, *features):
        axes.set(xscale="log", xlabel="largest displacement (pixels)")
        axes.set_xticks(sizes, [f"{size:g}" for size in sizes])
        axes.set_xticks([], minor=True)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


def invariance_figure(report: "InvarianceReport") -> Figure:
    figure = Figure(figsize=(5.6, 3.9), layout="constrained")
    axes = figure.subplots()
    _draw_rotations(axes, report.rotations)
    if report.between_images is not None and report.between_images > 0:
        axes.axhline(report.between_images, color="0.3", linestyle="--", label="between different images")
        axes.set_ylim(top=max(axes.get_ylim()[1], 1.05 * report.between_images))
    axes.set(ylabel="relative error", title=_count(report.images))
    axes.grid(alpha=0.3)
    figure.legend(fontsize="small", loc="outside lower center", ncols=2)
    return figure


def _count(images: int) -> str:
    return f"{images} image{'s' * (images != 1)}"


def _draw_rotations(axes: Axes, movements: list[Movement]) -> None:
    draw_movements(axes, movements)
    axes.set(xlabel="angle (degrees)", xticks=range(0, 361, 45), xlim=(0, 360))


def draw_movements(axes: Axes, movements: list[Movement]) -> None:
    amounts, means, largest, relabelled = zip(*movements, strict=True)
    axes.fill_between(amounts, largest, alpha=0.2, linewidth=0, label="largest change")
    axes.plot(amounts, means, label="mean change")
    axes.plot(amounts, relabelled, "C3", linewidth=1, label="share of labels changed")
    # A floor on the range keeps rounding errors from looking like movement.
    axes.set(ylabel="change in probability", ylim=(0, 1.05 * max(0.01, *largest, *relabelled)))
