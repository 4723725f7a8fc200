"""Wrapped modules drawn at random: chains that the kernels can run, and others that they cannot."""

import random
from itertools import pairwise

import torch
from torch import Tensor, nn
from workloads import log_uniform, random_views

import rotsym_ext as rs
from rotsym_ext.ops.geometry import canvas_size
from rotsym_ext.ops.options import parse_views, view_count

ACTIVATIONS = {"ReLU": lambda: nn.ReLU(inplace=True), "leaky ReLU": lambda: nn.LeakyReLU(0.1, True), "GELU": nn.GELU}
POOLS = {"max": nn.MaxPool2d, "avg": nn.AvgPool2d}
GLOBAL_POOLS = {"mean": nn.AdaptiveAvgPool2d, "max": nn.AdaptiveMaxPool2d}


class Residual(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def random_model(rng: random.Random, multiplications: float, activations: float) -> tuple[nn.Module, Tensor, str]:
    """A wrapper, its images and its description. A draw past the two limits is drawn again."""
    while True:
        side, depth, dense = log_uniform(rng, 16, 512), rng.randint(1, 5), rng.random() < 0.35
        shape = log_uniform(rng, 1, 128), rng.choice([1, 3, 3, 4]), side, rng.choice([side, side, side * 3 // 2])
        options = {"angles": log_uniform(rng, 2, 32), "flip": rng.random() < 0.2, "expand": rng.random() < 0.2}
        options |= random_views(rng, shape[1]) if rng.random() < 0.4 else {"interpolation": "bilinear"}
        widths = (shape[1], *sorted(log_uniform(rng, 4, 256) for _ in range(depth)))
        kernels = [rng.choice([3, 3, 3, 1, 5, 7]) for _ in range(depth)]
        steps = [None if dense else rng.choice([None, None, "stride", *POOLS]) for _ in range(depth)]
        views = parse_views(**options)
        rows, cols = canvas_size(*shape[2:], views)
        pixels, work, stored = shape[0] * view_count(views) * rows * cols, 0, 0
        for (inputs, outputs), kernel, step in zip(pairwise(widths), kernels, steps, strict=True):
            pixels //= 4 if step == "stride" else 1
            work, stored = work + pixels * inputs * outputs * kernel**2, stored + pixels * outputs
            pixels //= 4 if step in POOLS else 1
        if work <= multiplications and stored <= activations and side >> sum(map(bool, steps)) >= 2:
            break
    activation = rng.choice(["ReLU", "ReLU", *ACTIVATIONS])
    norm = rng.choice(["no batch norm", "frozen batch norm", "frozen batch norm", "batch norm in training"])
    residual, ending = rng.random() < 0.2, "maps" if dense else rng.choice(list(GLOBAL_POOLS))
    options["reduce"], heads = rng.choice(["mean", "mean", "max", "logmeanexp"]), log_uniform(rng, 1, 16)

    torch.manual_seed(0)
    parts = []
    for (inputs, outputs), kernel, step in zip(pairwise(widths), kernels, steps, strict=True):
        parts.append(nn.Conv2d(inputs, outputs, kernel, 2 if step == "stride" else 1, kernel // 2))
        parts += [nn.BatchNorm2d(outputs)] * (norm != "no batch norm") + [ACTIVATIONS[activation]()]
        parts += [POOLS[step](2)] if step in POOLS else []
    parts += [Residual(nn.Conv2d(widths[-1], widths[-1], 1), nn.Tanh())] * residual
    if dense:
        parts.append(nn.Conv2d(widths[-1], heads, 1))
    else:
        parts += [GLOBAL_POOLS[ending](1), nn.Flatten(), nn.Linear(widths[-1], heads)]
    wrapper = rs.nn.Equivariant if dense else rs.nn.Invariant
    layers = " ".join(f"{c}k{k}" + f"+{s}" * bool(s) for c, k, s in zip(widths[1:], kernels, steps, strict=True))
    words = [layers, activation, norm, *["a residual block"] * residual, f"{ending} to {heads}"]
    words += [f"{name}={value}" for name, value in options.items()]
    model = wrapper(nn.Sequential(*parts).train("training" in norm), **options)
    return model, torch.randn(shape), f"{wrapper.__name__} on {'×'.join(map(str, shape))}: {', '.join(words)}"
