"""The op's workloads: named ones, and random ones."""

import math
import random
from dataclasses import replace
from functools import partial
from typing import Any

from rotsym_ext.benchmarking.workload import Workload
from rotsym_ext.ops.checks import last_map_size
from rotsym_ext.ops.geometry import canvas_size
from rotsym_ext.ops.options import parse_options, parse_views

PAPER = (4,) * 6, (3, 3, 3, 3, 5, 5), 1, {"bound": 6}
WORKLOADS = {
    "tiny": Workload((32, 1, 32, 32), (2, 2), (3, 3), 1, {"bound": 3}),
    "paper32": Workload((32, 1, 32, 32), *PAPER),
    "paper64": Workload((32, 1, 64, 64), *PAPER),
    "mid": Workload((32, 3, 64, 64), (16,) * 4, (3, 3, 5, 5), 4, {"bound": 6}),
    "wide": Workload((8, 3, 64, 64), (64,) * 4, (3,) * 4, 10, {"bound": 4}),
    "strided": Workload(
        (32, 3, 64, 64),
        (8, 16, 16, 32, 32),
        (5, 3, 3, 3, 3),
        32,
        {"expand": False, "per_view": True, "strides": (1, 2, 1, 2, 1)},
    ),
}


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def random_workload(rng: random.Random, multiplications: float = 3e9, activations: float = 6e7) -> Workload:
    """Sizes are log-uniform. A draw that would cost plain PyTorch more than the two limits is drawn again."""
    size = partial(log_uniform, rng)
    while True:
        depth, width, side = rng.randint(1, 5), size(1, 128), size(16, 1024)
        images = (size(1, 512), size(1, 8), side, rng.choice([side, size(16, 1024)]))
        channels = tuple(rng.choice([width, size(1, 128)]) for _ in range(depth))
        kernels = tuple(rng.choice([3, rng.randint(1, 9)]) for _ in range(depth))
        strides = tuple(rng.choice([1, 1, 1, 2]) for _ in range(depth))
        angles, expand, groups, heads = size(1, 64), rng.random() < 0.7, rng.choice([1, 1, 1, 2, 4]), size(1, 64)
        rows, cols = canvas_size(*images[2:], parse_views(angles, False, expand, 0.0))
        bound = rng.randint(0, min(6, min(rows, cols) // math.prod(strides) // 4))
        pixels = images[0] * angles * rows * cols
        work, stored = 0.0, pixels * images[1]
        layers = zip((images[1], *channels), (*channels, heads), (*kernels, 1), (*strides, 1), strict=True)
        for inputs, outputs, kernel, stride in layers:
            pixels //= stride**2
            work, stored = work + pixels * groups * inputs * outputs * kernel**2, stored + pixels * groups * outputs
        if work <= multiplications and stored <= activations:
            options = {"angles": angles, "expand": expand, "bound": bound, "strides": strides, "groups": groups}
            options["per_view"] = rng.random() < 0.3
            return Workload(images, channels, kernels, heads, options, input_gradient=rng.random() < 0.3)


def random_views(rng: random.Random, channels: int) -> dict[str, Any]:
    fills = [0.0, "edge", "reflect", tuple(round(rng.random(), 1) for _ in range(channels))]
    return {"interpolation": rng.choice(["nearest", "bilinear"]), "fill": rng.choice(fills)}


def with_random_options(workload: Workload, rng: random.Random, dense: bool) -> Workload:
    """Adds a sampler, slopes and pools. Only a layer without a stride pools, and only while positions remain."""
    strides, slope = workload.options["strides"], rng.choice([0.0, 0.01, 0.2])
    options = workload.options | random_views(rng, workload.images[1])
    options["slopes"] = tuple(rng.choice([slope, slope, slope, 1.0]) for _ in strides)
    if dense:
        options |= {"bound": 0, "per_view": False}
    while True:
        options["pools"] = tuple(rng.choice([None, None, "max", "avg"]) if stride == 1 else None for stride in strides)
        if min(last_map_size(*workload.images[2:], parse_options(len(strides), **options))) > 2 * options["bound"]:
            return replace(workload, options=options, dense=dense)
