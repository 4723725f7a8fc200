"""The public function, and its form for a chunk of the views."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..functional import needs_plain_torch
from ..options import Angles, Views
from . import autograd, reference
from .library import UNROTATE
from .options import Unrotation, as_fields, check_all_views, parse_size, parse_unrotation


def unrotate(
    maps: Tensor,
    size: Sequence[int],
    angles: Angles = 8,
    *,
    flip: bool = False,
    expand: bool = True,
    interpolation: str = "bilinear",
    reduce: str | None = "mean",
) -> Tensor:
    """Turn (N, V, K, rows, cols) maps on the views' canvas back onto the images, and pool them into (N, K, H, W).

    Args:
        size: the images' (H, W).
        angles, flip, expand: as given to `rotate`.
        interpolation: "bilinear" or "nearest". Both repeat the canvas's edge.
        reduce: "mean" or "max" over the views whose canvas covers a pixel, or over all where none does. The first of
            equal maxima takes the gradient. None keeps every view, as (N, V, K, H, W).
    """
    options = parse_unrotation(angles, flip, expand, interpolation, reduce)
    check_all_views(maps, options.views)
    return _run(maps, *parse_size(size), options)[0]


def unrotate_chunk(
    maps: Tensor, size: Sequence[int], views: Views, first: int, reduce: str | None
) -> tuple[Tensor, Tensor]:
    """`unrotate` for the maps of some consecutive `views`, from the view `first` on.

    Returns:
        For "mean", the chunk's share: the shares add up to the mean. For "max", the chunk's maximum and the int32
        winners, numbered among all views; -inf and -1 where none of the chunk counts. Otherwise the winners are empty.
    """
    edge = views._replace(fill=None, reflect=False, channel_fills=())
    return _run(maps, *parse_size(size), Unrotation(edge, reduce, first))


def _run(maps: Tensor, height: int, width: int, options: Unrotation) -> tuple[Tensor, Tensor]:
    if needs_plain_torch(maps.device):
        return reference.turn_back(maps, height, width, options)
    if torch.compiler.is_compiling():
        return UNROTATE(maps, height, width, *as_fields(options))
    return autograd.unrotate(options, maps, height, width)
