"""Periodic grids of one or two dimensions: their frequencies, and checks of what lies on them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..arguments import whole_number

Shape = tuple[int, ...]
Signals = TypeVar("Signals", Tensor, np.ndarray)


def check_shape(shape: int | Sequence[int]) -> Shape:
    sides = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if len(sides) not in (1, 2):
        raise ValueError(f"a grid has one or two dimensions, got the shape {sides}")
    return tuple(whole_number("each side of the grid", side, 1, 2**28) for side in sides)


def check_signals(signals: Tensor, shape: Shape, *, batched: bool) -> None:
    """Require real signals of shape `(N, C, *shape)` if `batched`, else of shape `(..., *shape)`."""
    if not isinstance(signals, Tensor) or not signals.is_floating_point():
        found = signals.dtype if isinstance(signals, Tensor) else type(signals).__name__
        raise TypeError(f"signals must be a real floating-point tensor, got {found}")
    if tuple(signals.shape[2 if batched else -len(shape) :]) != shape:
        expected = ", ".join(["N, C" if batched else "...", *map(str, shape)])
        raise ValueError(f"signals must have the shape ({expected}), got {tuple(signals.shape)}")


def map_signals(function: Callable[[Tensor], Tensor], signals: Signals, shape: Shape, device: torch.device) -> Signals:
    """Apply a function of rows `(rows, *shape)` to signals `(..., *shape)`, and keep their leading dimensions.

    A NumPy array, which may hold integers, is computed on `device` and gives an array.
    """
    if isinstance(signals, np.ndarray):
        if signals.dtype.kind not in "buif":
            raise TypeError(f"signals must hold real numbers, got an array of {signals.dtype}")
        dtype = np.float32 if np.can_cast(signals.dtype, np.float32) else np.float64
        # The copy is one that torch can take: writable, in native byte order and without negative strides.
        tensor = torch.from_numpy(np.array(signals, dtype, order="C")).to(device)
        return map_signals(function, tensor, shape, device).numpy(force=True)
    check_signals(signals, shape, batched=False)
    results = function(widened(signals).reshape(-1, *shape))
    return results.reshape(*signals.shape[: -len(shape)], *results.shape[1:])


def widened(signals: Tensor) -> Tensor:
    """The signals in float32 at least: FFTs in half precision exist only on some devices and sizes."""
    return signals.to(torch.promote_types(signals.dtype, torch.float32))


def grid_dims(shape: Shape) -> Shape:
    return tuple(range(-len(shape), 0))


def signed(frequency: Tensor, side: int) -> Tensor:
    """Whole frequencies, brought into [-side/2, side/2)."""
    return (frequency + side // 2) % side - side // 2


def frequencies(side: int) -> Tensor:
    """Cycles per period of each FFT bin, in float64."""
    return signed(torch.arange(side), side).double()


def radii(shape: Shape) -> Tensor:
    """The length of each FFT bin's frequency, in radians per pixel."""
    axes = torch.meshgrid(*(frequencies(side) * (2 * torch.pi / side) for side in shape), indexing="ij")
    return torch.stack(axes).square().sum(0).sqrt()


def outer(vectors: Iterable[Tensor]) -> Tensor:
    """The grid whose values are the products of one vector's for each axis."""
    return functools.reduce(lambda grid, vector: grid[..., None] * vector, vectors)


def reflected(spectra: Tensor, shape: Shape) -> Tensor:
    """The spectra of the complex conjugate signals."""
    dims = grid_dims(shape)
    return spectra.flip(dims).roll([1] * len(dims), dims).conj()
