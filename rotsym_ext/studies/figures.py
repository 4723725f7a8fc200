"""Saving a figure whole, in the format that its name asks for."""

import warnings
from pathlib import Path

from matplotlib.figure import Figure

from ..files import StrPath, atomic_write, check_writable

_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


def check_figure_path(path: StrPath) -> None:
    """Refuse a name or a place that `save_figure` could not write, before the work that goes into the figure."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: the figure's name must end in .png, .jpg, .pdf or .svg")
    check_writable(path)


def save_figure(figure: Figure, path: StrPath, dpi: int = 110) -> None:
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a label in a script that the font lacks
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=dpi)
