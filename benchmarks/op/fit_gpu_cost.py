"""Time random shapes on each CUDA route, refit the cost model, and print csrc/cuda/planner/coefficients.h anew."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import typer
from gpu_cost_samples import Sample, cost_samples, draw_samples, measure_seconds
from scipy.optimize import least_squares

from rotsym_ext.ops.backends.gpu import gpu_at

HEADER = Path(__file__).resolve().parents[2] / "csrc/cuda/planner/coefficients.h"
DECLARATION = re.compile(r"(?<=double )(\w+) = ([^;]+);")
PRIOR = 0.02  # a change of a coefficient by a factor e weighs as much as this relative error in one timing
OUTLIER = 0.1  # a relative error past which a timing counts less
LOOSE = 0.25  # a relative standard error past which the timings do not determine a coefficient


class Fit(NamedTuple):
    values: np.ndarray
    errors: np.ndarray  # relative standard errors


def declared(kernels: Any) -> dict[str, float]:
    """The header's coefficients, in the order in which the extension takes them."""
    values = {name: float(value) for name, value in DECLARATION.findall(HEADER.read_text())}
    if list(values.values()) != kernels.COEFFICIENTS:
        raise SystemExit(f"The extension was not built from {HEADER} as it is. Rebuild it first.")
    return values


def refit(estimate: Callable[[np.ndarray], list[float]], cycles: np.ndarray, start: np.ndarray) -> Fit:
    """Least squares on logarithms, since the planner compares ratios. What no timing depends on stays at `start`."""

    def residuals(change: np.ndarray) -> np.ndarray:
        return np.concatenate([np.log(estimate(start * np.exp(change)) / cycles), PRIOR * change])

    found = least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=OUTLIER, ftol=1e-4)
    noise = max(PRIOR, float(np.std(found.fun[: len(cycles)])))
    return Fit(start * np.exp(found.x), noise * np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac))))


def header_with(values: np.ndarray) -> str:
    digits = (np.format_float_positional(value, 3, fractional=False, trim="-") for value in values)
    return DECLARATION.sub(lambda line: f"{line[1]} = {next(digits)};", HEADER.read_text())


def error_table(samples: list[Sample], cycles: np.ndarray, before: list[float], after: list[float]) -> str:
    routes, errors = np.array([sample.route for sample in samples]), np.abs(np.array([before, after]) / cycles - 1)
    lines = ["route: timings, median error before and after"]
    for route in np.unique(routes):
        medians = np.median(errors[:, routes == route], 1)
        lines.append(f"{route}: {np.sum(routes == route)}, {medians[0]:.1%}, {medians[1]:.1%}")
    return "\n".join(lines)


def main(shapes: int = 300, schedules: int = 12, seed: int = 0) -> None:
    """Each of --shapes networks is timed on cuDNN and under --schedules schedules. The report goes to stderr."""
    if not torch.cuda.is_available():
        raise SystemExit("Refitting the cost model needs a GPU.")
    gpu, properties = gpu_at(0), torch.cuda.get_device_properties(0)
    current = declared(gpu.kernels)
    start, samples = np.array(list(current.values())), draw_samples(gpu, shapes, schedules, seed)
    with typer.progressbar(samples, label=f"Timing on {properties.name}", file=sys.stderr) as progress:
        cycles = np.array([measure_seconds(sample) for sample in progress]) * properties.clock_rate * 1e3  # of kHz
    estimate = cost_samples(gpu, samples).cycles
    fit = refit(estimate, cycles, start)
    loose = [name for name, error in zip(current, fit.errors, strict=True) if error > LOOSE]
    print(error_table(samples, cycles, estimate(start), estimate(fit.values)), file=sys.stderr)
    print("barely determined:", ", ".join(loose) or "none", file=sys.stderr)
    print(header_with(fit.values), end="")


if __name__ == "__main__":
    typer.run(main)
