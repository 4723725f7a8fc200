"""`rotsym export`: hand a model over as ONNX."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..outputs import check_export_path
from .parameters import ModelPath

app = typer.Typer()

_CHECKED_IMAGES = 32


@app.command()
def export(
    model: ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write (.onnx).")],
    check: Annotated[
        list[Path] | None,
        typer.Option(metavar="SOURCE", help="Also compare the file with the model on some of these images."),
    ] = None,
) -> None:
    """Save a CNN as one ONNX file, which runs without this package or torch, once it agrees with `predict`."""
    check_export_path(output)

    from ..data.sources import find_entries
    from ..learn.export import export_onnx
    from ..learn.model_file import load_model

    loaded = load_model(model, refittable=False, device="cpu")
    preprocessing, images = loaded.preprocessing, None
    if entries := find_entries(check or []):
        entries = entries[:: -(-len(entries) // _CHECKED_IMAGES)]
        images, _ = preprocessing.stack(preprocessing.prepare_entries(entries), len(entries))
    if sys.stderr.isatty():
        typer.echo("Converting, which can take a minute or two", err=True)
    difference = export_onnx(loaded, output, images)
    shape = ", ".join(map(str, preprocessing.shape))
    typer.echo(f"In ONNX Runtime, the probabilities are within {difference:.1e} of the model's own")
    typer.echo(f"Saved {typer.format_filename(output)}, which takes float32 images (batch, {shape})")
