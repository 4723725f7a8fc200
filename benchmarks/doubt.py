"""Give some images another class's label, and count how many of them a report ranks among the most doubtful."""

import csv
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from rotsym_ext.data.folders import load_labelled
from rotsym_ext.learn.labelled import train_and_evaluate
from rotsym_ext.learn.model_file import estimator_class
from rotsym_ext.studies.report import write_report

GOAL = 0.85


def main(
    source: Annotated[Path, typer.Argument(help="A labelled set, such as the blood cells.")],
    report: Annotated[Path, typer.Argument(help="The folder for the report.")],
    model: str = "cnn",
    flip: bool = True,
    folds: int = 5,
    share: float = 0.02,
    seed: int = 0,
) -> None:
    data, rng = load_labelled(source, max_side=256 if model == "cnn" else 64), np.random.default_rng(seed)
    classes, targets = np.unique(data.labels, return_inverse=True)
    swapped = rng.choice(len(targets), round(share * len(targets)), replace=False)
    targets[swapped] = (targets[swapped] + rng.integers(1, len(classes), len(swapped))) % len(classes)

    classifier, start = estimator_class(model)(flip=flip, random_state=seed), time.process_time()
    training = train_and_evaluate(classifier, replace(data, labels=classes[targets]), folds=folds, seed=seed)
    fitted = time.process_time()
    write_report(training, report)
    print(f"CPU seconds: {fitted - start:.0f} for the fits, {time.process_time() - fitted:.1f} for the report")
    print(f"Error against the altered labels: {training.held_out.summary()}")

    with open(report / "images.csv", encoding="utf-8", newline="") as file:
        doubt = np.array([float(row["doubt"]) for row in csv.DictReader(file)])
    ranks = np.sort(1 + np.argsort(np.argsort(-doubt, kind="stable"))[swapped])
    found = ranks <= 2 * len(swapped)
    print(f"{found.sum()} of {len(swapped)} swapped labels are among the {2 * len(swapped)} most doubtful")
    print(f"{found.mean():.0%}, for a goal of {GOAL:.0%}. Their ranks: {' '.join(map(str, ranks))}")


if __name__ == "__main__":
    typer.run(main)
