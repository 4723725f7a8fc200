"""`rotsym predict`: classify files."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..progress import track
from .rows import Rows

app = typer.Typer()

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file from `rotsym train`.")]
ImagePaths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Image files, or folders of them.")]


@app.command()
def predict(model: ModelPath, paths: ImagePaths) -> None:
    """Print each image's path, label and probability as CSV."""
    from ..data.folders import find_images
    from ..learn.model_file import load_model

    loaded, files = load_model(model, refittable=False), find_images(paths)
    rows = Rows("path", "label", "probability")
    predictions = loaded.predict_files(files, on_error=rows.fail)
    for path, label, probability in track(predictions, None if sys.stdout.isatty() else "Predicting"):
        rows.write(path, label, f"{probability:.4f}")
    rows.finish()
