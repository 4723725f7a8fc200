"""How far a deformation moves the features, beside what the theorems allow."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .deformations import MAX_JACOBIAN, deform, jacobian_norm, sup_norm
from .grids import check_signals, grid_dims, radii, widened


class Stability(NamedTuple):
    """One value for each signal, over all its channels. Each is at most the next.

    Attributes:
        distance: E2(S T_tau f - S f), as measured.
        lipschitz: ‖T_tau f - f‖.
        sobolev: 2^d ‖tau‖∞ ‖∇f‖.
        bandlimited: 2^d σ ‖tau‖∞ ‖f‖, for f of bandwidth σ.
    """

    distance: Tensor
    lipschitz: Tensor
    sobolev: Tensor
    bandlimited: Tensor


def measure_stability(features: Callable[[Tensor], Tensor], signals: Tensor, tau: Tensor) -> Stability:
    """Deform signals `(N, C, *grid)` or `(N, *grid)` by `tau`.

    The bounds hold for any 1-Lipschitz `features`, such as `Scattering`.
    """
    if (slope := jacobian_norm(tau)) > MAX_JACOBIAN * (1 + 1e-5):
        raise ValueError(f"the bounds need every entry of tau's Jacobian to be at most 1/2, and one is {slope:.3g}")
    shape = tuple(tau.shape[1:])
    check_signals(signals, shape, batched=False)
    signals = widened(signals)
    channels = signals[:, None] if signals.ndim == tau.ndim else signals
    check_signals(channels, shape, batched=True)
    deformed = deform(signals, tau)
    factor = 2 ** len(tau) * sup_norm(tau)
    return Stability(
        distance=norm(features(deformed) - features(signals)),
        lipschitz=norm(deformed - signals),
        sobolev=factor * gradient_norm(channels),
        bandlimited=factor * bandwidth(channels) * norm(signals),
    )


def norm(signals: Tensor) -> Tensor:
    """The Euclidean norm of each of `(N, ...)`; of features, that is E2."""
    wide = torch.promote_types(signals.dtype, torch.float64)
    return torch.linalg.vector_norm(signals.flatten(1), dim=1, dtype=wide).to(signals.real.dtype)


def gradient_norm(signals: Tensor) -> Tensor:
    """‖∇f‖ for each of the band-limited periodic signals with the samples `(N, C, *grid)`."""
    amplitudes, frequencies = _amplitudes(signals)
    return norm(amplitudes * frequencies)


def bandwidth(signals: Tensor) -> Tensor:
    """For each of `(N, C, *grid)`, the highest frequency that is above rounding error, in radians per pixel."""
    amplitudes, frequencies = _amplitudes(signals)
    peak = amplitudes.flatten(1).amax(1, keepdim=True)
    present = amplitudes.flatten(1) > 4 * torch.finfo(amplitudes.dtype).eps * peak
    return (present * frequencies.expand_as(amplitudes).flatten(1)).amax(1)


def _amplitudes(signals: Tensor) -> tuple[Tensor, Tensor]:
    if signals.ndim not in (3, 4):
        raise ValueError(f"signals must have the shape (N, C, length) or (N, C, H, W), got {tuple(signals.shape)}")
    shape = tuple(signals.shape[2:])
    check_signals(signals, shape, batched=True)
    signals = widened(signals)
    amplitudes = torch.fft.fftn(signals, dim=grid_dims(shape), norm="ortho").abs() if signals.numel() else signals
    return amplitudes, radii(shape).to(amplitudes)
