"""Exact checks of the CUDA kernels under forced schedules."""

import math
import random
from contextlib import contextmanager

import torch
from emulation import On
from op_cases import Case, random_case

# Several warps, tiles, jobs per worker and layers, with padding, a stride and quads that are not full.
BUSY = Case((3, 2, 16, 16), (5, 9, 6), (3, 3, 2), 6, {"angles": 2, "bound": 1, "strides": (1, 2, 1), "fill": 1.0})
# The same with every later option that keeps sums exact.
POOLED = Case(
    (3, 2, 22, 19),
    (5, 9, 6),
    (3, 3, 2),
    6,
    {"angles": 3, "fill": (1.0, -1.0), "slopes": (0.5, 0, 1), "pools": ("max", "avg", "max")},
)


@contextmanager
def deterministic(mode=True):
    """This also fills new tensors with NaN, so it exposes reads of a workspace that nothing wrote."""
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def tf32_matrix_products():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def exact_inputs(case, dtype=torch.float32, device="cpu"):
    """Small integers, and weights so sparse that every sum is exact, even in TF32. Ties abound."""
    inputs = case.inputs(dtype, integers=True)
    generator = torch.Generator().manual_seed(case.seed)
    for weight in inputs[1 : 1 + len(case.kernels)]:
        weight *= torch.rand(weight.shape, generator=generator) < 12 / weight[0].numel()
    return [x.to(device) for x in inputs]


def assert_exact(gpu, case, dtype=torch.float32, device="cpu"):
    """Values, indices and all gradients equal the reference's."""

    def results(op, inputs):
        values, indices = op(*[x.requires_grad_() for x in inputs])
        grad = torch.randint(-1, 3, values.shape, generator=torch.Generator().manual_seed(1)).to(values)
        return [x.cpu().double() for x in (values, indices, *torch.autograd.grad(values, inputs, grad))]

    got = results(On(gpu, case).fused, exact_inputs(case, dtype, device))
    expected = results(case.plain, exact_inputs(case, torch.float64))
    wrong = [i for i, pair in enumerate(zip(got, expected, strict=True)) if not torch.equal(*pair)]
    assert not wrong, f"results {wrong} differ for {case}"


def random_schedule(seed, budget, exact=True):
    """A case, and choices to force on the planner. An `exact` case has no bilinear weights and no eighths."""
    rng, case = random.Random(seed), random_case(seed, budget)
    if exact:
        case.options.pop("interpolation", None)
        case.options["slopes"] = [math.ceil(2 * slope) / 2 for slope in case.options.get("slopes", ())] or None
    poolings = sum(map(bool, case.options.get("pools", ())))
    # A large receptive field can only be swapped if two of its tiles fit.
    swappable = sum(case.kernels) * math.prod(case.options["strides"]) * 2**poolings < 30
    return case, {
        "by_winner": rng.choice([None, True, False]),
        "threads": rng.choice([0, 32, 64, 128, 256]),
        "tile_shape": rng.choice(
            [(0, 0), (rng.randint(1, 4), rng.randint(1, 4)), (rng.randint(5, 20), rng.randint(5, 20))]
        ),
        "storage": rng.choice([None, "SWAPPED" if swappable else None, "GLOBAL"]),
        "wide_argmax": rng.random() < 0.3,
    }
