"""Test error and fit time of the estimator beside a steerable CNN, a plain CNN and the scattering classifier.

    python benchmarks/accuracy/run.py DATA -o results.jsonl
    python benchmarks/accuracy/run.py DATA -o results.jsonl --labels 50 100 200 500 1000 --plot curves.png

DATA holds mnist/ (the four idx files) and eurosat/ (one folder of RGB tiles per class). Each finished fit is added to
the output file, and those already there are not run again.
"""

import argparse
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from peers import Peer, SteerableCNN, plain_cnn
from results import Cells, Results
from sets import SETS, Part, Set, draw

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.learn.scattering_svm import ScatteringClassifier

METHODS = ("rotsym", "steerable", "plain", "scattering")
MAX_PEER_EPOCHS = 100  # the estimator's own limit


def build(method: str, case: Set, labels: int, seed: int, device: str) -> Any:
    if method == "rotsym":
        return RotationInvariantClassifier(case.flip, seed, device=device)
    if method == "scattering":
        return ScatteringClassifier(flip=case.flip, random_state=seed)
    epochs = min(round(case.peer_epochs * case.labels / labels), MAX_PEER_EPOCHS)
    return Peer(SteerableCNN if method == "steerable" else plain_cnn, epochs, case.flip, seed, device)


def measure(model: Any, training: Part, test: Part, device: str) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    model.fit(*training)
    if device == "cuda":
        torch.cuda.synchronize()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    probabilities = model.predict_proba(test[0])
    return {
        "error": float((probabilities.argmax(1) != test[1]).mean()),
        "expected_error": float(1 - probabilities.max(1).mean()),
        # On one thread, CPU time is the same figure without the machine's other work in it.
        "seconds": cpu if (device, torch.get_num_threads()) == ("cpu", 1) else wall,
    }


def report(cells: Cells, plot: Path | None) -> None:
    means = {
        key: {name: np.mean([run[name] for run in runs]) for name in ("error", "expected_error", "seconds")}
        for key, runs in sorted(cells.items())
    }
    print("| set | labels | method | error | each seed | error it expects | fit | error, time over steerable |")
    print("|---" * 8 + "|")
    for (name, labels, method), mean in means.items():
        peer = means.get((name, labels, "steerable"))
        ratios = ", ".join(f"{mean[key] / peer[key]:.2f}" for key in ("error", "seconds")) if peer else ""
        seeds = " ".join(f"{100 * run['error']:.2f}" for run in cells[name, labels, method])
        figures = f"{mean['error']:.2%} | {seeds} | {mean['expected_error']:.1%} | {mean['seconds']:.1f} s"
        print(f"| {name} | {labels} | {method} | {figures} | {ratios} |")
    if plot is not None:
        draw_curves(means, plot)


def draw_curves(means: dict[tuple[str, int, str], dict[str, Any]], path: Path) -> None:
    counts = {name: sorted({labels for other, labels, _ in means if other == name}) for name in SETS}
    counts = {name: labels for name, labels in counts.items() if len(labels) > 1}
    figure = Figure(figsize=(4 * len(counts), 3.4), layout="constrained")
    for axes, (name, labels) in zip(figure.subplots(1, len(counts), squeeze=False)[0], counts.items(), strict=True):
        for method in METHODS:
            errors = [100 * means.get((name, count, method), {"error": np.nan})["error"] for count in labels]
            axes.loglog(labels, errors, "o-", label=method)
        axes.set(title=name, xlabel="labelled images", ylabel="test error, %")
        axes.set_xticks(labels, map(str, labels))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--labels", nargs="+", type=int, help="numbers of training images; by default each set's own")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for the three CNNs")
    parser.add_argument("--plot", type=Path, help="where to save the learning curves")
    options = parser.parse_args()

    torch.optim.AdamW([torch.zeros(1)])  # its first use imports for seconds, which is no part of a peer's fit
    results = Results(options.output, options.device)
    for name in options.sets:
        case = SETS[name]
        pool, test = case.load(options.data)
        for labels, seed, method in product(options.labels or [case.labels], range(options.seeds), options.methods):
            if (name, labels, method, seed) not in results:
                model = build(method, case, labels, seed, options.device)
                figures = measure(model, draw(pool, labels, seed), test, options.device)
                results.add((name, labels, method, seed), figures)
    report(results.cells(), options.plot)


if __name__ == "__main__":
    main()
