"""The angle at which an image shows its class, read from how all the network's features vary as the image turns.

No one feature tells it: training on every angle teaches each to answer over a quarter turn or more. So each class has
a template of all their variation, as harmonics of the angle, and an image is turned until it matches that.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .network import HARMONICS, Network

# 0° is left out, since there an image escapes interpolation and has sharper features.
_TURNS = (11.25, 33.75, 56.25, 78.75)
_STARTS = 8  # images that each seed one attempt at a template
_ROUNDS = 5
# Variation below this many of the features' standard deviations counts for less in a match.
_FAINT = 0.4
# A template's norm is its images' mean match. Below this it is partly made of clutter, and would give false angles.
_LEAST_AGREEMENT = 0.62
# A match is a correlation. An angle is given only if it matches this well, and this much better than any angle that is
# more than a sixth of the period away.
_LEAST_MATCH = 0.55
_LEAST_LEAD = 0.2


class Orientation(NamedTuple):
    """Turning the image `angle` degrees counter-clockwise, or that plus `period`, brings it to its class's pose."""

    angle: float
    period: int


@torch.no_grad()
def learn_templates(network: Network, frames: Tensor, rows: Tensor, targets: Tensor) -> None:
    """Give each class the template that its frames among `rows`, each at its own best angle, agree on, if they do."""
    features = torch.cat([_features(network, frames[batch]) for batch in rows.split(16)])
    network.feature_median.copy_(features.flatten(0, 2).median(0).values)
    network.feature_spread.copy_(features.flatten(0, 2).std(0) + 1e-12)
    spectra = _spectra(network, features)
    for label in targets.unique():
        members = spectra[targets == label]
        template = max((_align(members, start) for start in members[:_STARTS, 0]), key=lambda each: each.norm())
        if template.norm() < _LEAST_AGREEMENT:
            continue
        if network.flip:
            # Stand the class on its best axis of symmetry, so that an image and its mirror image agree on "up".
            plain, mirrored = _matches(members, template).unbind(1)
            template = template * _waves(_curve((plain * mirrored).sum(0)).argmax() / -2)[:, None]
        network.templates[label] = torch.view_as_real(template / template.norm())


@torch.no_grad()
def find_orientation(network: Network, image: Tensor, label: int) -> Orientation | None:
    """The orientation of (C, side, side), or None if no angle stands out, as for a disc or an even texture."""
    template = torch.view_as_complex(network.templates[label])
    matches = _matches(_spectra(network, _features(network, image[None])), template)[0]
    matches[1:] = matches[1:].conj().clone()  # a mirror image turns the other way
    curve = _curve(matches).amax(0)
    best, angle = curve.max(0)
    for period in (360, 180):
        distance = ((torch.arange(360, device=curve.device) - angle + period // 2) % period - period // 2).abs()
        if best >= _LEAST_MATCH and best - curve[distance > period / 6].max() >= _LEAST_LEAD:
            return Orientation(float(angle % period), period)
    return None


def _features(network: Network, images: Tensor) -> Tensor:
    """(N, mirrors, angles, features), at evenly spaced angles."""
    return network.view_features(images, _TURNS).unflatten(1, (-1, len(_TURNS))).transpose(2, 3).flatten(2, 3)


def _spectra(network: Network, features: Tensor) -> Tensor:
    """(N, mirrors, HARMONICS, features), of norm 1 unless faint. A feature counts only where it is above its median."""
    excess = (features - network.feature_median).relu() / network.feature_spread
    spectra = torch.fft.rfft(excess, dim=2, norm="forward")[:, :, 1 : HARMONICS + 1]
    return spectra / spectra.norm(dim=(2, 3), keepdim=True).clamp(min=_FAINT * (features.shape[3] / 2) ** 0.5)


def _align(spectra: Tensor, template: Tensor) -> Tensor:
    for _ in range(_ROUNDS):
        best = _curve(_matches(spectra, template)).flatten(1).argmax(1)
        template = (spectra[torch.arange(len(spectra)), best // 360] * _waves(best % 360)[..., None]).mean(0)
    return template


def _matches(spectra: Tensor, template: Tensor) -> Tensor:
    """(N, mirrors, HARMONICS): the harmonics of each image's correlation with the template as the image turns."""
    return (spectra * template.conj()).sum(-1)


def _curve(harmonics: Tensor) -> Tensor:
    """(..., HARMONICS) to the values (..., 360) at whole degrees."""
    return (harmonics @ _waves(torch.arange(360, device=harmonics.device)).T).real


def _waves(degrees: Tensor) -> Tensor:
    """(..., HARMONICS): what a turn through `degrees` multiplies each harmonic by."""
    return torch.exp(1j * degrees[..., None].float().deg2rad() * torch.arange(1, HARMONICS + 1, device=degrees.device))
