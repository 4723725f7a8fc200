"""Pooling a module's output over the views, all at once or in shares that are merged."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.geometry import canvas_size
from ...ops.options import view_count
from ...ops.unrotation.functional import unrotate_chunk
from ..nested import leaves, map_leaves
from .calls import Call

REDUCTIONS = ("mean", "max", "logmeanexp")


class Share(NamedTuple):
    """What some of the views contribute to a result. A maximum comes with its views, or -1 where none counts."""

    values: Tensor
    winners: Tensor | None = None


class Pooling(NamedTuple):
    """How the results of a call's views are pooled. With `turn_back`, maps return to the images' frame first."""

    call: Call
    reduce: str
    turn_back: bool

    def of_output(self, output: Any) -> Any:
        """Pool each tensor that the module gave for all views of all images. A scalar, such as a loss, is kept."""
        self.check(output, self.call.images.shape[0] * view_count(self.call.views))
        return map_leaves(self._of_member, output)

    def check(self, output: Any, count: int) -> None:
        """Refuse an output that is not one result for each of `count` views."""
        tensors = leaves(output)
        members = [tensor for tensor in tensors if tensor.ndim > 0]
        if not members:
            got = (
                "a scalar" if tensors else f"{type(output).__name__} with no tensor in a tuple, list, dict or dataclass"
            )
            raise ValueError(f"the module must return a tensor with one row for each view, but returned {got}")
        for member in members:
            if member.shape[0] != count:
                raise ValueError(
                    f"the module got a batch of {count} views, but returned a tensor of shape {tuple(member.shape)}; "
                    "each tensor that it returns must have one row for each view, or be a scalar"
                )
        if self.turn_back and not any([self.is_map(member.shape[1:]) for member in members]):  # noqa: C419
            rows, cols = self.call.canvas()
            shapes = ", ".join(str(tuple(member.shape)) for member in members)
            raise ValueError(
                f"Equivariant needs a module that returns maps, ({count}, channels, {rows}, {cols}) or that extent at "
                f"another resolution, but it returned {shapes}. For scores or features use Invariant"
            )

    def is_map(self, shape: torch.Size) -> bool:
        """Whether one view's result is turned back. One without channels must have the canvas's very size."""
        if not self.turn_back or len(shape) < 2:
            return False
        rows, cols = self.call.canvas()
        if len(shape) == 2:
            return shape[0] == rows and shape[1] == cols
        return shape[-2] == shape[-1] if rows == cols else abs(shape[-2] * cols - shape[-1] * rows) < rows + cols

    def share(self, results: Tensor, first: int) -> Share:
        """Of (N, views, ...) results, from the view `first` on."""
        if self.is_map(results.shape[2:]):
            return self._share_of_maps(results, first)
        count = view_count(self.call.views)
        if self.reduce == "max":
            values, winners = results.max(1)
            return Share(values, winners + first)
        if self.reduce == "logmeanexp":
            return Share(results.logsumexp(1) - math.log(count))
        return Share(results.mean(1) if results.shape[1] == count else results.mean(1) * (results.shape[1] / count))

    def merge(self, earlier: Share, later: Share) -> Share:
        """The share of both. The first of equal maxima wins, and a NaN beats every number."""
        if earlier.winners is None or later.winners is None:
            return Share((torch.add if self.reduce == "mean" else torch.logaddexp)(earlier.values, later.values))
        better = (later.values > earlier.values) | (later.values.isnan() & ~earlier.values.isnan())
        better |= earlier.winners < 0
        return Share(later.values.where(better, earlier.values), later.winners.where(better, earlier.winners))

    def gradient(self, share: Share, result: Share, grad: Tensor) -> Tensor:
        """The gradient of a share's values, from that of the result that it was merged into."""
        if share.winners is not None and result.winners is not None:
            return grad.where(share.winners == result.winners, 0)
        return grad if self.reduce == "mean" else grad * (share.values.detach() - result.values).exp()

    def _of_member(self, member: Tensor) -> Tensor:
        if member.ndim == 0:
            return member
        results = member.unflatten(0, (self.call.images.shape[0], view_count(self.call.views)))
        if member.is_floating_point() or member.is_complex():
            return self.share(results, 0).values.contiguous()
        return self._vote(results)

    def _vote(self, results: Tensor) -> Tensor:
        """Whole numbers have no mean, so the commonest wins, and the lowest of equally common ones."""
        if not self.is_map(results.shape[2:]):
            return results.amax(1) if self.reduce == "max" else results.long().mode(1).values.to(results.dtype)
        nearest = self._replace(call=self.call._replace(views=self.call.views._replace(bilinear=False)))
        if self.reduce == "max":
            return nearest.share(results.double(), 0).values.to(results.dtype)
        labels, weights = nearest._turned_back(results.double(), 0)
        unique = 2.0**52 + torch.arange(results.shape[1], device=results.device, dtype=torch.float64)
        labels = labels.where(weights > 0, unique[:, None, None, None])  # so a view with no say agrees with none
        return _with_channels_of(results, labels.mode(1).values).to(results.dtype)

    def _share_of_maps(self, results: Tensor, first: int) -> Share:
        if self.reduce == "logmeanexp":
            maps, weights = self._turned_back(results, first)
            # A finite floor, since a sum of only -inf has a gradient of NaN.
            terms = maps.where(weights > 0, torch.finfo(maps.dtype).min) + weights.where(weights > 0, 1).log()
            return Share(_with_channels_of(results, terms.logsumexp(1)))
        values, winners = unrotate_chunk(*self._on_canvas(results), self.call.views, first, self.reduce)
        values = _with_channels_of(results, values)
        return Share(values, winners.view_as(values) if self.reduce == "max" else None)

    def _turned_back(self, results: Tensor, first: int) -> tuple[Tensor, Tensor]:
        """Each view's maps, (N, views, K, H, W), and its weight in each pixel's mean, (views, 1, H, W)."""
        (maps, size), views = self._on_canvas(results), self.call.views
        ones = maps.new_ones(1, 1, 1, *maps.shape[-2:])
        weights = [unrotate_chunk(ones, size, views, first + view, "mean")[0] for view in range(maps.shape[1])]
        return unrotate_chunk(maps, size, views, first, None)[0], torch.cat(weights)

    def _on_canvas(self, results: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """The images' size at the maps' resolution, and the maps as (N, views, K, rows, cols) on that size's canvas."""
        maps, (rows, cols) = results.unsqueeze(2).flatten(2, -3), self.call.canvas()
        height, width = self.call.images.shape[2:]
        if maps.shape[-2] != rows or maps.shape[-1] != cols:
            height = max(1, (2 * height * maps.shape[-2] + rows) // (2 * rows))
            width = max(1, (2 * width * maps.shape[-1] + cols) // (2 * cols))
        missing = canvas_size(height, width, self.call.views)[0] - maps.shape[-2]
        if missing != 0:  # only a square canvas can differ; the centres must stay together
            batch = F.pad(maps.flatten(0, 1), ((missing + 1) // 2,) * 4, "replicate")
            maps = (F.avg_pool2d(batch, 2, 1) if missing % 2 else batch).unflatten(0, maps.shape[:2])
        return maps, (height, width)


def _with_channels_of(results: Tensor, maps: Tensor) -> Tensor:
    return maps.reshape(maps.shape[0], *results.shape[2:-2], *maps.shape[-2:])
