"""Turning images, and turning maps back, as an expert would in plain PyTorch: by ready tables and grids."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.geometry import ONE, Maps, canvas_size, coordinates, inverse_maps, source_table, view_maps
from ..ops.options import Views, view_count


def _grids(maps: Maps, source: tuple[int, int], target: tuple[int, int], like: Tensor) -> Tensor:
    """(V, *target, 2) for `grid_sample`. Half precision could not tell the pixels apart."""
    axes = [coordinates([each[axis] for each in maps], target, like.device).double() / source[axis] for axis in (1, 0)]
    return (torch.stack(axes, -1) * (2 / ONE) - 1).to(torch.promote_types(like.dtype, torch.float32))


def _sample(sources: Tensor, grids: Tensor, padding: str) -> Tensor:
    return F.grid_sample(sources.to(grids.dtype), grids, "bilinear", padding, align_corners=False).to(sources.dtype)


def _is_exact(height: int, width: int, views: Views) -> bool:
    """Whether each pixel of a view is one pixel of the image, so that an index table serves."""
    rows, cols = canvas_size(height, width, views)
    is_centred = (rows - height) % 2 == 0 and (cols - width) % 2 == 0
    return not views.bilinear or (is_centred and all(angle % 90 == 0 for angle in views.angles))


class Rotation:
    """Gives the (N * V, C, rows, cols) views of images like these, with `margin` more pixels on each side."""

    def __init__(self, images: Tensor, views: Views, margin: int = 0) -> None:
        height, width = images.shape[2:]
        self.count, self.canvas, self.margin = view_count(views), canvas_size(height, width, views), margin
        self.padding = "reflection" if views.reflect else "border" if views.fill is None else "zeros"
        fills = views.channel_fills or (views.fill or 0.0,) * images.shape[1]
        self.fills = images.new_tensor(fills)[:, None, None] if any(fills) else None
        self.table: Tensor | None = None
        self.grids: Tensor | None = None
        if not _is_exact(height, width, views):
            self.grids = _grids(view_maps(height, width, views), (height, width), self.canvas, images)
        elif views.angles != (0,) or views.flip or self.canvas != (height, width):
            self.table = source_table(height, width, views, images.device).flatten()
            self.reads_fill = bool((self.table == height * width).any())

    def __call__(self, images: Tensor, channels_last: bool) -> Tensor:
        views = self._gathered(images) if self.table is not None else self._resampled(images)
        # With one channel, `contiguous` would not tell the layouts apart.
        views = views.permute(0, 1, 3, 4, 2) if channels_last else views
        batch = views.flatten(0, 1).contiguous()
        batch = batch.permute(0, 3, 1, 2) if channels_last else batch
        if not self.margin:
            return batch
        if self.fills is not None:
            return F.pad(batch - self.fills, (self.margin,) * 4) + self.fills
        return F.pad(batch, (self.margin,) * 4, "constant" if self.padding == "zeros" else "replicate")

    def _gathered(self, images: Tensor) -> Tensor:
        assert self.table is not None
        pixels = images.flatten(2)
        if self.reads_fill and self.fills is None:
            pixels = F.pad(pixels, (0, 1))
        elif self.reads_fill and self.fills is not None:
            pixels = torch.cat([pixels, self.fills[:, 0].expand(len(images), -1, -1)], 2)
        if torch.compiler.is_exporting():  # ONNX's Gather is faster than its GatherElements; in torch it is the reverse
            views = pixels.index_select(2, self.table)
        else:
            views = pixels.gather(2, self.table.expand(*images.shape[:2], -1))
        return views.unflatten(2, (self.count, *self.canvas)).transpose(1, 2)

    def _resampled(self, images: Tensor) -> Tensor:
        if self.grids is None:
            return images[:, None]
        sources = images if self.fills is None else images - self.fills
        if len(images) == 1:  # `grid_sample` shares out only its batch among the threads
            views = _sample(sources.expand(self.count, -1, -1, -1), self.grids, self.padding)[None]
        else:
            views = _sample(sources, self.grids.flatten(0, 1).expand(len(images), -1, -1, -1), self.padding)
            views = views.unflatten(2, (self.count, -1)).transpose(1, 2)
        return views if self.fills is None else views + self.fills


class Unrotation:
    """Pools (N, V, K, rows, cols) maps like these into (N, K, *size), over the views that cover each pixel."""

    def __init__(self, maps: Tensor, size: tuple[int, int], views: Views, reduce: str) -> None:
        (rows, cols), inverse = canvas_size(*size, views), inverse_maps(*size, views)
        y, x = (coordinates([each[axis] for each in inverse], size, maps.device) for axis in (0, 1))
        covered = (y >= 0) & (y < rows * ONE) & (x >= 0) & (x < cols * ONE)
        covered = (covered | ~covered.any(0))[:, None]
        self.size, self.reduce, self.is_covered = size, reduce, bool(covered.all())
        shares = (covered / covered.sum(0, dtype=torch.float64)).to(maps.dtype)
        self.weights = shares if reduce == "mean" else shares.log() if reduce == "logmeanexp" else covered.log()
        self.is_exact = _is_exact(*size, views)
        if self.is_exact:
            self.table = ((y // ONE).clamp(0, rows - 1) * cols + (x // ONE).clamp(0, cols - 1)).flatten(1)[:, None]
        else:
            self.grids = _grids(inverse, (rows, cols), size, maps).repeat(len(maps), 1, 1, 1)

    def __call__(self, maps: Tensor) -> Tensor:
        if self.is_exact:
            every = maps.flatten(3).gather(3, self.table.expand(*maps.shape[:3], -1)).unflatten(3, self.size)
        else:
            every = _sample(maps.flatten(0, 1), self.grids, "border").unflatten(0, maps.shape[:2])
        if self.is_covered:
            return pool(every, self.reduce)
        if self.reduce == "mean":
            return (every * self.weights).sum(1)
        every = every + self.weights.to(every.dtype)
        return maximum(every, 1) if self.reduce == "max" else every.logsumexp(1)


def maximum(values: Tensor, dim: int) -> Tensor:
    """`amax` is the faster, but its gradient is slow and is shared among equal maxima."""
    return values.max(dim).values if values.requires_grad else values.amax(dim)


def pool(results: Tensor, reduce: str) -> Tensor:
    """Over the views of (N, V, ...)."""
    if reduce == "logmeanexp":
        return results.logsumexp(1) - math.log(results.shape[1])
    return results.mean(1) if reduce == "mean" else maximum(results, 1)
