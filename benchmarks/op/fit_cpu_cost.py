"""Time random shapes under each CPU override, refit the cost model, and print csrc/cpu/planner/coefficients.h anew."""

import itertools
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import typer
from fit_gpu_cost import DECLARATION, LOOSE, refit
from gpu_cost_samples import DTYPES, options_of
from workloads import Workload, random_workload

from rotsym_ext import _native
from rotsym_ext._native import Algorithm, BackwardTiles, Layout
from rotsym_ext.benchmarking.timing import median_seconds
from rotsym_ext.ops.backends import cpu
from rotsym_ext.ops.plan import checked_plan

HEADER = Path(__file__).resolve().parents[2] / "csrc/cpu/planner/coefficients.h"
LAYOUTS, ALGORITHMS = [Layout.many_lanes, Layout.one_lane], [Algorithm.direct, Algorithm.winograd, Algorithm.row_pairs]
TILES = [BackwardTiles.by_winner, BackwardTiles.dense_boxes, BackwardTiles.sparse_boxes]


class Sample(NamedTuple):
    machine: str  # the instruction set and dtype, which set the time of a multiply-add
    shape: int
    backward: bool
    seconds: float


def time_passes(workload: Workload, dtype: torch.dtype, costs: _native.CpuCostSamples) -> Iterator[tuple[bool, float]]:
    """Whether each forced pass is backward, and its seconds. The planner's estimate for it is added to `costs`."""
    inputs, options, batch = workload.inputs("cpu"), options_of(workload), workload.images[0]
    needed, inputs = [x.requires_grad for x in inputs], [x.detach().to(dtype) for x in inputs]
    plan = checked_plan(inputs, options)
    values, indices = cpu.forward(plan, inputs, options)
    grad, runner = torch.ones_like(values), cpu.runner(values)

    def forward() -> torch.Tensor:
        return cpu.forward(plan, inputs, options)[0]

    def backward() -> torch.Tensor:
        return cpu.backward(plan, grad, indices, inputs, needed, options)[-1]

    try:
        for layout, algorithm in itertools.product(LAYOUTS, ALGORITHMS):
            _native.override_cpu(layout, BackwardTiles.cheapest, algorithm)
            costs.add_forward(runner, plan, batch)
            yield False, median_seconds(forward, "cpu", budget=0.01)
            for tiles in TILES:
                _native.override_cpu(layout, tiles, algorithm)
                costs.add_backward(runner, plan, batch, grad.data_ptr(), indices.data_ptr())
                yield True, median_seconds(backward, "cpu", budget=0.01)
    finally:
        _native.override_cpu(Layout.cheapest, BackwardTiles.cheapest, Algorithm.cheapest)


def in_seconds(costs: _native.CpuCostSamples, samples: list[Sample]) -> Callable[[np.ndarray], list[float]]:
    """The estimates under given coefficients, each machine's scaled by the factor that best fits its timings."""
    _, machines = np.unique([sample.machine for sample in samples], return_inverse=True)
    seconds = np.array([sample.seconds for sample in samples])

    def estimate(coefficients: np.ndarray) -> list[float]:
        multiply_adds = np.array(costs.costs(coefficients.tolist()))
        scales = np.exp(np.bincount(machines, np.log(seconds / multiply_adds)) / np.bincount(machines))
        return list(multiply_adds * scales[machines])

    return estimate


def quality(samples: list[Sample], estimates: list[float], backward: bool) -> str:
    """How near the estimates are, and how the override with the lowest estimate compares with the fastest."""
    by_shape: dict[int, list[tuple[float, float]]] = {}
    for sample, estimate in zip(samples, estimates, strict=True):
        if sample.backward == backward:
            by_shape.setdefault(sample.shape, []).append((estimate, sample.seconds))
    pairs = np.array(list(by_shape.values()))  # (shapes, overrides, 2)
    estimated, seconds = pairs[..., 0], pairs[..., 1]
    slowdowns = seconds[np.arange(len(pairs)), estimated.argmin(1)] / seconds.min(1)
    return (
        f"median error {np.median(np.abs(estimated / seconds - 1)):.0%}; chooses the fastest in "
        f"{np.mean(slowdowns == 1):.0%} of shapes, within 10% of it in {np.mean(slowdowns < 1.1):.0%}, "
        f"and is at worst {slowdowns.max():.2f} times as slow"
    )


def main(shapes: int = 400, multiplications: float = 1e9, targets: str = "", seed: int = 0) -> None:
    """Times one thread. The shapes take turns among --targets, such as avx512,avx2. The report goes to stderr."""
    source = HEADER.read_text()
    current = {name: float(value) for name, value in DECLARATION.findall(source)}
    if list(current.values()) != _native.CPU_COEFFICIENTS:
        raise SystemExit(f"The extension was not built from {HEADER} as it is. Rebuild it first.")
    torch.set_num_threads(1)
    names = itertools.cycle((targets or _native.cpu_target()).split(","))
    rng, costs, samples = random.Random(seed), _native.CpuCostSamples(), []
    with typer.progressbar(range(shapes), label="Timing", file=sys.stderr) as progress:
        for shape in progress:
            workload, dtype, target = random_workload(rng, multiplications), rng.choice(DTYPES), next(names)
            _native.set_cpu_target(target)
            samples += [Sample(f"{target} {dtype}", shape, *timing) for timing in time_passes(workload, dtype, costs)]

    estimate, start = in_seconds(costs, samples), np.array(list(current.values()))
    fit = refit(estimate, np.array([sample.seconds for sample in samples]), start)
    for backward, (model, values) in itertools.product((False, True), {"present": start, "refit": fit.values}.items()):
        report = quality(samples, estimate(values), backward)
        print(f"{'backward' if backward else 'forward'}, {model}: {report}", file=sys.stderr)
    loose = [name for name, error in zip(current, fit.errors, strict=True) if error > LOOSE]
    print("barely determined:", ", ".join(loose) or "none", file=sys.stderr)
    rounded = (f"{float(f'{value:.3g}'):g}" for value in fit.values)
    print(DECLARATION.sub(lambda line: f"{line[1]} = {next(rounded)};", source), end="")


if __name__ == "__main__":
    typer.run(main)
