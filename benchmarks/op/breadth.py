"""Time randomly drawn shapes, and print the worst ratios to the fastest baseline."""

import random
from typing import Annotated

import numpy as np
import typer
from common import baselines_in, start_worker
from random_models import random_model
from torch import Tensor, nn
from workloads import Workload, random_workload, with_random_options

from rotsym_ext.benchmarking.settings import EAGER, MODES, OURS, Settings

KINDS = ("op", "options", "dense", "wrapper")  # a seed's remainder picks its kind
GOALS = {"cpu": (2, 3), "cuda": (1, 2)}  # inference, forward plus backward
WRAPPER_GOALS = (0.95, 0.95)
SAFE_MARGIN = 2  # times a goal, past which a shape is not worth compiling or exporting
MULTIPLICATIONS, ACTIVATIONS = 3e9, 6e7


def command(workload: Workload) -> str:
    """The arguments by which `rotsym bench` times the same."""
    values = {"images": "x".join(map(str, workload.images)), "channels": workload.channels, "kernels": workload.kernels}
    values |= {"heads": workload.heads, **workload.options}
    values["no_expand"] = not values.pop("expand")
    values |= {"dense": workload.dense, "input_gradient": workload.input_gradient}
    words = []
    for name, value in values.items():
        if value is not False:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            words += [f"--{name.replace('_', '-')}", *[text.lower()] * (value is not True)]
    return " ".join(["rotsym bench", *words])


def draw(seed: int, size: float, device: str) -> tuple[nn.Module, Tensor, str]:
    rng, kind, limits = random.Random(seed), KINDS[seed % len(KINDS)], (size * MULTIPLICATIONS, size * ACTIVATIONS)
    if kind == "wrapper":
        model, images, description = random_model(rng, *limits)
        return model.to(device), images.to(device), description
    workload = random_workload(rng, *limits)
    if kind != "op":
        workload = with_random_options(workload, rng, dense=kind == "dense")
    return *workload.build(device), command(workload)


def main(
    seed: Annotated[int, typer.Option(help="Of the first shape. Each later one takes the next.")] = 0,
    count: int = 40,
    kinds: Annotated[str, typer.Option(help="Leave out the seeds of other kinds.")] = ",".join(KINDS),
    size: Annotated[float, typer.Option(help="Scales the limits on a shape's multiplications and memory.")] = 1.0,
    worst: Annotated[int, typer.Option(help="Shapes to print of each kind.")] = 3,
    baselines: Annotated[str, typer.Option(help="More for shapes near a goal, such as compiled,openvino.")] = "",
    seconds: float = 0.05,
    device: str = "cpu",
    avx2: bool = False,
    graphs: Annotated[bool, typer.Option(help="Replay CUDA graphs on both sides.")] = False,
) -> None:
    """`--seed S --count 1`, with the same `--size`, repeats one shape. On one thread, processor time is counted."""
    if unknown := set(kinds.split(",")) - set(KINDS):
        raise typer.BadParameter(f"the kinds are {', '.join(KINDS)}; got {', '.join(unknown)}")
    rows: dict[str, list] = {kind: [] for kind in kinds.split(",")}
    goals = {kind: np.array(WRAPPER_GOALS if kind == "wrapper" else GOALS[device]) for kind in rows}
    every = baselines_in(baselines, device)
    with start_worker(avx2, every) as worker:
        for each in range(seed, seed + count):
            if (kind := KINDS[each % len(KINDS)]) not in rows:
                continue
            module, images, description = draw(each, size, device)
            for names in dict.fromkeys([EAGER, every]):
                report = worker.measure(module, images, Settings(names, seconds=seconds, cuda_graphs=graphs))
                ratios = np.array([report.speedup(mode) for mode in MODES], dtype=float)
                if all(ratios >= SAFE_MARGIN * goals[kind]):
                    break
            for failure in report.failures():
                print(f"seed {each}: {failure}", flush=True)
            if np.isfinite(ratios).all():
                ours = [1e3 * getattr(report, mode)[OURS].seconds for mode in MODES]
                rows[kind].append((ratios, "{:7.2f} /{:7.2f}  seed {}: {}".format(*ours, each, description)))

    print("inference / forward plus backward: ratio, our milliseconds")
    for kind in filter(rows.get, rows):
        table = np.array([ratios for ratios, _ in rows[kind]])
        print("\n{}, median of {}: {:.1f} / {:.1f}".format(kind, len(table), *np.median(table, 0)), end="; ")
        print("worst: {:.2f} / {:.2f}".format(*table.min(0)), end="; ")
        print("below {} / {}: {} / {}".format(*goals[kind], *(table < goals[kind]).sum(0)))
        for index in np.argsort((table / goals[kind]).min(1))[:worst]:
            print("{:5.2f} /{:5.2f}  {}".format(*table[index], rows[kind][index][1]))


if __name__ == "__main__":
    typer.run(main)
