"""Scattering features of ordinary images, pooled so that turning an image about its centre does not change them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..arguments import whole_number
from .frames import Frame, check_scales, spline_frame
from .grids import Signals, check_shape, map_signals
from .splines import partition
from .transform import Scattering

# Cycles that a weight makes around the image's centre, and over a half turn of the bands.
POSITION_HARMONICS = 4
ORIENTATION_HARMONICS = 2
# Added under the square root, whose slope at 0 would magnify rounding errors. Images should be of about unit variance.
ROOT_FLOOR = 0.1


class ImageScattering(nn.Module):
    """Maps images `(..., H, W)`, which need not be periodic, to features `(..., blocks, features)`.

    The images are extended by reflection and scattered on a tight polar frame, and the square root of every path but
    the empty one is taken. Without `invariant`, each path is a block. With it, a block is the paths that turn into each
    other, summed under weights ring(radius) · exp(i k angle + i m orientation). A turn of the image multiplies such a
    sum by a phase, so its modulus is kept, or the sum itself where the phases of angle and orientation cancel.

    Args:
        scales: by default, as many as leave about 8 cells along the shorter side.
        wavelet: as for `spline_frame`. Under this pooling, sectors classify better than Gabor bands on most sets.
        rings: of equal width, around the centre.
        flip: average the features of the image and of its mirror image.

    Attributes:
        layers: the length of each block's paths.
    """

    blocks: Tensor
    mirrored: Tensor
    weights: Tensor
    steady: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        *,
        scales: int | None = None,
        orientations: int = 6,
        depth: int = 2,
        degree: int = 3,
        wavelet: str = "sector",
        invariant: bool = True,
        rings: int = 3,
        flip: bool = False,
    ) -> None:
        super().__init__()
        self.shape, self.invariant, self.flip = check_shape(shape), invariant, flip
        if len(self.shape) != 2:
            raise ValueError(f"images have two dimensions, got the shape {self.shape}")
        scales = check_scales(max(1, round(math.log2(min(shape) / 8))) if scales is None else scales, self.shape)
        self.margin = min(2**scales, min(shape) // 2 - 1)
        canvas = [side + 2 * self.margin for side in self.shape]
        frame = spline_frame(canvas, degree, scales=scales, orientations=orientations, wavelet=wavelet, tight=True)
        if invariant and orientations % 2:
            raise ValueError(f"invariance to quarter turns needs an even number of orientations, got {orientations}")
        self.scattering = Scattering(frame, depth)

        paths = self.scattering.paths
        places = {path: place for place, path in enumerate(paths)}

        def moved(path: tuple[int, ...], sign: int, turn: int) -> int:
            return places[tuple(band - band % orientations + (sign * band + turn) % orientations for band in path)]

        leaders = [path for path in paths if not (invariant and path and path[0] % orientations)]
        self.layers = [len(path) for path in leaders]
        turns = range(orientations if invariant else 1)
        weights, steady = self._weights(frame, orientations, whole_number("rings", rings, 1, 64))
        tables = {
            "blocks": torch.tensor([[moved(path, 1, turn) for turn in turns] for path in leaders]),
            "mirrored": torch.tensor([moved(path, -1, 0) for path in paths]),
            "weights": weights,
            "steady": steady,
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def scatter(self, images: Signals) -> Signals:
        """The feature maps before the root and the pooling: a 1-Lipschitz function of the images."""
        return map_signals(self._scatter, images, self.shape, self.blocks.device)

    def forward(self, images: Signals) -> Signals:
        return map_signals(self._features, images, self.shape, self.blocks.device)

    def _scatter(self, images: Tensor) -> Tensor:
        # Reflection gives a pixel at most four copies, which doubles a distance.
        return self.scattering(functional.pad(images[:, None] / 2, [self.margin] * 4, mode="reflect")[:, 0])

    def _features(self, images: Tensor) -> Tensor:
        maps = self._scatter(images)
        maps = torch.cat([maps[:, :1], (maps[:, 1:].relu() + ROOT_FLOOR).sqrt()], dim=1)
        features = self._pool(maps)
        if self.flip:
            features = (features + self._pool(maps.flip(-1)[:, self.mirrored.to(maps.device)])) / 2
        return features

    def _pool(self, maps: Tensor) -> Tensor:
        blocks = maps[:, self.blocks.to(maps.device)].flatten(2)
        if not self.invariant:
            return blocks
        sums = (blocks @ self.weights.to(blocks)).to(blocks.dtype).unflatten(-1, (-1, 2))
        steady = self.steady.to(maps.device)
        return torch.cat([sums[..., steady, :].flatten(2), torch.view_as_complex(sums)[..., ~steady].abs()], dim=2)

    def _weights(self, frame: Frame, orientations: int, rings: int) -> tuple[Tensor, Tensor]:
        """`(orientations * cells, sums * 2)` real and imaginary parts, and which sums a turn leaves as they are."""
        offsets = [torch.arange(side, dtype=torch.float64) - (side - 1) / 2 for side in self.shape]
        down, right = torch.meshgrid(*offsets, indexing="ij")
        radius, angle = torch.hypot(down, right), torch.atan2(-down, right)
        masks = partition(radius / max(self.shape) * 2 * rings - 0.5, 1, rings, periodic=False)
        masks /= masks.sum((1, 2), keepdim=True).clamp(min=1)
        orientation = torch.arange(orientations, dtype=torch.float64)[:, None, None] * (torch.pi / orientations)
        # Sampling a weight at the coarse cells would alias it, so it is drawn on the pixels and low-pass filtered.
        to_cells = Scattering(frame, depth=0)

        most = min(ORIENTATION_HARMONICS, orientations // 2)
        harmonics = [(k, m) for k in range(POSITION_HARMONICS + 1) for m in range(-most if k else 0, most + 1)]
        sums = []
        for k, m in harmonics:
            # The central pixel has no angle, so it joins only the sums that do not depend on one.
            wave = masks * torch.exp(1j * (k - 2 * m) * angle) * ((radius > 0) | (k == 2 * m))
            parts = to_cells(functional.pad(torch.stack([wave.real, wave.imag]), [self.margin] * 4))
            sums.append(torch.complex(*parts) * torch.exp(2j * m * orientation) / orientations)
        steady = torch.tensor([k == 0 for k, _ in harmonics]).repeat_interleave(rings)
        return torch.view_as_real(torch.cat(sums).flatten(1).T.contiguous()).flatten(1), steady
