"""`rotsym train`: from labelled images to a model file."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..outputs import check_model_path
from .parameters import Device

if TYPE_CHECKING:
    from ..learn.evaluation.holdout import Evaluation

app = typer.Typer()

_MAX_MATRIX_CLASSES = 30


class Kind(str, enum.Enum):
    cnn = "cnn"
    scattering = "scattering"


@app.command()
def train(
    source: Annotated[Path, typer.Argument(metavar="FOLDER", help="One sub-folder per class, or an .npz file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write (.safetensors).")],
    model: Annotated[Kind, typer.Option(help="A CNN on the fused op, or scattering with an SVM.")] = Kind.cnn,
    flip: Annotated[bool, typer.Option("--flip", help="Mirror images have the same class.")] = False,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN",
            help="A regular expression that finds the patient or slide in a file's name, such as '^(\\w+?)_'. "
            "Images that share it stay on one side of the split.",
        ),
    ] = None,
    holdout: Annotated[
        float, typer.Option(min=0, max=0.5, help="The share of images on which to measure the error; 0 skips that.")
    ] = 0.2,
    size: Annotated[
        int | None, typer.Option(help="Fit images into a square of this side. [default: their own, up to 64]")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="The CNN's passes over the images. [default: by their number]")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The same seed gives the same model.")] = 0,
    device: Device = None,
) -> None:
    """Measure the error on held-out images, then train on all of them and save the model."""
    if epochs is not None and model is not Kind.cnn:
        raise ValueError("--epochs applies only to --model cnn")
    check_model_path(output)

    from ..data.folders import load_labelled
    from ..learn.labelled import NotMeasurableError, evaluate, train_model
    from ..learn.model_file import estimator_class, save_model
    from ..learn.training import resolve_device

    classifier = estimator_class(model.value)(flip=flip, random_state=seed, device=resolve_device(device))
    data = load_labelled(source, side=size, group_pattern=group)
    if model is Kind.cnn:
        classifier.set_params(epochs=epochs, max_size=data.preprocessing.side, verbose=True)
    count, channels, side, _ = data.images.shape
    typer.echo(f"{count:,} images of {len(set(data.labels))} classes, as {channels}×{side}×{side}", err=True)
    try:
        evaluation = evaluate(classifier, data, holdout, seed) if holdout else None
    except NotMeasurableError as error:
        evaluation = None
        typer.echo(f"The error is not measured, as {error}")
    save_model(train_model(classifier, data), output)
    if evaluation is not None:
        _report(evaluation)
    typer.echo(f"Saved {typer.format_filename(output)}, trained on all {count:,} images")


def _report(evaluation: "Evaluation") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    confusion, (low, high) = evaluation.confusion, evaluation.interval
    names = [typer.format_filename(str(label)) for label in evaluation.classes]
    wrong = confusion.sum() - confusion.trace()
    plain = abs(wrong / confusion.sum() - evaluation.error) < 5e-4
    typer.echo(
        f"Held-out error {evaluation.error:.1%} (95% interval {low:.1%} to {high:.1%}): "
        f"{wrong} of {confusion.sum()} images{'' if plain else ', weighted for copies and class shares'}"
    )
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    if len(names) <= _MAX_MATRIX_CLASSES:
        table.add_column("true \\ predicted")
        for number in range(len(names)):
            table.add_column(f"#{number + 1}", justify="right")
        for number, (name, row) in enumerate(zip(names, confusion, strict=True)):
            table.add_row(Text(f"#{number + 1} {name}"), *map(str, row))
    else:
        for heading in ("true", "predicted", "images"):
            table.add_column(heading)
        for true, predicted in zip(*confusion.nonzero(), strict=True):
            table.add_row(Text(names[true]), Text(names[predicted]), str(confusion[true, predicted]))
    Console(width=400).print(table)  # a table cut to the terminal's width would lose counts
    if untested := [name for name, row in zip(names, confusion, strict=True) if not row.any()]:
        typer.echo(f"Too few images, or groups too uneven, to hold any out, so not measured: {', '.join(untested)}")
