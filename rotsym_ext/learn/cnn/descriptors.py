"""Fixed statistics of an image's colours, edges and ridges at each octave, none of which a quarter turn changes.

A few hundred labels teach a CNN little about fine texture, and these need no labels. All are smooth functions of the
pixels, in plain torch, so they can be explained and exported.
"""

import math

import torch
from torch import Tensor, nn

from .architecture import Architecture
from .frames import zoom

_SIGMA, _RADIUS = 0.85, 2  # of the Gaussian derivatives, in pixels
_COARSEST = 8  # the least side of an octave
_FINEST_COLOUR = 64  # larger octaves take only the first channel, since cameras and JPEG keep little fine colour
_GRID = 16  # the side at which the octaves are correlated
_NOISE = 0.01  # in standard units
_RINGS = 5
_TONES, _TEXTURES = 16, 4  # the most principal components of colour whose tones, and whose octaves, are described
_COLOUR_FLOOR = 0.003  # of the total variance: weaker components are amplified less
LIMIT = 5.0  # standard deviations, at which a descriptor is clipped


class LinearExpert(nn.Module):
    """Logits that are linear in the descriptors."""

    axes: Tensor
    mean: Tensor
    gain: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, architecture: Architecture, flip: bool) -> None:
        super().__init__()
        self.flip, channels, count = flip, architecture.channels, architecture.descriptors
        self.register_buffer("axes", torch.zeros(min(channels, _TONES), channels))
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("gain", torch.zeros(count))
        self.register_buffer("weight", torch.zeros(count, architecture.classes))
        self.register_buffer("bias", torch.zeros(architecture.classes))

    def forward(self, images: Tensor) -> Tensor:
        rows = (describe(images, self.axes, self.flip) - self.mean) * self.gain
        return _weighted_sums(rows.clamp(-LIMIT, LIMIT)[:, None], self.weight)[:, 0] + self.bias


def colour_axes(sample: Tensor) -> Tensor:
    """(components, C): the whitened principal components of standardised pixels, the strongest first."""
    pixels = sample.transpose(0, 1).flatten(1).double()
    variances, directions = torch.linalg.eigh(torch.atleast_2d(pixels.cov()))
    total = variances.sum().clamp(min=1e-3)
    # A component that is only rounding, as in grey saved as RGB, is dropped.
    gains = (variances + _COLOUR_FLOOR * total).rsqrt() * (variances > 1e-8 * total)
    return (directions * gains).T.flip(0)[:_TONES].float().contiguous()


def describe(images: Tensor, axes: Tensor, flip: bool) -> Tensor:
    """Rows for standardised squares (N, C, size, size), given `colour_axes`. With `flip` a mirror changes none."""
    images = (axes @ images.flatten(2)).unflatten(2, images.shape[2:])
    grid = min(images.shape[-1] // 2, _GRID)
    coarse = zoom(images, 1, grid)
    parts, planes = [_tones(images), _tones(coarse), _weighted_sums(coarse, _rings(coarse)[0])], [coarse]
    images = images[:, :_TEXTURES]
    while (side := images.shape[-1]) >= _COARSEST:
        dx, dy, mean, cos, sin = _derivatives(images if side <= _FINEST_COLOUR else images[:, :1])
        slope, anisotropy = _norm(dx, dy), _norm(cos, sin)
        # Edges and lines as vectors at twice their angle, since neither has a direction.
        edge, line = ((dx * dx - dy * dy) / slope, 2 * dx * dy / slope), (cos, sin)
        signed = [slope, anisotropy + mean, anisotropy - mean]  # edges, valleys and ridges
        maps = [slope, *(each.relu() for each in signed[1:])]
        parts += [*map(_power_means, maps), *map(_log_moments, signed)]
        parts += [_shapes(slope, 2 * mean, 2 * anisotropy), _obliqueness(edge, line, slope)]
        parts += [_polar(*edge, slope, flip), _polar(*line, anisotropy, flip)]
        parts += [_correlations(torch.cat(pair, dim=2)) for pair in ((dx, dy), line) if dx.shape[1] > 1]
        if side >= grid:
            planes.append((zoom(torch.cat([slope[:, :1], *maps[1:]], dim=1), 1, grid) + _NOISE).log())
        images = zoom(images, 1, side // 2)
    stack = torch.cat(planes, dim=1)
    parts.append(_correlations(stack - stack.mean((2, 3), keepdim=True)))
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def _derivatives(images: Tensor) -> tuple[Tensor, ...]:
    """The gradient, and the Hessian as its mean eigenvalue and the two parts of the rest."""
    offsets = torch.arange(-_RADIUS, _RADIUS + 1, device=images.device, dtype=images.dtype)
    y, x = torch.meshgrid(offsets, offsets, indexing="ij")
    radial = (x * x + y * y) / 2
    gaussian = (-radial / _SIGMA**2).exp()
    gaussian = gaussian / gaussian.sum()
    filters = gaussian * torch.stack([x, y, radial - (gaussian * radial).sum(), (x * x - y * y) / 2, x * y])
    channels, padded = images.shape[1], nn.functional.pad(images, [_RADIUS] * 4, "reflect")
    maps = nn.functional.conv2d(padded, filters.repeat(channels, 1, 1)[:, None], groups=channels)
    return maps.unflatten(1, (channels, -1)).unbind(2)


def _norm(first: Tensor, second: Tensor) -> Tensor:
    return (first * first + second * second + (_NOISE / 10) ** 2).sqrt()


def _tones(images: Tensor) -> Tensor:
    """Each channel's mean, spread and extremes, and soft extremes between them."""
    values = images.flatten(2)
    mean = values.mean(2, keepdim=True)
    spread = ((values - mean).square().mean(2, keepdim=True) + _NOISE**2).sqrt()
    standard = (values - mean) / spread
    soft = [((k * standard).logsumexp(2, keepdim=True) - math.log(values.shape[2])) / k for k in (-2, -0.7, 0.7, 2)]
    extremes = [values.amin(2, keepdim=True), values.amax(2, keepdim=True)]
    return torch.cat([mean, spread.log(), *extremes, *(mean + spread * each for each in soft)], dim=2)


def _log_moments(maps: Tensor) -> Tensor:
    """The mean, spread and skew on a logarithmic scale, which like quantiles tell of the quiet parts of an image."""
    values = (maps.flatten(2).abs() / _NOISE + 1).log() * maps.flatten(2).sign()
    mean = values.mean(2)
    values = values - mean[..., None]
    squares = values * values
    spread = (squares.mean(2) + _NOISE).sqrt()
    return torch.stack([mean, spread, (squares * values).mean(2) / spread**3], dim=2)


def _power_means(maps: Tensor) -> Tensor:
    """The logarithm of the mean, and its steps to the root mean square, the fourth-power mean and the maximum."""
    values = maps.flatten(2) + _NOISE
    squares = values * values
    logs = [values.mean(2).log(), squares.mean(2).log() / 2, (squares * squares).mean(2).log() / 4]
    logs.append(values.amax(2).log())
    return torch.stack([logs[0], logs[1] - logs[0], logs[2] - logs[1], logs[3] - logs[2]], dim=2)


def _shapes(slope: Tensor, blob: Tensor, saddle: Tensor) -> Tensor:
    """Moments of what the surface is like around each pixel, whatever its contrast."""
    gain = (slope * slope + blob * blob + saddle * saddle + _NOISE**2).rsqrt()
    slope, blob, saddle = slope * gain, blob * gain, saddle * gain
    moments = [slope, blob, saddle, blob * slope, blob * blob, blob * saddle, blob * blob * blob]
    return torch.stack([moment.mean((2, 3)) for moment in moments], dim=2)


def _obliqueness(edge: tuple[Tensor, Tensor], line: tuple[Tensor, Tensor], slope: Tensor) -> Tensor:
    """How straight the edges are, how far they keep to two axes, and the lines that leave those, as cracks do."""
    cos, sin = edge
    total = slope.mean((2, 3), keepdim=True) + _NOISE
    axes = [(each / slope).mean((2, 3), keepdim=True) / total for each in (cos * cos - sin * sin, 2 * cos * sin)]
    agreement = (axes[0] * axes[0] + axes[1] * axes[1] + _NOISE**2).sqrt()
    along, across = (each / agreement for each in axes)
    long_edge, long_line = ([zoom(each, 1, max(slope.shape[-1] // 4, 4)) for each in pair] for pair in (edge, line))
    parts = [agreement.flatten(2), _power_means(_norm(*long_edge) / total)]
    for cos, sin in (line, long_line):
        energy = (1 - along) * cos * cos + (1 + along) * sin * sin - 2 * across * cos * sin
        parts.append(_power_means((energy.relu() / 2 + (_NOISE / 10) ** 2).sqrt() / total))
    return torch.cat(parts, dim=2)


def _polar(cos: Tensor, sin: Tensor, length: Tensor, flip: bool) -> Tensor:
    """In rings about the centre: the vectors' length and, unless mirrors are alike, which way they spiral."""
    rings, ring_cos, ring_sin = _rings(length)
    lengths = _weighted_sums(length, rings) + _NOISE
    if flip:
        return lengths.log()
    spirals = _weighted_sums(sin, ring_cos) - _weighted_sums(cos, ring_sin)
    return torch.cat([lengths.log(), spirals / lengths], dim=2)


def _weighted_sums(maps: Tensor, weights: Tensor) -> Tensor:
    """(N, C, sums). A matrix product would round an image by its place in the batch."""
    return (maps.flatten(2)[:, :, None] * weights.T.contiguous()).sum(3)


def _rings(maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(pixels, rings): weights that sum to 1, and those times the cosine and the sine of twice the polar angle."""
    side = maps.shape[-1]
    offsets = (2 * torch.arange(side, device=maps.device, dtype=maps.dtype) - (side - 1)) / side
    y, x = (each.reshape(-1, 1) for each in torch.meshgrid(offsets, offsets, indexing="ij"))
    squared = x * x + y * y + 1e-9
    weights = (1 - (squared.sqrt() * (_RINGS - 1) - torch.arange(_RINGS, device=maps.device)).abs()).relu() + 1e-9
    weights = weights / weights.sum(0)
    return weights, weights * (x * x - y * y) / squared, weights * 2 * x * y / squared


def _correlations(planes: Tensor) -> Tensor:
    """Between every two planes, over the positions and about zero."""
    values = planes.flatten(2)
    values = values * (values.square().mean(2, keepdim=True) + _NOISE**2).rsqrt()
    matrix = values @ values.transpose(1, 2) / values.shape[2]
    count = planes.shape[1]
    return matrix.flatten(1)[:, [row * count + column for row in range(count) for column in range(row)]]
