"""`rotsym explain`: show where a model finds its evidence."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ..progress import track
from .predict import ImagePaths, ModelPath
from .rows import Rows

app = typer.Typer()

_SUFFIX = ".explained.png"
_MAX_STEM_BYTES = 200


@app.command()
def explain(
    model: ModelPath,
    paths: ImagePaths,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the pictures.")] = Path("explanations"),
) -> None:
    """Draw each image beside its heat map, and print the position and angle of its evidence as CSV."""
    from ..data.folders import find_images
    from ..learn.model_file import load_model
    from ..studies.explanation import check_explainable, explain_file

    loaded = load_model(model, refittable=False)
    check_explainable(loaded)
    files = [file for file in find_images(paths) if not file.name.endswith(_SUFFIX)]
    output.mkdir(parents=True, exist_ok=True)
    rows = Rows("path", "label", "probability", "x", "y", "angle", "period", "picture")
    seen: Counter[str] = Counter()
    for file in track(files, None if sys.stdout.isatty() else "Explaining"):
        try:
            found = explain_file(loaded, file)
        except (ValueError, OSError) as error:
            rows.fail(error)
            continue
        name = file.name.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
        seen[name.casefold()] += 1  # folders often reuse names, and some disks ignore case
        repeat = seen[name.casefold()]
        picture = output / f"{name}{f'.{repeat}' * (repeat > 1)}{_SUFFIX}"
        found.draw(picture)
        turn = ("" if degrees is None else f"{degrees:g}" for degrees in (found.evidence.angle, found.evidence.period))
        rows.write(file, found.label, f"{found.probability:.4f}", f"{found.x:.1f}", f"{found.y:.1f}", *turn, picture)
    rows.finish()
