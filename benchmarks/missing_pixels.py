"""Measure what missing pixels cost a classifier, and whether their fill tells it the class."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from rotsym_ext.data.folders import load_labelled
from rotsym_ext.data.missing import fill_missing
from rotsym_ext.learn.scattering_svm import ScatteringClassifier


def holes(kind: str, side: int, rng: np.random.Generator) -> np.ndarray:
    """A tenth of a square."""
    if kind == "scattered":
        return rng.random((side, side)) < 0.1
    corner = np.add(*np.mgrid[:side, :side]) + 1 < side * 0.2**0.5
    return np.rot90(corner, rng.integers(4))


def main(
    folder: Annotated[Path, typer.Argument(help="With one sub-folder for each class.")],
    side: int = 32,
    count: Annotated[int, typer.Option(help="Images for training, and as many for testing.")] = 500,
    seed: int = 0,
) -> None:
    rng = np.random.default_rng(seed)
    data = load_labelled(folder, side=side)
    chosen = rng.permutation(len(data.labels))[: 2 * count]
    clean, labels = data.images[chosen], data.labels[chosen]

    def error(model: ScatteringClassifier, images: np.ndarray) -> str:
        return f"{np.mean(model.predict(images[count:]) != labels[count:]):.1%}"

    def fit(images: np.ndarray) -> ScatteringClassifier:
        return ScatteringClassifier(random_state=seed).fit(images[:count], labels[:count])

    model = fit(clean)
    print(f"clean: {error(model, clean)}")
    # In the last trial, half of the classes have holes in training and the other half in the test.
    half = np.isin(labels, np.unique(labels)[::2])[:, None, None, None]
    for kind in ("corner", "scattered"):
        filled = np.stack([fill_missing(image, holes(kind, side, rng)) for image in clean])
        by_class = error(fit(np.where(half, filled, clean)), np.where(half, clean, filled))
        print(f"{kind}: in the test {error(model, filled)}, in all {error(fit(filled), filled)}, by class {by_class}")


if __name__ == "__main__":
    typer.run(main)
