"""What a report adds to its fits, in time and memory, and the size of its page.

Everything that `--report` does beyond `--folds` is timed in a new process, so that its imports count. The fits are
not timed, and so are short: a report's cost does not depend on how well the model has learned, except that a poor one
fills both galleries.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

GOAL_SECONDS = 10
# images, classes, side, model
GENERATED = [(400, 8, 256, "cnn"), (400, 8, 64, "scattering"), (10_000, 100, 32, "cnn")]


def measure(source: Path, kind: str, backbone: str | None) -> str:
    from rotsym_ext.data.folders import load_labelled
    from rotsym_ext.learn.labelled import train_and_evaluate
    from rotsym_ext.learn.model_file import estimator_class

    classifier = estimator_class(kind)(flip=True, random_state=0)
    if kind == "cnn":
        classifier.set_params(epochs=1, crop=1, max_size=64, **({"backbone": backbone} if backbone else {}))
    training = train_and_evaluate(classifier, load_labelled(source), folds=2)
    peak, wall, cpu = _peak_megabytes(), time.perf_counter(), time.process_time()

    from rotsym_ext.studies.report import write_report

    with tempfile.TemporaryDirectory() as folder:
        size = write_report(training, folder).stat().st_size
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    shape = "×".join(map(str, training.data.images.shape))
    return (
        f"{shape:16} {len(training.counts):7} {kind:11} {wall:6.1f} {cpu:6.1f} "
        f"{_peak_megabytes() - peak:8.0f} {size / 1e6:8.2f}  {'met' if wall <= GOAL_SECONDS else 'MISSED'}"
    )


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main(
    sources: Annotated[list[Path] | None, typer.Argument(help="Labelled sets, in place of generated noise.")] = None,
    backbone: str | None = None,
) -> None:
    print(f"{'images':16} classes {'model':11} wall s  CPU s added MB  page MB  goal of {GOAL_SECONDS} s")
    with tempfile.TemporaryDirectory() as folder:
        cases = [(source, kind) for source in sources or [] for kind in ("cnn", "scattering")]
        for number, (count, classes, side, kind) in enumerate([] if sources else GENERATED):
            images = np.random.default_rng(0).integers(256, size=(count, 3, side, side), dtype=np.uint8)
            cases.append((Path(folder, f"{number}.npz"), kind))
            np.savez(cases[-1][0], images=images, labels=np.arange(count) % classes)
        for source, kind in cases:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(measure, source, kind, backbone).result(), flush=True)


if __name__ == "__main__":
    typer.run(main)
