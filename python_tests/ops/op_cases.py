"""Seeded calls of the fused op, and their comparison with the reference in float64."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from torch.testing import assert_close

import rotsym_ext as rs
from rotsym_ext import _native
from rotsym_ext.ops import reference
from rotsym_ext.ops.backends import cpu
from rotsym_ext.ops.checks import last_map_size, split_inputs
from rotsym_ext.ops.geometry import canvas_size
from rotsym_ext.ops.options import parse_options, parse_views
from rotsym_ext.ops.plan import checked_plan


@dataclass
class Case:
    shape: tuple = (2, 1, 12, 12)
    channels: tuple = (3, 2)
    kernels: tuple = (3, 3)
    heads: int = 2
    options: dict = field(default_factory=dict)
    seed: int = 0

    def inputs(self, dtype=torch.float32, device="cpu", integers=False):
        """Images, weights, biases and readout in one list. Small integers make every sum exact, and many ties."""
        generator = torch.Generator().manual_seed(self.seed)

        def draw(*shape, scale=1.0):
            if integers:
                return torch.randint(-1, 2, shape, generator=generator)
            return torch.randn(shape, generator=generator) * scale

        groups, widths = self.options.get("groups", 1), (self.shape[1], *self.channels)
        weights = [
            draw(groups * outputs, inputs, size, size, scale=(2 / inputs) ** 0.5 / size)
            for inputs, outputs, size in zip(widths, self.channels, self.kernels, strict=False)
        ]
        biases = [draw(groups * outputs, scale=0.3) for outputs in self.channels]
        readout = draw(groups * self.heads, widths[-1], scale=widths[-1] ** -0.5)
        return [x.to(device, dtype) for x in (draw(*self.shape), *weights, *biases, readout)]

    def fused(self, *inputs):
        return rs.rotate_conv_max(*split_inputs(inputs), **self.options)

    def plain(self, *inputs):
        return reference.rotate_conv_max(*split_inputs(inputs), **self.options)

    @property
    def map_options(self):
        return {key: value for key, value in self.options.items() if key not in ("bound", "per_view")}

    def fused_maps(self, *inputs):
        return rs.score_maps(*split_inputs(inputs), **self.map_options)

    def score_maps(self, inputs):
        return reference.score_maps(*split_inputs(inputs), **self.map_options)

    def scores_at(self, inputs, indices):
        return at(self.score_maps(inputs), indices)


def at(maps, indices):
    """The entries of (N, V, heads, rows, cols) that the op's indices name."""
    image = torch.arange(len(maps), device=maps.device).reshape(-1, *[1] * (indices.ndim - 2))
    head = torch.arange(maps.shape[2], device=maps.device)
    return maps[image, indices[..., 0], head, indices[..., 1], indices[..., 2]]


def random_case(seed, budget=2e7):
    """Any mix of options, of at most `budget` multiplications."""
    rng = random.Random(seed)
    while True:
        depth = rng.choice([1, 2, 2, 3, 4])
        channels = tuple(rng.choice([1, 2, 3, 4, 4, 5, 7, 8, 9, 12, 17, 33]) for _ in range(depth))
        kernels = tuple(rng.choice([1, 2, 3, 3, 3, 4, 5, 5, 6, 7, 9, 11]) for _ in range(depth))
        strides = tuple(rng.choice([1, 1, 1, 1, 1, 2, 2, 3]) for _ in range(depth))
        height = rng.choice([rng.randint(1, 8), rng.randint(9, 40), rng.randint(9, 40), rng.randint(41, 150)])
        width = rng.choice([height, rng.randint(1, 40)])
        shape = (rng.choice([1, 1, 2, 3, 4, 8, 16, 19]), rng.choice([1, 1, 2, 3, 7]), height, width)
        listed = [rng.choice([0, 30, 45, -90, 180, rng.uniform(-400, 400)]) for _ in range(rng.randint(1, 3))]
        views = {
            "angles": rng.choice([1, 2, 3, 4, 8, listed]),
            "flip": rng.random() < 0.25,
            "expand": rng.random() < 0.7,
            "fill": rng.choice([0.0, 0.0, 1.0, -2.0, "edge"]),
        }
        layers = {"strides": strides}
        if rng.random() < 0.35:
            views["interpolation"] = "bilinear"
        if rng.random() < 0.3:
            views["fill"] = rng.choice(["reflect", [float(rng.randint(-2, 2)) for _ in range(shape[1])]])
        if rng.random() < 0.35:
            layers["slopes"] = tuple(rng.choice([0, 0.125, 0.5, 1]) for _ in range(depth))
        if rng.random() < 0.4:
            layers["pools"] = tuple(rng.choice([None, "max", "max", "avg"]) for _ in range(depth))
        parsed = parse_views(**views)
        rows, cols = canvas_size(height, width, parsed)
        most = (min(last_map_size(height, width, parse_options(depth, **views, **layers))) - 1) // 2
        groups = rng.choice([1, 1, 1, 2, 3])
        weights = sum(i * o * k * k for i, o, k in zip((shape[1], *channels), channels, kernels, strict=False))
        if (
            most < 0
            or shape[0] * len(parsed.angles) * (1 + parsed.flip) * rows * cols * groups * (weights + 50) > budget
        ):
            continue
        bound = rng.choice([0, min(most, rng.randint(1, 4)), rng.randint(0, most)])
        options = {**views, **layers, "bound": bound, "groups": groups, "per_view": rng.random() < 0.4}
        return Case(shape, channels, kernels, rng.choice([1, 1, 2, 5, 20]), options, seed)


def assert_matches_reference(case, inputs, exact_indices=False):
    """Values, winners and all gradients. A winner may differ from the reference's only by a tie within rounding."""
    tolerance = 2e-5 if inputs[0].dtype == torch.float32 else 1e-11
    ours = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    values, indices = case.fused(*ours)
    with torch.no_grad():
        expected = case.plain(*exact)
    at_winners = case.scores_at(exact, indices.cpu())

    def check(got, wanted, tolerance):
        scale = max(1.0, wanted.detach().abs().max().item())
        assert_close(got.cpu().double(), wanted, rtol=0, atol=tolerance * scale, msg=lambda m: f"{case}\n{m}")

    check(values, expected.values, tolerance)
    check(at_winners, expected.values, tolerance)
    if exact_indices:
        assert torch.equal(indices.cpu(), expected.indices), case
    grad = torch.randn(values.shape, generator=torch.Generator().manual_seed(1))
    wanted = torch.autograd.grad(at_winners, exact, grad.double())
    for got, one in zip(torch.autograd.grad(values, ours, grad.to(values)), wanted, strict=True):
        check(got, one, 5 * tolerance)


def multiplications(case, inputs):
    """Those by weights that the CPU's forward kernel does."""
    options = parse_options(len(case.kernels), **case.options)
    plan = checked_plan(inputs, options)
    values, indices = cpu.forward(plan, inputs, options)
    return cpu.runner(values).forward(plan, len(values), cpu.addresses(inputs), values.data_ptr(), indices.data_ptr())


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


CPU_BACK_ENDS = [f"{target}-{layout}" for target in _native.cpu_targets() for layout in ("many_lanes", "one_lane")]
BACK_ENDS = [
    *CPU_BACK_ENDS,
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]


BACKWARD_TILES = list(_native.BackwardTiles.__members__)


@contextmanager
def running_on(back_end, backward_tiles="cheapest", winograd=False, saves=None):
    """The device for one of BACK_ENDS, with that instruction set and layout forced.

    `winograd` forces that method, in pairs of rows where a layer allows it. Forced tiles are those of a backward
    pass that recomputes, unless `saves` says otherwise.
    """
    before = _native.cpu_target()
    if back_end != "cuda":
        target, layout = back_end.split("-")
        _native.set_cpu_target(target)
        tiles = getattr(_native.BackwardTiles, backward_tiles)
        algorithm = _native.Algorithm.row_pairs if winograd else _native.Algorithm.cheapest
        saves = getattr(_native.Saves, saves or ("cheapest" if backward_tiles == "cheapest" else "never"))
        _native.override_cpu(getattr(_native.Layout, layout), tiles, algorithm, saves)
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield torch.device("cuda" if back_end == "cuda" else "cpu")
    finally:
        _native.set_cpu_target(before)
        _native.override_cpu(_native.Layout.cheapest, _native.BackwardTiles.cheapest, _native.Algorithm.cheapest)
