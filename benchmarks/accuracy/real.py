"""Error, calibration, time and memory on real image files, beside a DINOv2 probe and a fine-tuned ResNet-18.

    OMP_NUM_THREADS=1 python benchmarks/accuracy/real.py DATA -o real.jsonl
    OMP_NUM_THREADS=1 python benchmarks/accuracy/real.py DATA -o real.jsonl --labels 100 --seeds 1

DATA holds blood/, galaxies/, solar/ (which solar.py writes) and eurosat/, each with one folder per class. Each finished
fit is added to the output file, and those already there are not run again. It downloads the two pretrained models.
"""

import argparse
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Memory
from results import Cells, Results
from scipy.stats import gmean

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.data.folders import load_labelled
from rotsym_ext.learn.labelled import train_model

FLIP = {"blood": True, "galaxies": False, "solar": True, "eurosat": True, "rice": True}
OURS, PEERS = {"default": None, "backbone": "facebook/dinov2-small"}, ("probe", "resnet")
TEST = slice(400, 900)  # of the shuffled files. Training takes the first, and the rest are left for tuning
BINS = 10


class Ours:
    """As `rotsym train --holdout 0` and `rotsym predict`."""

    def __init__(self, flip: bool, seed: int, backbone: str | None) -> None:
        self.classifier = RotationInvariantClassifier(flip, seed, backbone=backbone, device="cpu")

    def fit(self, paths: list[Path], _: np.ndarray) -> None:
        with tempfile.TemporaryDirectory() as root:
            for path in paths:
                Path(root, path.parent.name).mkdir(exist_ok=True)
                shutil.copy(path, Path(root, path.parent.name))
            self.model = train_model(self.classifier, load_labelled(root))

    def predict_proba(self, paths: list[Path]) -> np.ndarray:
        return np.array([answer.probabilities for answer in self.model.predict(paths)])


def build(method: str, flip: bool, seed: int, cache: str) -> Any:
    if method in OURS:
        return Ours(flip, seed, OURS[method])
    from pretrained_peers import FineTunedResNet, Probe  # the default's memory should not count transformers

    return Probe(Memory(cache, verbose=0)) if method == "probe" else FineTunedResNet(flip, seed)


def split(folder: Path, labels: int) -> list[tuple[list[Path], np.ndarray]]:
    """The training files and the test files, with their classes' numbers. Every seed gets the same."""
    paths = sorted(folder.glob("*/*"))
    paths = [paths[row] for row in np.random.default_rng(0).permutation(len(paths))]
    targets = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return [(paths[rows], targets[rows]) for rows in (slice(labels), TEST)]


def quality(probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """The error, and the expected calibration error over bins of equal width."""
    right, confidence = probabilities.argmax(1) == targets, probabilities.max(1)
    gaps = np.bincount(np.minimum(confidence * BINS, BINS - 1).astype(int), confidence - right)
    return {"error": float(1 - right.mean()), "ece": float(np.abs(gaps).sum() / len(right))}


def measure(folder: Path, labels: int, method: str, seed: int, cache: str) -> dict[str, float]:
    """Time and memory are the fit's, reading included. It needs a process of its own, for the peak."""
    training, (paths, targets) = split(folder, labels)
    model, start = build(method, FLIP[folder.name], seed, cache), time.process_time()
    model.fit(*training)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return quality(model.predict_proba(paths), targets) | {"seconds": seconds, "megabytes": peak}


def report(cells: Cells) -> None:
    print("| set | labels | method | error | each seed | ECE | fit, CPU | peak memory |\n" + "|---" * 8 + "|")
    errors = {}
    for key, runs in sorted(cells.items()):
        errors[key], ece, seconds, peak = (
            np.mean([run[name] for run in runs if name in run]) for name in ("error", "ece", "seconds", "megabytes")
        )
        seeds = " ".join(f"{100 * run['error']:.1f}" for run in runs)
        print("|", *(f"{each} |" for each in key), end=" ")
        print(f"{errors[key]:.1%} | {seeds} | {ece:.3f} | {seconds:.0f} s | {peak:.0f} MB |")
    for labels, method in product(sorted({labels for _, labels, _ in errors}), OURS):
        names = [name for name in FLIP if all((name, labels, each) in errors for each in (method, *PEERS))]
        ratios = [
            (errors[name, labels, method] + 0.01) / (min(errors[name, labels, peer] for peer in PEERS) + 0.01)
            for name in names
        ]
        if names:
            print(f"score of {method} at {labels} labels: {gmean(ratios):.2f}, on {', '.join(names)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=FLIP, default=[name for name in FLIP if name != "rice"])
    parser.add_argument("--methods", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--labels", type=int, choices=range(1, TEST.start + 1), default=TEST.start, metavar="1-400")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    results = Results(options.output, "cpu")
    with tempfile.TemporaryDirectory() as cache:
        for seed, name, method in product(range(options.seeds), options.sets, options.methods):
            key = name, options.labels, method, seed
            if key not in results and not (method == "probe" and seed):  # the probe draws no random numbers
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    results.add(key, pool.submit(measure, options.data / name, *key[1:], cache).result())
    report(results.cells())


if __name__ == "__main__":
    main()
