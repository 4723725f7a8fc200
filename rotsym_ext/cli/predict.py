"""`rotsym predict`: classify files, and the objects that a table lists."""

import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from ..text import printable
from .parameters import Device, ModelPath
from .rows import Rows

app = typer.Typer()


@app.command()
def predict(
    model: ModelPath,
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="SOURCE...", help="Image files, folders of them, tables (CSV, TSV, xlsx) or .npz files."
        ),
    ],
    every_class: Annotated[bool, typer.Option("--all", help="Add each class's probability, as p_CLASS.")] = False,
    device: Device = None,
) -> None:
    """Print each image's path, label and probability as CSV, and mark those unlike the training images."""
    from ..data.entries import coordinate
    from ..data.labels import class_order
    from ..data.sources import find_entries
    from ..learn.model_file import load_model

    loaded, failures = load_model(model, refittable=False, device=device), list[Exception]()
    entries = find_entries(sources, failures.append)
    if loaded.classifier.familiarity_ is None:
        warnings.warn(
            f"{model} holds no record of its images; train it again to have unfamiliar ones marked", stacklevel=1
        )
    order = class_order(loaded.classifier.classes_)
    classes, shown = loaded.classifier.classes_[order].tolist(), order if every_class else order[:0]
    places = [entry.place for entry in entries if entry.place]
    axes = ["x", "y", "size"][: 2 * bool(places) + any(place.size for place in places)]
    rows = Rows("path", "label", "probability", "unfamiliar", *axes, *(f"p_{name}" for name in classes[: len(shown)]))
    for failure in failures:
        rows.fail(failure)
    counts: Counter[Any] = Counter()
    unfamiliar = 0
    for found in loaded.predict_entries(entries, rows.fail, "Predicting"):
        place = ("" if value is None else coordinate(value) for value in (found.place or [None] * 3)[: len(axes)])
        others = (f"{probability:.4f}" for probability in found.probabilities[shown].tolist())
        rows.write(
            found.path, found.label, f"{found.probability:.4f}", "unfamiliar" * found.unfamiliar, *place, *others
        )
        counts[found.label] += 1
        unfamiliar += found.unfamiliar
    if counts and sys.stderr.isatty():
        _print_counts({name: counts[name] for name in classes}, unfamiliar)
    rows.finish()


def _print_counts(counts: dict[Any, int], unfamiliar: int) -> None:
    total = sum(counts.values())
    typer.echo(f"{total:,} image(s), of which {unfamiliar:,} unfamiliar", err=True)
    for name, count in counts.items():
        typer.echo(f"  {count:{len(f'{total:,}')},} {count / total:6.1%}  {printable(name)}", err=True)
