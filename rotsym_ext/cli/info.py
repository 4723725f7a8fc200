"""`rotsym info`."""

from pathlib import Path
from typing import Annotated

import typer

from .printing import print_facts, print_table

app = typer.Typer()


@app.command()
def info(
    model: Annotated[Path | None, typer.Argument(metavar="[MODEL]", help="A model file from `rotsym train`.")] = None,
) -> None:
    """Show how a model was trained and how well it did or, without one, how the kernels were built."""
    if model is None:
        _show_build()
    else:
        _show_model(model)


def _show_build() -> None:
    import torch

    from ..ops import build_info

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print_facts({**build_info(), "torch": torch.__version__, "threads": torch.get_num_threads(), "gpus": gpus})


def _show_model(path: Path) -> None:
    from ..learn.description import class_table, describe_model
    from ..learn.model_file import load_model

    model = load_model(path, refittable=False, device="cpu")
    print_facts(describe_model(model))
    classes, record = model.classifier.classes_, model.classifier.training_
    heading, *rows = class_table(classes, record.counts, record.measurements) if record else class_table(classes)
    print_table(heading, rows)
