"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file from `rotsym train`.")]
ImagePaths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Image files, or folders of them.")]
Device = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Where to compute: cpu, cuda or cuda:1. [default: a GPU if one works]"),
]
