"""Measure what missing pixels cost a classifier, and whether their fill tells it the class."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from rotsym_ext.data.folders import LabelledImages, load_labelled
from rotsym_ext.data.missing import fill_missing
from rotsym_ext.learn.scattering_svm import ScatteringClassifier


def holes(kind: str, side: int, rng: np.random.Generator) -> np.ndarray:
    """A tenth of a square."""
    if kind == "scattered":
        return rng.random((side, side)) < 0.1
    corner = np.add(*np.mgrid[:side, :side]) + 1 < side * 0.2**0.5
    return np.rot90(corner, rng.integers(4))


def errors(data: LabelledImages, count: int, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    chosen = rng.permutation(len(data.labels))[: 2 * count]
    clean, labels = data.images[chosen], data.labels[chosen]

    def error(model: ScatteringClassifier, images: np.ndarray) -> float:
        return float(np.mean(model.predict(images[count:]) != labels[count:]))

    def fit(images: np.ndarray) -> ScatteringClassifier:
        return ScatteringClassifier(random_state=seed).fit(images[:count], labels[:count])

    model = fit(clean)
    found = {"clean": error(model, clean)}
    # By class: half of the classes have holes in training, and the other half in the test.
    half = np.isin(labels, np.unique(labels)[::2])[:, None, None, None]
    for kind in ("corner", "scattered"):
        filled = np.stack([fill_missing(image, holes(kind, image.shape[-1], rng)) for image in clean])
        found[f"{kind}, in the test"] = error(model, filled)
        found[f"{kind}, in all"] = error(fit(filled), filled)
        found[f"{kind}, by class"] = error(fit(np.where(half, filled, clean)), np.where(half, clean, filled))
    return found


def main(
    folder: Annotated[Path, typer.Argument(help="With one sub-folder for each class.")],
    side: int = 32,
    count: Annotated[int, typer.Option(help="Images for training, and as many for testing.")] = 500,
    seeds: int = 3,
) -> None:
    data = load_labelled(folder, side=side)
    runs = [errors(data, count, seed) for seed in range(seeds)]
    for trial in runs[0]:
        percents = [100 * run[trial] for run in runs]
        print(f"{trial}: {np.mean(percents):.1f}% ({min(percents):.1f}-{max(percents):.1f})")


if __name__ == "__main__":
    typer.run(main)
