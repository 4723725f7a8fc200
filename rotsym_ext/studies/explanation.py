"""A picture of where a model finds its evidence in an image file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from ..data.images import read_image
from ..data.resize import fit_square
from ..files import StrPath
from ..learn.cnn.evidence import Evidence
from ..learn.image_model import ImageModel
from ..outputs import check_figure_path
from .figures import render, save_figure

_SHOWN_SIDE = 512
_DPI = 100
_PATH_LENGTH = 90  # characters that fit the picture's width
_ARROW = 0.16  # of the image's longer side
_MARK = "#ffe600"


@dataclass(frozen=True)
class Explanation:
    """A prediction, and its `Evidence` on the model's square. `x` and `y` are in the upright file's own pixels."""

    path: Path
    label: Any
    probability: float
    unfamiliar: bool
    x: float
    y: float
    evidence: Evidence
    size: tuple[int, int]
    span: float  # the side, in those pixels, of the centred box that the square shows
    preview: np.ndarray

    def draw(self, path: StrPath) -> None:
        """Save a picture of the image beside its heat map, both marked with the decisive evidence."""
        check_figure_path(path)
        save_figure(self._figure(), path, _DPI)

    def png(self) -> bytes:
        """What `draw` saves under a name that ends in .png."""
        return render(self._figure(), ".png", _DPI)

    def _figure(self) -> Figure:
        height, width = self.size
        half, centre_x, centre_y = max(self.size) / 2, (width - 1) / 2, (height - 1) / 2
        extent, heat_extent = (
            (centre_x - reach, centre_x + reach, centre_y + reach, centre_y - reach) for reach in (half, self.span / 2)
        )
        figure = Figure(figsize=(7.2, 4.3))
        plain, heated = figure.subplots(
            1, 2, gridspec_kw={"left": 0.02, "right": 0.98, "bottom": 0.065, "top": 0.86, "wspace": 0.03}
        )
        plain.imshow(self.preview, extent=extent)
        heated.imshow(self.preview.mean(axis=2), extent=extent, cmap="gray", vmin=-0.3, vmax=1.1)
        heat = self.evidence.heat / max(np.abs(self.evidence.heat).max(), 1e-30)
        alpha = 0.8 * np.minimum(np.abs(heat), 1) ** 0.7
        heated.imshow(heat, extent=heat_extent, cmap="bwr", vmin=-1, vmax=1, alpha=alpha, interpolation="bicubic")
        outline = [withStroke(linewidth=3.5, foreground="black")]
        arrow = {"arrowstyle": "->", "color": _MARK, "linewidth": 1.5, "shrinkA": 8, "path_effects": outline}
        angle, period, length = self.evidence.angle, self.evidence.period, _ARROW * 2 * half
        turns = [] if angle is None else [angle] if period == 360 else [angle, angle + 180]
        for axes in (plain, heated):
            axes.plot(self.x, self.y, "o", color=_MARK, fillstyle="none", markersize=14, path_effects=outline)
            for radians in map(math.radians, turns):  # each arrow points to what is up after that turn
                tip = (self.x + length * math.sin(radians), self.y - length * math.cos(radians))
                axes.annotate("", tip, (self.x, self.y), arrowprops=arrow, annotation_clip=False)
            axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), xticks=[], yticks=[])
        where = f"x {self.x:.0f}, y {self.y:.0f}, {' or '.join(f'{turn:.0f}°' for turn in turns) or 'no clear angle'}"
        plain.set_xlabel(f"strongest evidence: {where}")
        heated.set_xlabel("red speaks for the label, blue against")
        label, name = (str(text).encode(errors="replace").decode() for text in (self.label, self.path))
        doubt = ", but unlike the training images" if self.unfamiliar else ""
        figure.suptitle(f"{label} ({self.probability:.1%}){doubt}", parse_math=False)
        name = name if len(name) <= _PATH_LENGTH else f"…{name[1 - _PATH_LENGTH :]}"
        figure.text(0.5, 0.885, name, ha="center", fontsize="small", parse_math=False)
        return figure


def check_explainable(model: ImageModel) -> None:
    if not hasattr(model.classifier, "explain"):
        raise ValueError("only a CNN has evidence at a position and an angle; train one with --model cnn")


def explain_file(model: ImageModel, path: StrPath) -> Explanation:
    """Classify one image file, and find the evidence for its label."""
    check_explainable(model)
    picture = read_image(path)
    image, oversized = model.preprocessing.prepare(picture, str(path))
    (answer,), (evidence,) = model.classify([Path(path)], [image], [oversized]), model.classifier.evidence(image[None])
    _, height, width = picture.samples.shape
    span = model.preprocessing.span(height, width)
    x, y = evidence.position(height, width, span)
    return Explanation(*answer, answer.unfamiliar, x, y, evidence, (height, width), span, _preview(picture.samples))


def _preview(pixels: np.ndarray) -> np.ndarray:
    """(side, side, 3) from 0 to 1: the first three channels, stretched so that a dim image shows."""
    square = fit_square(pixels[:3], min(max(pixels.shape[1:]), _SHOWN_SIDE))
    low, high = np.percentile(square, [0.05, 99.95])
    square = np.clip((square - low) / (high - low or 1), 0, 1)
    return np.resize(square, (3, *square.shape[1:])).transpose(1, 2, 0)
