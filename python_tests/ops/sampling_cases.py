"""Inputs for `rotate` and `unrotate`, and both by `grid_sample` with floating-point angles."""

import math

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from op_cases import running_on

from rotsym_ext import _native

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))
ANGLES = st.lists(st.sampled_from(range(-360, 720, 15)) | st.floats(-720, 720), min_size=1, max_size=3)


def noise(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def each_target():
    """Runs a loop's body on each instruction set."""
    for target in _native.cpu_targets():
        with running_on(f"{target}-cheapest"):
            yield


def _grid(radians, target, source):
    y, x = torch.meshgrid(*[torch.arange(n, dtype=torch.float64) - (n - 1) / 2 for n in target], indexing="ij")
    cos, sin = math.cos(radians), math.sin(radians)
    return torch.stack([2 * (cos * x - sin * y) / source[1], 2 * (cos * y + sin * x) / source[0]], -1)


def _sample(sources, grid, padding):
    return F.grid_sample(sources, grid.expand(len(sources), -1, -1, -1), padding_mode=padding, align_corners=False)


def rotate_by_grid(images, angles, flip, canvas, fill):
    padding = {"edge": "border", "reflect": "reflection"}[fill] if isinstance(fill, str) else "zeros"
    offset = images.new_tensor(0 if isinstance(fill, str) else fill).view(-1, 1, 1)
    views = [
        _sample(x - offset, _grid(math.radians(angle), canvas, x.shape[2:]), padding) + offset
        for x in ([images, images.flip(3)] if flip else [images])
        for angle in angles
    ]
    return torch.stack(views, 1)


def unrotate_by_grid(maps, size, angles, flip, reduce):
    grids = [_grid(-math.radians(angle), size, maps.shape[3:]) for angle in angles]
    grids += [grid.flip(1) for grid in grids] if flip else []
    every = torch.stack([_sample(maps[:, v], grid, "border") for v, grid in enumerate(grids)], 1)
    covered = (torch.stack(grids).abs() <= 1).all(3)[:, None]
    counted = covered | ~covered.any(0)
    if reduce == "max":
        return every.masked_fill(~counted, -math.inf).max(1).values
    return (every * counted).sum(1) / counted.sum(0) if reduce else every
