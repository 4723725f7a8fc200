"""Saving a figure whole, in the format that its name asks for."""

import io
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from ..files import StrPath
from ..outputs import FIGURE, Kind, sign_figure, write_output


def render(figure: Figure, suffix: str, dpi: int) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a label in a script that the font lacks
        figure.savefig(content, format=suffix[1:], dpi=dpi, metadata={"Date": None} if suffix == ".svg" else None)
    return sign_figure(content.getvalue(), suffix)


def save_figure(figure: Figure, path: StrPath, dpi: int = 110, kind: Kind = FIGURE) -> None:
    write_output(path, kind, render(figure, Path(path).suffix.lower(), dpi))
