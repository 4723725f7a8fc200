"""`rotsym explain`: show where a model finds its evidence."""

import os
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ..outputs import EXPLANATION_SUFFIX, FIGURE, write_output
from ..progress import track
from ..text import SEPARATORS
from .parameters import Device, ImagePaths, ModelPath
from .rows import Rows

app = typer.Typer()

_MAX_STEM_BYTES = 200


@app.command()
def explain(
    model: ModelPath,
    paths: ImagePaths,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the pictures.")] = Path("explanations"),
    device: Device = None,
) -> None:
    """Draw each image beside its heat map, and print the position and angle of its evidence as CSV."""
    from ..data.listing import find_images
    from ..learn.model_file import load_model
    from ..studies.explanation import check_explainable, explain_file

    loaded = load_model(model, refittable=False, device=device)
    check_explainable(loaded)
    files = list(find_images(paths))
    rows = Rows("path", "label", "probability", "x", "y", "angle", "period", "picture", "unfamiliar")
    tried: Counter[str] = Counter()
    for file in track(files, None if sys.stdout.isatty() else "Explaining"):
        try:
            found = explain_file(loaded, file)
        except (ValueError, OSError) as error:
            rows.fail(error)
            continue
        picture = _keep(found.png(), output, file.name, tried)
        turn = ("" if degrees is None else f"{degrees:g}" for degrees in (found.evidence.angle, found.evidence.period))
        place, mark = (f"{found.x:.1f}", f"{found.y:.1f}"), "unfamiliar" if found.unfamiliar else ""
        rows.write(file, found.label, f"{found.probability:.4f}", *place, *turn, picture, mark)
    rows.finish()


def _keep(picture: bytes, folder: Path, name: str, tried: Counter[str]) -> Path:
    """Save a picture under the first numbered name that is free or holds the same one: folders often reuse names."""
    folder.mkdir(parents=True, exist_ok=True)
    name = name.translate(dict.fromkeys(map(ord, SEPARATORS), "_"))  # so that the CSV can give it as it is
    name = name.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
    while True:
        tried[name] += 1
        path = folder / f"{name}{f'.{tried[name]}' * (tried[name] > 1)}{EXPLANATION_SUFFIX}"
        if not os.path.lexists(path):
            write_output(path, FIGURE, picture)
            return path
        if path.is_file() and path.stat().st_size == len(picture) and path.read_bytes() == picture:
            return path
