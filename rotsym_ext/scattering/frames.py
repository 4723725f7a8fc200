"""Semi-discrete frames: a low-pass filter and band-pass filters on an FFT grid."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..arguments import whole_number
from .grids import Shape, check_shape, frequencies, grid_dims, reflected
from .polar import WAVELETS, polar_filters
from .splines import partition

MAX_FILTER_VALUES = 2**28
MAX_BANDS = 4096
MAX_DEGREE = 63
# Filters that were made in float32 are off by about this much.
ROUNDING = 1e-6
# A modulus's spectrum spans about this many standard deviations of its band's power spectrum.
MODULUS_SPREADS = 9.0
# Gabor bands pay a larger error of subsampling for grids no larger than their supports.
GABOR_SPREADS = 7.0


class Frame:
    """An admissible frame, from the filters' values on the FFT grid.

    Args:
        lowpass: the output filter, of the grid's shape.
        bands: the other filters, `(K, *grid)`, real or complex. They cover frequencies of both signs.
        scales: optionally an integer for each band, larger for lower frequencies.
        normalize: divide all filters by the root of B, which makes any frame admissible.
        spreads: when a band is subsampled, its grid spans at least this many standard deviations of its power.

    Attributes:
        bounds: (A, B), the least and the greatest sum of the filters' squared moduli at a frequency.
    """

    def __init__(
        self,
        lowpass: Tensor,
        bands: Tensor,
        *,
        scales: Sequence[int] | None = None,
        normalize: bool = False,
        spreads: float = MODULUS_SPREADS,
    ) -> None:
        lowpass, bands = _in_double(lowpass), _in_double(bands)
        self.shape = check_shape(lowpass.shape)
        if bands.shape[1:] != lowpass.shape:
            raise ValueError(f"bands must have the shape (K, *{self.shape}), got {tuple(bands.shape)}")
        _check_size(len(bands), self.shape)
        if scales is not None and len(scales) != len(bands):
            raise ValueError(f"scales must have one entry for each of the {len(bands)} bands, got {len(scales)}")
        if not 0 <= spreads < math.inf:
            raise ValueError(f"spreads must be finite and at least 0, got {spreads!r}")

        power = sum((band.abs().square() for band in bands), lowpass.abs().square())
        lower, upper = power.min().item(), power.max().item()
        if not math.isfinite(upper):
            raise ValueError("the filters hold NaN or infinite values")
        if lower <= upper * ROUNDING**2:
            place = torch.unravel_index(power.argmin(), self.shape)
            raise ValueError(
                f"the filters are not a frame: A = {lower:.3g}, since none covers FFT bin {tuple(map(int, place))}; "
                "frequencies of both signs need a filter"
            )
        if normalize:
            lowpass, bands, lower, upper = lowpass / upper**0.5, bands / upper**0.5, lower / upper, 1.0
        if upper > 1 + ROUNDING:
            raise ValueError(f"the frame is not admissible: B = {upper:.7g} is above 1; normalize=True rescales it")
        self.lowpass, self.bands, self.bounds = lowpass, bands, (lower, upper)
        self.spreads = spreads
        self.scales = None if scales is None else tuple(int(scale) for scale in scales)

    @classmethod
    def from_kernels(
        cls, shape: int | Sequence[int], lowpass: Tensor, bands: Sequence[Tensor], *, normalize: bool = False
    ) -> "Frame":
        """A frame from convolution kernels of any sizes, each with its origin at index `size // 2`."""
        shape = check_shape(shape)
        _check_size(len(bands), shape)
        spectra = []
        for kernel in map(_in_double, [lowpass, *bands]):
            if kernel.ndim != len(shape) or any(size > side for size, side in zip(kernel.shape, shape, strict=True)):
                raise ValueError(f"a kernel of shape {tuple(kernel.shape)} does not fit the grid {shape}")
            placed = kernel.new_zeros(shape)
            placed[tuple(map(slice, kernel.shape))] = kernel
            spectra.append(torch.fft.fftn(placed.roll([-(size // 2) for size in kernel.shape], grid_dims(shape))))
        return cls(spectra[0], torch.stack(spectra[1:]), normalize=normalize)

    @functools.cached_property
    def mirrors(self) -> tuple[int, ...]:
        """For each band, the band that gives a real signal's conjugate response, or itself if no other does."""
        # Random projections pick the one candidate, so that not every pair of bands is compared in full.
        probe = torch.randn(self.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        probe = probe.to(self.bands.dtype)
        marks = self.bands.flatten(1) @ probe.flatten()
        mirror_marks = (self.bands.flatten(1) @ reflected(probe, self.shape).flatten()).conj()
        mirrors = list(range(len(self.bands)))
        for band, mark in enumerate(mirror_marks):
            other = int((marks - mark).abs().argmin())
            if other > band and mirrors[band] == band and mirrors[other] == other:
                gap = (self.bands[other] - reflected(self.bands[band], self.shape)).abs().max()
                if gap < ROUNDING**2 < self.bands[band].abs().max():
                    mirrors[band], mirrors[other] = other, band
        return tuple(mirrors)

    def __repr__(self) -> str:
        lower, upper = self.bounds
        return f"Frame(shape={self.shape}, bands={len(self.bands)}, A={lower:.3g}, B={upper:.3g})"


def largest_scale(shape: Sequence[int]) -> int:
    """The most `scales` that a grid can take: beyond it the coarsest bands fall between the FFT bins."""
    return min(shape).bit_length() - 2


def check_scales(scales: int, shape: Shape) -> int:
    scales = whole_number("scales", scales, 1, 2**28)
    if scales > largest_scale(shape):
        raise ValueError(
            f"scales={scales} is too large for a grid of {'×'.join(map(str, shape))}: "
            + (f"the largest scale is {largest_scale(shape)}" if min(shape) >= 4 else "even 1 needs sides of 4")
        )
    return scales


def spline_frame(
    shape: int | Sequence[int],
    degree: int = 3,
    *,
    layout: str | None = None,
    scales: int | None = None,
    orientations: int = 8,
    wavelet: str | None = None,
    tight: bool = False,
) -> Frame:
    """A frame whose filters are splines in frequency that sum to 1.

    Args:
        shape: the grid, `(length,)` or `(rows, columns)`.
        degree: of the B-splines. Higher degrees are smoother.
        layout: `"uniform"`, the default in 1-D, has `2**scales` shifts along each frequency axis. `"polar"`, the
            default in 2-D, has `scales` octaves, finest first, each with `2 * orientations` directions,
            counter-clockwise from the rightward one. In 1-D an octave has two directions.
        scales: the low-pass filter averages over about `2**scales` pixels. By default 3, or 2 for the uniform layout
            in 2-D, or the most that the grid takes if that is fewer.
        orientations: directions in a half turn, for the polar layout in 2-D.
        wavelet: the shape of the polar layout's bands. `"sector"` is a spline in log radius times one in angle.
            `"gabor"` is more compact in space, like a Morlet wavelet, and its means classify better. It is the default
            wherever it can be: it needs two dimensions, at least 4 orientations and a degree of 2 or more.
        tight: make A = B = 1, so that no layer loses energy, by taking the square root of every filter. Gabor bands
            have both signs, so their frame is divided by the root of its power at each frequency instead.
    """
    shape = check_shape(shape)
    degree = whole_number("degree", degree, 0, MAX_DEGREE)
    orientations = whole_number("orientations", orientations, 1, MAX_BANDS)
    if layout is None:
        layout = "polar" if len(shape) == 2 else "uniform"
    if layout not in ("polar", "uniform"):
        raise ValueError(f"layout must be 'polar' or 'uniform', got {layout!r}")
    if scales is None:
        scales = max(1, min(2 if (layout, len(shape)) == ("uniform", 2) else 3, largest_scale(shape)))
    scales = check_scales(scales, shape)

    # With fewer orientations or a lower degree, Gabor bands that sum to 1 would have B above 1.
    gabor_fits = layout == "polar" and len(shape) == 2 and orientations >= 4 and degree >= 2
    if wavelet is None:
        wavelet = "gabor" if gabor_fits else "sector"
    if wavelet not in WAVELETS:
        raise ValueError(f"wavelet must be one of {list(WAVELETS)}, got {wavelet!r}")
    if wavelet == "gabor" and not gabor_fits:
        raise ValueError(
            "wavelet='gabor' needs the polar layout in 2-D, at least 4 orientations and a degree of 2 or more"
        )

    labels = None
    if layout == "uniform":
        filters = _uniform_filters(shape, degree, 2**scales)
    else:
        directions = 2 * orientations if len(shape) == 2 else 2
        _check_size(scales * directions, shape)
        filters = polar_filters(shape, degree, scales, directions, wavelet)
        labels = [band // directions for band in range(scales * directions)]
    if tight and wavelet == "gabor":
        filters /= torch.linalg.vector_norm(filters, dim=0)
    elif tight:
        filters.masked_fill_(filters < 1e-12, 0).sqrt_()  # the root would magnify rounding errors around 0
    return Frame(
        filters[0], filters[1:], scales=labels, spreads=GABOR_SPREADS if wavelet == "gabor" else MODULUS_SPREADS
    )


def _uniform_filters(shape: Shape, degree: int, shifts: int) -> Tensor:
    _check_size(shifts ** len(shape) - 1, shape)
    axes = [partition(frequencies(side) * shifts / side, degree, shifts, periodic=True) for side in shape]
    return axes[0] if len(shape) == 1 else torch.einsum("ar,bc->abrc", *axes).flatten(0, 1)


def _in_double(filters: Tensor) -> Tensor:
    filters = torch.as_tensor(filters).detach().cpu()
    return filters.to(torch.promote_types(filters.dtype, torch.float64))


def _check_size(bands: int, shape: Shape) -> None:
    whole_number("the number of bands", bands, 1, MAX_BANDS)
    if bands * math.prod(shape) > MAX_FILTER_VALUES:
        raise ValueError(
            f"{bands} bands on a grid of {shape} are {bands * math.prod(shape):,} values, "
            f"above the limit of {MAX_FILTER_VALUES:,}"
        )
