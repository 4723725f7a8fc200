"""`rotsym train`: from labelled images to a model file, with evidence of how good it is."""

import enum
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..outputs import check_model_name, check_model_path, check_report_folder
from .parameters import Device
from .printing import print_evaluation

if TYPE_CHECKING:
    from ..learn.labelled import Training

app = typer.Typer()

_HOLDOUT = 0.2
_MAX_IMPLIED_FOLDS = 10


class Kind(str, enum.Enum):
    cnn = "cnn"
    scattering = "scattering"


@app.command()
def train(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="SOURCE...", help="Folders with one sub-folder per class, tables, or .npz files."),
    ],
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
        float | None,
        typer.Option(
            min=0,
            max=0.5,
            help="The share of images on which to measure the error; 0 skips that. [default: 0.2, or 0 with --test]",
        ),
    ] = None,
    folds: Annotated[
        int | None, typer.Option(min=2, metavar="K", help="Cross-validate, in place of holding out one share.")
    ] = None,
    test: Annotated[
        list[Path] | None, typer.Option(metavar="SOURCE", help="Score the saved model on these labelled images.")
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write report.html, images.csv and figures here. Implies --folds 5."),
    ] = None,
    size: Annotated[
        int | None, typer.Option(help="The side, in pixels, at which the model works. [default: by the images]")
    ] = None,
    crop: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The CNN looks at this central share of the side. [default: by trial]"),
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Add a pretrained network's vote: facebook/dinov2-small, or a folder."),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="The CNN's passes over the images. [default: by their number]")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The same seed gives the same model.")] = 0,
    device: Device = None,
) -> None:
    """Measure the error on held-out images, then train on all of them and save the model."""
    for option, value in {"--epochs": epochs, "--crop": crop, "--backbone": backbone}.items():
        if value is not None and model is not Kind.cnn:
            raise ValueError(f"{option} applies only to --model cnn")
    if crop is not None and not 0 < crop <= 1:
        raise ValueError(f"--crop is a share of the side, above 0 and at most 1, got {crop}")
    holdout, folds = _choose_split(holdout, folds, bool(test), report is not None)
    _check_outputs(output, report)

    from ..data.folders import load_labelled, load_test
    from ..data.framing import SMALL_SIDE
    from ..learn.backbone.pretrained import load_backbone
    from ..learn.labelled import train_and_evaluate
    from ..learn.model_file import estimator_class, save_model
    from ..learn.training import resolve_device

    classifier = estimator_class(model.value)(flip=flip, random_state=seed, device=resolve_device(device))
    if backbone is not None:
        load_backbone(backbone)  # a wrong name is refused before the images are read
    if model is Kind.cnn:
        classifier.set_params(epochs=epochs, crop=crop, max_size=size, backbone=backbone, verbose=True)
        data = load_labelled(sources, group_pattern=group, **_frame_limits(size, crop))
    else:
        data = load_labelled(sources, size, group, max_side=SMALL_SIDE)
    count, channels, side, _ = data.images.shape
    typer.echo(f"{count:,} images of {len(set(data.labels))} classes, as {channels}×{side}×{side}", err=True)
    tests = load_test(test, data.preprocessing, data.labels, group) if test else None
    training = train_and_evaluate(
        classifier, data, holdout=holdout, folds=folds, test=tests, seed=seed, sources=sources, progress=_announce
    )
    output.parent.mkdir(parents=True, exist_ok=True)  # it may lie in a report's folder that is not made yet
    save_model(training.model, output)
    _print_results(training)
    typer.echo(f"Saved {typer.format_filename(output)}, trained on all {count:,} images")
    if report is not None:
        from ..studies.report import write_report

        typer.echo(f"Saved {typer.format_filename(write_report(training, report))}")


def _choose_split(holdout: float | None, folds: int | None, tested: bool, reported: bool) -> tuple[float, int | None]:
    """The share to hold out, or else the folds. A report needs every image held out once."""
    if holdout is not None and math.isnan(holdout):
        raise ValueError("--holdout must be a number")
    if folds is not None and holdout:
        raise ValueError("--folds holds out each image in turn, so it takes no --holdout")
    if folds is None and reported:
        folds = round(min(1 / (holdout or _HOLDOUT), _MAX_IMPLIED_FOLDS))
    if folds is None and holdout is None and not tested:
        return _HOLDOUT, None
    return (holdout or 0, None) if folds is None else (0, folds)


def _frame_limits(size: int | None, crop: float | None) -> dict[str, int]:
    """The sides between which frames are loaded, so that a crop of them has the CNN's resolution."""
    from ..data.framing import OWN_SIDE
    from ..data.preprocessing import MAX_SIDE, check_side
    from ..learn.cnn.frames import USUAL_SIZE

    def frame(pixels: int, share: float) -> int:
        return math.ceil(min(pixels / share, MAX_SIDE))

    if size is None:
        return {"max_side": max(frame(USUAL_SIZE, crop or 1), OWN_SIDE)}
    check_side(size)
    return {"min_side": frame(size, crop or 1), "max_side": frame(size, crop or USUAL_SIZE / OWN_SIDE)}


def _check_outputs(output: Path, report: Path | None) -> None:
    if report is None:
        return check_model_path(output)
    check_report_folder(report)
    if report.resolve().is_relative_to(output.resolve()):
        raise ValueError(f"{output}: cannot be both the model's file and the report's folder")
    to_be_made = not output.parent.exists() and report.resolve().is_relative_to(output.parent.resolve())
    return check_model_name(output) if to_be_made else check_model_path(output)


def _announce(number: int, fits: int) -> None:
    if fits > 2:
        typer.echo(f"Fit {number} of {fits}{', on all the images' if number == fits else ''}", err=True)


def _print_results(training: "Training") -> None:
    from ..learn.description import describe_choices, unmeasured

    if training.obstacle:
        typer.echo(f"The error is not measured, as {training.obstacle}")
    if held_out := training.held_out:
        print_evaluation(held_out)
        if names := unmeasured(held_out.classes, held_out.summary()):
            typer.echo(f"Too few images, or groups too uneven, to hold any out, so not measured: {names}")
    if training.test:
        print_evaluation(training.test)
    for name, text in describe_choices(training.model.classifier).items():
        typer.echo(f"{name.capitalize()}: {text}")
