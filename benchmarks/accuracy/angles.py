"""How often `explain` gives an angle, and how far that is from the one by which the image was turned.

    python benchmarks/accuracy/angles.py DATA

DATA holds mnist/, the four idx files. A class's zero is the one that fits its test images best.
"""

from pathlib import Path

import numpy as np
import typer
from scipy.ndimage import rotate
from sets import SETS, draw

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.data import make_squares, read_mnist
from rotsym_ext.data.squares import draw_scenes

# Images, their labels, and how far each has been turned counter-clockwise.
Turned = tuple[np.ndarray, np.ndarray, np.ndarray]


def notches(_: Path, seed: int) -> Turned:
    """Scenes with one cut square, and the direction of its notch."""
    outlines, _, cut = draw_scenes(1000, np.random.default_rng(100 + seed))
    rows = cut.sum(1) == 1
    shapes = outlines[rows, cut[rows].argmax(1)]
    right, down = (shapes[:, 3] - shapes[:, 0]).T
    images, labels = (tensor.numpy()[rows] for tensor in make_squares(1000, 32, 100 + seed))
    return images, labels, np.degrees(np.arctan2(-down, right))


def digits(data: Path, seed: int) -> Turned:
    """The writer's slant is unknown, so it counts as error."""
    images, labels = (tensor.numpy()[60_000 + 400 * seed :][:400] for tensor in read_mnist(data / "mnist"))
    angles = np.random.default_rng(seed).uniform(0, 360, len(images))
    views = [rotate(image[0] / 255, angle, reshape=False, order=1) for image, angle in zip(images, angles, strict=True)]
    return np.array(views)[:, None], labels, angles


def errors(sums: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """How far each of one class's sums of true and reported angle lies from their circular median."""
    gaps = np.abs((sums[:, None] - np.arange(360) + periods[:, None] / 2) % periods[:, None] - periods[:, None] / 2)
    return gaps[:, gaps.sum(0).argmin()]


def main(data: Path, first_seed: int = 3, seeds: int = 4) -> None:
    """The thresholds were chosen on the seeds 0, 1, 2, 7 and 8."""
    print("| set | seed | given an angle | median error | over 30° |\n" + "|---" * 5 + "|")
    for name, make in {"squares": notches, "digits": digits}.items():
        case = SETS[name]
        pool, _ = case.load(data)
        for seed in range(first_seed, first_seed + seeds):
            model = RotationInvariantClassifier(case.flip, seed).fit(*draw(pool, case.labels, seed))
            images, labels, truth = make(data, seed)
            angles, periods = np.array([(each.angle, each.period) for each in model.explain(images)], dtype=float).T
            given = ~np.isnan(angles)
            classes = [given & (labels == label) for label in np.unique(labels[given])]
            off = np.array([gap for rows in classes for gap in errors((angles + truth)[rows], periods[rows])])
            figures = f"{np.median(off):.1f}° | {(off > 30).mean():.1%}" if len(off) else "|"
            print(f"| {name} | {seed} | {given.mean():.0%} | {figures} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
