"""The native description of a call, made once for each combination of shapes and options."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ... import _native
from ..geometry import inverse_maps
from ..options import Views
from .options import Unrotation


class NativeUnrotation(NamedTuple):
    """The leading arguments of every back end's kernels."""

    canvas: _native.Canvas  # with the maps as its images
    views: list[_native.View]  # all of them, whatever the chunk
    angles: int
    first: int
    chunk_size: int
    reduce: _native.Reduce


@functools.lru_cache(maxsize=64)
def _native_views(height: int, width: int, views: Views) -> list[_native.View]:
    return [_native.View(*row, *col) for row, col in inverse_maps(height, width, views)]


def native_unrotation(shape: Sequence[int], height: int, width: int, options: Unrotation) -> NativeUnrotation:
    """For maps of a shape that `unrotated_shape` has accepted."""
    _, count, channels, rows, cols = shape
    views, reduce, first = options
    canvas = _native.Canvas(channels, rows, cols, height, width, _native.Boundary.edge, [0.0], views.bilinear)
    maps = _native_views(height, width, views)
    return NativeUnrotation(canvas, maps, len(views.angles), first, count, getattr(_native.Reduce, reduce or "none"))
