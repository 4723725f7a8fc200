"""Time `rotate` and `unrotate` beside `grid_sample`, and the fused op on bilinear views beside nearest ones.

On one thread, processor time is counted.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor
from workloads import WORKLOADS

import rotsym_ext as rs
from rotsym_ext.benchmarking.memory import keep_freed_memory
from rotsym_ext.benchmarking.timing import time_in_turns
from rotsym_ext.ops.checks import split_inputs

ANGLES = 8
SHAPES = [(32, 3, 64, 64), (1, 3, 2048, 2048)]

Function = Callable[..., Tensor]
Row = tuple[str, Tensor, Function, Function]  # a name, the input, ours, and the baseline


def grids(sign: int, target: int, source: int) -> Tensor:
    """(ANGLES, target, target, 2)"""
    radians = sign * 2 * math.pi * torch.arange(ANGLES, dtype=torch.float64) / ANGLES
    cos, sin, zero = radians.cos(), radians.sin(), torch.zeros_like(radians)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3) * target / source
    return F.affine_grid(matrices, [ANGLES, 1, target, target], align_corners=False).float()


def sampling_rows(shape: tuple[int, int, int, int], expand: bool) -> Iterator[Row]:
    """The baselines get their grids ready made, and may return the views in any memory order."""
    count, _, _, side = shape
    fill, padding = (0.0, "zeros") if expand else ("reflect", "reflection")
    rotate = partial(rs.rotate, angles=ANGLES, expand=expand, fill=fill, interpolation="bilinear")
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    maps = rotate(images)
    there, back = grids(1, maps.shape[3], side), grids(-1, side, maps.shape[3])
    covered = (back.abs() <= 1).all(3)[:, None]
    shares, back = covered / covered.sum(0), back.repeat(count, 1, 1, 1)

    def by_image(x: Tensor) -> Tensor:
        views = F.grid_sample(x, there.flatten(0, 1).expand(count, -1, -1, -1), "bilinear", padding, False)
        return views.unflatten(2, (ANGLES, -1)).transpose(1, 2)

    def by_view(x: Tensor) -> Tensor:
        """`grid_sample` shares out only its batch among the threads."""
        return F.grid_sample(x.expand(ANGLES, -1, -1, -1), there, "bilinear", padding, False)[None]

    def turn_back(x: Tensor) -> Tensor:
        every = F.grid_sample(x.flatten(0, 1), back, "bilinear", "border", False).unflatten(0, (count, ANGLES))
        return every.mean(1) if expand else (every * shares).sum(1)

    name = f"{'×'.join(map(str, shape))}, expand={expand}"
    yield f"rotate, {name}, fill={fill}", images, rotate, by_image if count > 1 else by_view
    yield f"unrotate, {name}", maps, partial(rs.unrotate, size=(side, side), angles=ANGLES, expand=expand), turn_back


def fused(name: str, interpolation: str, *inputs: Tensor) -> Tensor:
    return rs.rotate_conv_max(*split_inputs(inputs), **WORKLOADS[name].options, interpolation=interpolation).values


def step(run: Function, inputs: Sequence[Tensor], grad: Tensor | None) -> None:
    with torch.set_grad_enabled(grad is not None):
        outputs = run(*inputs)
    if grad is not None:
        torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], grad)


def compare(name: str, inputs: Sequence[Tensor], ours: Function, baseline: Function, seconds: float) -> None:
    cells = []
    for grad in (None, torch.randn_like(ours(*inputs))):
        steps = {"ours": partial(step, ours, inputs, grad), "baseline": partial(step, baseline, inputs, grad)}
        own, other = time_in_turns(steps, "cpu", seconds / 2).values()
        cells.append((f"{1e3 * own:.4g}", f"{1e3 * other:.4g}", f"{other / own:.2f}"))
    print(f"| {name} | {' | '.join(' / '.join(column) for column in zip(*cells, strict=True))} |", flush=True)


def main(
    only: Annotated[str, typer.Argument(help="Only this images' side, such as 64, or this workload.")] = "",
    seconds: float = 2.0,
) -> None:
    """Inference / forward plus backward, for 8 bilinear views."""
    keep_freed_memory()
    print("| call | ours, ms | baseline, ms | ratio |\n|---|---|---|---|")
    for shape in [shape for shape in SHAPES if only in ("", str(shape[3]))]:
        for expand in (False, True):
            for name, source, ours, baseline in sampling_rows(shape, expand):
                # grid_sample holds its coordinates in float32, which is coarse on large images.
                torch.testing.assert_close(ours(source), baseline(source), rtol=0, atol=2e-6 * shape[3])
                compare(name, [source.detach().requires_grad_()], ours, baseline, seconds)
    for name in [name for name in ("mid", "wide") if only in ("", name)]:
        bilinear, nearest = (partial(fused, name, interpolation) for interpolation in ("bilinear", "nearest"))
        compare(f"rotate_conv_max, {name}, beside nearest", WORKLOADS[name].inputs("cpu"), bilinear, nearest, seconds)


if __name__ == "__main__":
    typer.run(main)
