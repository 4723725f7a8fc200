"""How well `find_copies` works on real images, how long it takes, and whether copies flatter the held-out error.

    python benchmarks/accuracy/copies.py recall DATA
    python benchmarks/accuracy/copies.py speed DATA
    python benchmarks/accuracy/copies.py errors DATA

DATA holds mnist/, the four idx files, and blood/, eurosat/, galaxies/ and rice/, each with one folder of JPEGs a class.
"""

import time
from pathlib import Path

import numpy as np
import typer
from copy_sets import EDITS, SIDES, as_array, chain, jpeg, originals, quarter, reflected

from rotsym_ext.data.folders import LabelledImages
from rotsym_ext.learn.evaluation.copies import find_copies
from rotsym_ext.learn.evaluation.holdout import hold_out
from rotsym_ext.learn.labelled import evaluate
from rotsym_ext.learn.scattering_svm import ScatteringClassifier

app = typer.Typer()


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


@app.command()
def recall(data: Path, count: int = 200) -> None:
    """The share of copies that join their original, and the false merges in sets without copies."""
    columns = []
    for name, side in SIDES.items():
        pictures, rng = originals(data, name, 1000)[0], np.random.default_rng(1)
        images, column = as_array(pictures, side), []
        for edit in EDITS.values():
            copies = as_array([edit(picture, rng) for picture in pictures[-count:]], side)
            found = find_copies(np.concatenate([images[-count:], copies]))
            column.append(f"{100 * np.mean(found[:count] == found[count:]):.0f}")
        sizes = [np.bincount(find_copies(images[:first])) for first in (100, 1000)]
        columns.append(column + [f"{each.sum() - len(each)} ({each.max()})" for each in sizes])
    row("copies found, %", *SIDES)
    for cells in zip([*EDITS, "false merges in 100 (largest set)", "in 1,000"], *columns, strict=True):
        row(*cells)


@app.command()
def speed(data: Path) -> None:
    """CPU seconds for 400 to 40,000 images."""
    rng, counts = np.random.default_rng(0), (400, 2500, 10_000, 40_000)
    pictures = originals(data, "mnist", max(counts))[0]
    digits = as_array(pictures, 28)
    sets = {
        "digits": lambda count: digits[:count],
        "half of them blank": lambda count: digits[:count] * (np.arange(count) % 2 == 0).reshape(-1, 1, 1, 1),
        "40 turned copies of each": lambda count: as_array(
            [reflected(pictures[n // 40], rng) for n in range(count)], 28
        ),
        "noise, 3×64×64": lambda count: rng.integers(0, 256, (count, 3, 64, 64), dtype=np.uint8),
    }
    row("images", *counts)
    for name, make in sets.items():
        seconds = []
        for images in map(make, counts):
            start = time.process_time()
            find_copies(images)
            seconds.append(f"{time.process_time() - start:.2f}")
        row(name, *seconds)


@app.command()
def errors(data: Path, name: str = "eurosat", count: int = 200, trials: int = 20) -> None:
    """The scattering model on `count` images, each also saved turned or mirrored, as JPEG, and turned by any angle."""
    pictures, labels = originals(data, name, 1500)
    images, results = as_array(pictures, 32), []
    for seed in range(trials):
        rng, classifier = np.random.default_rng(seed), ScatteringClassifier(flip=name != "galaxies", random_state=seed)
        rows, fresh = np.split(rng.permutation(len(images)), [count])
        edits = (quarter if classifier.flip else jpeg(90), jpeg(75), chain(reflected, jpeg(90)))
        copies = [as_array([edit(pictures[each], rng) for each in rows], 32) for edit in edits]
        X, y = np.concatenate([images[rows], *copies]), np.tile(labels[rows], 1 + len(edits))
        reported = evaluate(classifier, LabelledImages(X, y, None, None), seed=seed)
        truth = 1 - classifier.fit(X, y).score(images[fresh[:600]], labels[fresh[:600]])
        held = hold_out(y, np.arange(len(y)), 0.2, rng)
        by_file = 1 - classifier.fit(X[~held], y[~held]).score(X[held], y[held])
        results.append((truth, reported.error, by_file, reported.interval[0] <= truth <= reported.interval[1]))
    *means, covered = np.mean(results, axis=0)
    row("set", "error on fresh images", "reported", "with a split by file", "intervals that cover")
    row(name, *(f"{mean:.1%}" for mean in means), f"{covered * trials:.0f} of {trials}")


if __name__ == "__main__":
    app()
