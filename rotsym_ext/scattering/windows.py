"""Convolution on a coarser grid: a filter's support is cut out of the spectrum before the inverse FFT.

A grid of g samples over n pixels puts sample t at the centre of its cell, (t + 1/2) n/g - 1/2, so that mirrors and
quarter turns map every grid onto itself. Spectra hold Fourier coefficients (`norm="forward"`), which do not depend on
the grid.
"""

import math

import torch
from torch import Tensor, nn

from .frames import ROUNDING
from .grids import Shape, grid_dims, outer, signed

# Up to this side, MKL's FFTs along the two axes in turn take less time than its 2-D one: a quarter at 8 × 8.
_LARGEST_SPLIT_FFT = 16


def supports(spectrum: Tensor) -> list[tuple[int, int]]:
    """For each axis, the first frequency and the length of the shortest arc outside which the filter is 0."""
    size = spectrum.abs()
    present = size > ROUNDING * size.max()
    arcs = []
    for axis, side in enumerate(spectrum.shape):
        bins = present.movedim(axis, 0).reshape(side, -1).any(1).nonzero()[:, 0]
        if len(bins) == 0:
            arcs.append((0, 1))
            continue
        gaps = (bins - bins.roll(1) - 1) % side
        arcs.append((int(bins[gaps.argmax()]), side - int(gaps.max())))
    return arcs


def output_grid(lowpass: Tensor) -> Shape:
    """The grid, halved along each axis as often as it can be, that still holds the low-pass filter's frequencies."""
    grid = []
    for side, (first, length) in zip(lowpass.shape, supports(lowpass), strict=True):
        width = 2 * int(signed(first + torch.arange(length), side).abs().max()) + 1
        while side > 1 and math.ceil(side / 2) >= width:
            side = math.ceil(side / 2)
        grid.append(side)
    return tuple(grid)


def band_grid(bands: Tensor, output: Shape, spreads: float, oversampling: float) -> Shape:
    """A grid that holds the output, each of these bands' supports, and most of the spectra of their moduli."""
    widths = torch.tensor([_widths(band, spreads) for band in bands]).amax(0).tolist()
    return tuple(
        min(side, _quick_size(min(side, max(width * oversampling, least))))
        for side, width, least in zip(bands.shape[1:], widths, output, strict=True)
    )


def _widths(band: Tensor, spreads: float) -> list[float]:
    power, widths = band.abs().square(), []
    for axis, (first, length) in enumerate(supports(band)):
        profile = power.movedim(axis, 0).reshape(band.shape[axis], -1).sum(1).roll(-first)[:length]
        spread = torch.arange(length).double().cov(correction=0, aweights=profile + 1e-100).sqrt().item()
        widths.append(max(length, spreads * spread))
    return widths


def _quick_size(least: float) -> int:
    """The next power of 2 times 1, 3 or 5. FFTs of these sizes beat smaller ones with more odd factors."""
    return min(odd * 2 ** max(0, math.ceil(math.log2(least / odd))) for odd in (1, 3, 5))


class Windows(nn.Module):
    """Takes spectra on the grid `source` to their products with some filters, on the grid `target`.

    Args:
        filters: `(K, *shape)`, on the full grid.
        centred: the filters lie around frequency 0, and not each where `supports` finds it.
        half_target: the target holds only the last axis's frequencies from 0 up, as `rfftn` gives them.
        half_source: so does the source, and only as many of them, as `low_spectra` gives them.
    """

    bins: Tensor
    factors: Tensor

    def __init__(
        self,
        filters: Tensor,
        source: Shape,
        target: Shape,
        *,
        centred: bool = False,
        half_source: bool = False,
        half_target: bool = False,
    ) -> None:
        super().__init__()
        shape = filters.shape[1:]
        bins, factors = [], []
        for spectrum in filters:
            firsts = [-((size - 1) // 2) for size in target] if centred else [first for first, _ in supports(spectrum)]
            # The frequency that each slot of the target holds, along each axis.
            held = [first + (torch.arange(size) - first) % size for first, size in zip(firsts, target, strict=True)]
            stored = list(source)
            if half_target:
                held[-1] = held[-1][: target[-1] // 2 + 1]
            if half_source:
                stored[-1] = len(held[-1])
            slots, phases = zip(*map(_regrid, held, shape, source, target), strict=True)
            places = torch.meshgrid(*(each % side for each, side in zip(held, shape, strict=True)), indexing="ij")
            factors.append(spectrum[places] * outer(phases))
            bins.append(torch.arange(math.prod(stored)).view(stored)[torch.meshgrid(*slots, indexing="ij")])
        self.register_buffer("bins", torch.stack(bins), persistent=False)
        # As pairs of reals, because `Module.to(torch.float32)` would drop a complex buffer's imaginary part.
        self.register_buffer("factors", torch.view_as_real(torch.stack(factors)), persistent=False)

    def like(self, signals: Tensor) -> tuple[Tensor, Tensor]:
        """The tables for `apply_windows`, on these signals' device and in their precision."""
        return self.bins.to(signals.device), torch.view_as_complex(self.factors.to(signals))


def apply_windows(spectra: Tensor, bins: Tensor, factors: Tensor) -> Tensor:
    """`(rows, *source)` to `(rows, K, *target)`."""
    picked = spectra.flatten(1).gather(1, bins.flatten().expand(len(spectra), -1))
    return picked.mul_(factors.flatten()).unflatten(1, bins.shape)


def band_responses(spectra: Tensor, bins: Tensor, factors: Tensor, *, whole: bool) -> Tensor:
    """The signals whose spectra `apply_windows` gives. If source and target are the `whole` grid, no bin moves."""
    target = tuple(bins.shape[1:])
    if not whole and spectra.is_cpu and len(target) == 2 and max(target) <= _LARGEST_SPLIT_FFT:
        columns = torch.fft.ifft(apply_windows(spectra, bins.mT, factors.mT), norm="forward")
        return torch.fft.ifft(columns.mT, norm="forward")
    filtered = spectra[:, None] * factors if whole else apply_windows(spectra, bins, factors)
    return torch.fft.ifftn(filtered, dim=grid_dims(target), norm="forward")


def low_spectra(rows: Tensor, target: Shape) -> Tensor:
    """The spectra of real signals, without the last axis's frequencies that `irfftn` onto `target` does not read."""
    spectra = torch.fft.rfft(rows, norm="forward")[..., : target[-1] // 2 + 1]
    return torch.fft.fft(spectra, dim=-2, norm="forward") if len(target) == 2 else spectra


def _regrid(frequency: Tensor, side: int, source: int, target: int) -> tuple[Tensor, Tensor]:
    """Along one axis, each frequency's slot in the source, and the factor that moves it to the target's samples."""
    there = signed(frequency, side)
    known = (2 * there.abs() < source) | (source == side)
    turns = (frequency.double() * (side / target - 1) - there.double() * (side / source - 1)) / (2 * side)
    return there % source * known, torch.polar(known.double(), 2 * torch.pi * turns)
