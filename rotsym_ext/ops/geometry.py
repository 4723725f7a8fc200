"""The canvas, and which image pixel each of its pixels reads in each view.

A view is a pair of affine maps in fixed-point integers. The reference and every kernel evaluate these same
integers, so no back end or dtype can round to another pixel.
"""

import math
from typing import NamedTuple

import torch

from .._native import FRACTION_BITS
from .options import Views, check_finite

ONE = 1 << FRACTION_BITS
MAX_SIDE = 32768  # keeps the maps within 64 bits and an image plane within 31
TIE_MARGIN = round(1e-9 * ONE)  # a coordinate this little above a half still rounds down


class Affine(NamedTuple):
    """Canvas pixel (row, col) reads the coordinate `(origin + per_row * row + per_col * col) // ONE`."""

    origin: int
    per_row: int
    per_col: int

    def reversed(self, size: int) -> "Affine":
        """The map to `size - 1 - coordinate`."""
        return Affine(size * ONE - 1 - self.origin, -self.per_row, -self.per_col)


def canvas_size(height: int, width: int, views: Views) -> tuple[int, int]:
    """Rows and columns of each view. The sizes may be symbolic."""
    side = (height + width + abs(height - width)) // 2  # max() would make a compiled graph depend on which is larger
    if views.expand:
        side += 2 * math.ceil(((height * height + width * width) ** 0.5 - side) / 2)
    elif all(angle % 180 == 0 for angle in views.angles):
        return height, width
    return side, side


def view_maps(height: int, width: int, views: Views) -> list[tuple[Affine, Affine]]:
    """For each view, the maps from a canvas pixel to the image's row and column."""
    check_finite(views.angles)
    rows, cols = canvas_size(height, width, views)

    def nearest(per_row: float, per_col: float, size: int) -> Affine:
        # Steps are even, so that the half-pixel offset of a centre is exact.
        down, right = round(per_row * (ONE // 2)), round(per_col * (ONE // 2))
        origin = size * (ONE // 2) - down * (rows - 1) - right * (cols - 1) - TIE_MARGIN - 1
        return Affine(origin, 2 * down, 2 * right)

    maps = []
    for angle in views.angles:
        # Quarter turns come first and are exact: turning the input by one then only permutes the views.
        quarters, rest = divmod(angle % 360, 90)
        cos, sin = math.cos(math.radians(rest)), math.sin(math.radians(rest))
        h, w = (width, height) if quarters % 2 else (height, width)
        row, col = nearest(cos, sin, h), nearest(-sin, cos, w)
        for _ in range(int(quarters)):
            row, col, h, w = col, row.reversed(h), w, h
        maps.append((row, col))
    if views.flip:
        maps += [(row, col.reversed(width)) for row, col in maps]
    return maps


def source_table(height: int, width: int, views: Views, device: torch.device) -> torch.Tensor:
    """(V, rows, cols) offsets into a flattened image; `height * width` stands for the fill value."""
    rows, cols = canvas_size(height, width, views)
    origin, per_row, per_col = torch.tensor(view_maps(height, width, views), device=device)[..., None, None].unbind(2)
    fixed = origin + per_row * torch.arange(rows, device=device)[:, None] + per_col * torch.arange(cols, device=device)
    i, j = (fixed // ONE).unbind(1)
    nearest_i, nearest_j = i.clamp(0, height - 1), j.clamp(0, width - 1)
    table = nearest_i * width + nearest_j
    return table if views.fill is None else table.masked_fill((i != nearest_i) | (j != nearest_j), height * width)
