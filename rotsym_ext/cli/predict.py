"""`rotsym predict`: classify files."""

import sys
import warnings

import typer

from ..progress import track
from .parameters import Device, ImagePaths, ModelPath
from .rows import Rows

app = typer.Typer()


@app.command()
def predict(model: ModelPath, paths: ImagePaths, device: Device = None) -> None:
    """Print each image's path, label and probability as CSV, and mark those unlike the training images."""
    from ..data.listing import find_images
    from ..learn.model_file import load_model

    loaded, files = load_model(model, refittable=False, device=device), find_images(paths)
    if loaded.classifier.familiarity_ is None:
        warnings.warn(
            f"{model} holds no record of its images; train it again to have unfamiliar ones marked", stacklevel=1
        )
    rows = Rows("path", "label", "probability", "unfamiliar")
    predictions = loaded.predict_files(files, on_error=rows.fail)
    for found in track(predictions, None if sys.stdout.isatty() else "Predicting"):
        rows.write(found.path, found.label, f"{found.probability:.4f}", "unfamiliar" if found.unfamiliar else "")
    rows.finish()
