"""The demonstration: train F4 once, test it, and draw where and at what angle it found its evidence."""

import math
import time
from dataclasses import dataclass, replace
from typing import cast

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

from ..arguments import whole_number
from ..data.mnist import SIDE, load_mnist_rot
from ..files import StrPath
from ..learn.training import error_rate, predict, resolve_device, squared_error, train
from ..nn import RotateConvMax
from ..outputs import check_figure_path
from .figures import save_figure
from .paper import DIGITS, RECIPE, Candidate, published
from .runs import MAX_SEED
from .sources import Digits, Squares

NETWORK = Candidate("f4", level=3, width=4, depth=2, count=8)  # the largest of the study's
SAMPLES = 400
COLUMNS = 8
RING = 5  # pixels


@dataclass(frozen=True)
class Demo:
    """What a demonstration measured. `paper` holds the published median and IQR for the same task."""

    data: str
    device: str
    train_images: int
    train_seconds: float
    test_images: int
    error: float
    paper: dict[str, float]


def run_demo(
    picture: StrPath,
    mnist: StrPath | None = None,
    *,
    seed: int = 0,
    epochs: int | None = None,
    device: str | torch.device | None = None,
) -> Demo:
    """Train on squares, or on rotated 4 against 9 if `mnist` is given, and save a picture of test images."""
    whole_number("seed", seed, 0, MAX_SEED)
    recipe = RECIPE if epochs is None else replace(RECIPE, epochs=epochs)
    check_figure_path(picture)
    device = resolve_device(device)
    source = Squares() if mnist is None else Digits(load_mnist_rot(mnist, DIGITS))
    side, classes = (32, ("whole", "cut")) if mnist is None else (SIDE, tuple(map(str, DIGITS)))
    source.check(side, SAMPLES)
    sample = source.draw(side, SAMPLES, seed)
    model = NETWORK.build(torch.Generator().manual_seed(seed)).to(device)
    start = time.perf_counter()
    train(model, sample.train_images, sample.train_labels, squared_error, recipe, seed=seed)
    seconds = time.perf_counter() - start
    error = error_rate(predict(model, sample.test_images), sample.test_labels)
    rows = torch.cat([(sample.test_labels == label).nonzero()[: 2 * COLUMNS, 0] for label in (1, 0)])
    figure = _draw(cast(RotateConvMax, model.features), sample.test_images[rows], sample.test_labels[rows], classes)
    save_figure(figure, picture, dpi=100)
    paper = published(source.name, side, SAMPLES, NETWORK.model)
    assert paper is not None
    return Demo(source.description, device.type, SAMPLES, seconds, len(sample.test_labels), error, paper)


@torch.no_grad()
def _draw(layer: RotateConvMax, images: Tensor, labels: Tensor, classes: tuple[str, ...]) -> Figure:
    values, indices = layer.max(images.to(layer.readout.device))
    height, width = images.shape[2:]
    xs, ys, angles, _ = (part[:, 0].tolist() for part in layer.locate(indices.cpu(), (height, width)))
    figure = Figure(figsize=(1.4 * COLUMNS, 6.9))
    panels = figure.subplots(4, COLUMNS, gridspec_kw={"left": 0.01, "right": 0.99, "top": 0.88, "bottom": 0.01})
    for axes in panels.flat:
        axes.set(xticks=[], yticks=[])
    rows = zip(panels.flat, images, labels.tolist(), values[:, 0].tolist(), xs, ys, angles, strict=False)
    for axes, image, label, value, x, y, angle in rows:
        axes.imshow(image[0].numpy(), cmap="gray", vmin=0, vmax=1)
        found = value >= 0.5
        title = f"{classes[label]}: {value:.2f}"
        if value > 0:  # else nothing was found, and the winner is merely the first of many silent positions
            _mark(axes, x, y, angle, "darkorange" if found else "dodgerblue")
            title += f" at {angle:.0f}°"
        axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
        axes.set_title(title, fontsize=9, color="black" if found == label else "red")
    figure.suptitle(
        f"Test images with their true class, the estimate of P({classes[1]}) and the winning angle; red is an error.\n"
        "Ring: the winning position, orange from 1/2 up. Arrow: the winning view's up. No ring: no score above 0.",
        fontsize=11,
    )
    return figure


def _mark(axes: Axes, x: float, y: float, angle: float, colour: str) -> None:
    """A ring that leaves the evidence visible, and an arrow from its rim."""
    axes.add_patch(Circle((x, y), RING, fill=False, color=colour, linewidth=1.5))
    # The view turns the image counter-clockwise, so its "up" lies as far clockwise in the image.
    dx, dy = RING * math.sin(math.radians(angle)), -RING * math.cos(math.radians(angle))
    axes.arrow(x + dx, y + dy, dx / 2, dy / 2, color=colour, width=0.2, head_width=1.5, head_length=1.5, clip_on=False)
