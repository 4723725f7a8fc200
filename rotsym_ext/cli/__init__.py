"""The `rotsym` command. Its modules parse and print, and import torch only when a command runs."""

import sys
import warnings
from collections.abc import Sequence

import typer

from . import bench, demo, explain, export, info, predict, reproduce, stability, train
from .rows import complain

app = typer.Typer(
    help="Rotation-invariant image classifiers on fused PyTorch kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train, predict, explain, stability, export, bench, demo, reproduce, info):
    app.add_typer(command.app)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. Bad input, failed file access and a lack of memory end in one line and exit code 1."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(message)
            app(arguments, prog_name="rotsym")
    except (ValueError, OSError, MemoryError) as error:
        complain(error)
        sys.exit(1)
