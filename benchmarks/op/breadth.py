"""Time the fused op on randomly drawn shapes, and print its worst ratios to the fastest plain PyTorch."""

import random
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
import typer
from contenders import as_graph, check_agreement, make_network, make_step, require_fair_setup
from workloads import Workload, random_workload

GOALS = {"cpu": (2, 3), "cuda": (1, 2)}  # inference, forward plus backward
SAFE_MARGIN = 2  # times a goal, past which a shape is not worth compiling


def median_seconds(step: Callable[[], torch.Tensor], device: str, budget: float = 0.05) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < budget:
        start = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times[1:])


def describe(workload: Workload) -> str:
    options = workload.options
    layers = zip(workload.channels, workload.kernels, options["strides"], strict=True)
    flags = [name for name in ("expand", "per_view") if options[name]] + ["input gradient"] * workload.input_gradient
    return (
        f"{'×'.join(map(str, workload.images))}, {options['angles']} angles, "
        f"{' '.join(f'{c}k{k}' + f's{s}' * (s > 1) for c, k, s in layers)}, {workload.heads} heads, "
        + ", ".join([f"{options['groups']} groups", f"bound {options['bound']}", *flags])
    )


def measure(workload: Workload, contender: str, device: str, graphs: bool) -> list[float]:
    """Seconds for inference, and for forward plus backward."""
    inputs, network = workload.inputs(device), make_network(contender, workload, device)
    steps = [make_step(network, inputs, training) for training in (False, True)]
    check_agreement(steps[0](), make_step(make_network("fused", workload, device), inputs, False)())
    return [median_seconds(as_graph(step) if graphs else step, device) for step in steps]


def main(
    seed: int = 0, count: int = 40, worst: int = 8, device: str = "cpu", compiled: bool = False, graphs: bool = False
) -> None:
    """--compiled adds torch.compile to the baselines of the shapes that are near a goal, at half a minute for each.

    --graphs replays CUDA graphs on both sides.
    """
    require_fair_setup(device)
    rng, goals, rows = random.Random(seed), np.array(GOALS[device]), []
    for _ in range(count):
        workload = random_workload(rng)
        ours, *others = (measure(workload, name, device, graphs) for name in ("fused", "eager", "channels-last"))
        if compiled and any(np.min(others, 0) / ours < SAFE_MARGIN * goals):
            others.append(measure(workload, "compiled", device, graphs))
        rows.append((np.min(others, 0) / ours, ours, describe(workload)))

    print("inference / forward plus backward: ratio, fused milliseconds")
    for ratios, seconds, name in sorted(rows, key=lambda row: min(row[0] / goals))[:worst]:
        print(f"{ratios[0]:5.1f} /{ratios[1]:5.1f}  {1e3 * seconds[0]:7.2f} /{1e3 * seconds[1]:7.2f}  {name}")
    table = np.array([row[0] for row in rows])
    print("median of {}: {:.1f} / {:.1f}".format(count, *np.median(table, 0)), end="; ")
    print("worst: {:.1f} / {:.1f}".format(*table.min(0)), end="; ")
    print("below {} / {}: {} / {}".format(*goals, *(table < goals).sum(0)))


if __name__ == "__main__":
    typer.run(main)
