"""`rotsym stability`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..outputs import check_figure_path
from .parameters import Device, ImagePaths, ModelPath

if TYPE_CHECKING:
    from ..studies.stability import StabilityReport

app = typer.Typer()

_MAX_ANGLE_ROWS = 24


@app.command()
def stability(
    model: ModelPath,
    paths: ImagePaths,
    output: Annotated[Path, typer.Option("--output", "-o", help="The figure: PNG, JPEG, PDF or SVG.")] = Path(
        "stability.png"
    ),
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="Draw this many images, if there are more.")] = 32,
    angles: Annotated[int, typer.Option(min=1, help="Steps in a whole turn.")] = 72,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the draw and the deformations.")] = 0,
    device: Device = None,
) -> None:
    """Show how a model's output moves when your images are turned or deformed."""
    import numpy as np

    from ..data.sources import find_entries
    from ..learn.model_file import load_model
    from ..studies.figures import save_figure
    from ..studies.stability import stability_report
    from ..studies.stability_plot import stability_figure

    check_figure_path(output)
    loaded = load_model(model, refittable=False, device=device)
    entries = find_entries(paths)
    if not entries:
        raise ValueError("there is no image to measure on")
    chosen = np.sort(np.random.default_rng(seed).permutation(len(entries))[:limit])
    prepared = loaded.preprocessing.prepare_entries([entries[index] for index in chosen])
    images = loaded.preprocessing.stack(prepared, len(chosen))[0]
    report = stability_report(loaded.classifier, images, angles=angles, seed=seed)
    save_figure(stability_figure(report), output)
    _print_tables(report)
    typer.echo(f"Measured on {report.images} of {len(entries)} images. Saved {output}")


def _print_tables(report: "StabilityReport") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    def show(title: str, headers: list[str], rows: list[list[str]]) -> None:
        table = Table(*(Column(header, justify="right") for header in headers), title=title, box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*row)
        Console().print(table)

    stride = -(-(len(report.rotations) - 1) // _MAX_ANGLE_ROWS)
    for title, unit, movements in [
        ("Probability moved by a rotation", "degrees", report.rotations[::stride]),
        ("Probability moved by a deformation", "pixels", report.deformations),
    ]:
        rows = [[f"{m.amount:g}", f"{m.mean:.4f}", f"{m.largest:.4f}", f"{m.relabelled:.1%}"] for m in movements]
        show(title, [unit, "mean", "largest", "labels changed"], rows)
    if report.bounds is None:
        typer.echo("No proven bound applies: the theorems cover models trained with --model scattering.")
        return
    columns = [[movement.amount for movement in report.deformations], *(each.tolist() for each in report.bounds)]
    rows = [[f"{value:.4g}" for value in row] for row in zip(*columns, strict=True)]
    show(
        "Scattering features' distance, and its bounds",
        ["pixels", "measured", "Lipschitz", "Sobolev", "band-limited"],
        rows,
    )
