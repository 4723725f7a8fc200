"""One call of a wrapper, and the arguments that its module gets for all of the views or for some."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ...ops.checks import check_images, check_tensors
from ...ops.geometry import canvas_size
from ...ops.options import Views, view_count
from ..nested import leaves, with_leaves


class Block(NamedTuple):
    """Consecutive views of some images. They are all of the views, or all mirrored, or none mirrored."""

    images: slice | Tensor
    first: int
    views: int


Chunk = Sequence[Block] | None  # what one call of the module sees; None is every view of every image


class Call(NamedTuple):
    """The images go to the module first, or by `keyword`. Each view gets `padding` more pixels on every side.

    `roles` has "share", "repeat" or "rotate" for each tensor among the other arguments.
    """

    images: Tensor
    keyword: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    views: Views
    roles: tuple[str, ...] = ()
    padding: int = 0
    channels_last: bool = False  # the layout that the module gets its views in

    def canvas(self) -> tuple[int, int]:
        """The size of what the module sees."""
        rows, cols = canvas_size(self.images.shape[2], self.images.shape[3], self.views)
        return rows + 2 * self.padding, cols + 2 * self.padding

    def tensors(self) -> list[Tensor]:
        return leaves((self.images, self.args, self.kwargs))

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        """An argument whose tensors stay is not copied, since the module may fill it in."""
        remaining = iter(tensors[1:])

        def renewed(argument: Any) -> Any:
            old = leaves(argument)
            new = [next(remaining) for _ in old]
            return argument if all([a is b for a, b in zip(old, new, strict=True)]) else with_leaves(argument, new)  # noqa: C419

        args = tuple([renewed(each) for each in self.args])
        kwargs = {name: renewed(each) for name, each in self.kwargs.items()}
        return self._replace(images=tensors[0], args=args, kwargs=kwargs)

    def turned(self, chunk: Chunk) -> Tensor:
        """The chunk's views as one batch."""
        return self.in_layout(self._turn(self.images, self.views, chunk))

    def in_layout(self, maps: Tensor) -> Tensor:
        return maps.to(memory_format=torch.channels_last) if self.channels_last else maps

    def arguments(self, batch: Any, chunk: Chunk) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What to call the module with, where `batch` stands for the chunk's views."""
        args, kwargs = self.args, self.kwargs
        if self.roles:
            tensors = zip(self.tensors()[1:], self.roles, strict=True)
            call = self.with_tensors([self.images, *[self._for_views(*each, chunk) for each in tensors]])
            args, kwargs = call.args, call.kwargs
        return ((batch, *args), kwargs) if self.keyword is None else (args, {self.keyword: batch, **kwargs})

    def _for_views(self, tensor: Tensor, role: str, chunk: Chunk) -> Tensor:
        if role == "share":
            return tensor
        if role == "repeat":
            blocks = chunk or [Block(slice(None), 0, view_count(self.views))]
            return torch.cat([tensor[block.images].repeat_interleave(block.views, 0) for block in blocks])
        views = self.views._replace(fill=None if self.views.fill is None else 0.0, channel_fills=())
        maps = tensor.unsqueeze(1).flatten(1, -3)
        if not tensor.is_floating_point():  # labels cannot be blended
            maps, views = maps.double(), views._replace(bilinear=False)
        turned = self._turn(maps, views, chunk).to(tensor.dtype)
        return turned.reshape(turned.shape[0], *tensor.shape[1:-2], *turned.shape[-2:])

    def _turn(self, images: Tensor, views: Views, chunk: Chunk) -> Tensor:
        batch = on_views(ops.rotate, images, views, chunk)
        if not self.padding:
            return batch
        if views.fill is None:
            return F.pad(batch, (self.padding,) * 4, "replicate")
        fills = views.channel_fills or (views.fill,) * batch.shape[1]
        return torch.stack([F.pad(batch[:, c], (self.padding,) * 4, value=fill) for c, fill in enumerate(fills)], 1)


def parse_call(images: Any, args: tuple[Any, ...], kwargs: dict[str, Any], views: Views) -> Call:
    """Without a positional argument, the images are the first keyword argument that is a batch of images."""
    keyword = None
    if images is None and not args:
        tensors = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
        batches = [name for name in tensors if kwargs[name].ndim == 4 and kwargs[name].is_floating_point()]
        if tensors:
            keyword = (batches or tensors)[0]
            images, kwargs = kwargs[keyword], {name: value for name, value in kwargs.items() if name != keyword}
    if not isinstance(images, Tensor):
        raise TypeError(f"the first argument must be a tensor of (N, C, H, W) images, got {type(images).__name__}")
    check_tensors([images])
    check_images(images.shape, views)
    return Call(images, keyword, args, kwargs, views)


def on_views(op: Callable[..., Tensor], images: Tensor, views: Views, chunk: Chunk) -> Tensor:
    """Call `rotate`, or an op with its keywords, for a chunk. The result has a row for each view, image by image."""
    if chunk is None:
        return op(images, **keywords(views)).flatten(0, 1)
    parts = [_on_block(op, images[block.images], views, block) for block in chunk]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _on_block(op: Callable[..., Tensor], images: Tensor, views: Views, block: Block) -> Tensor:
    if block.views == view_count(views):
        return on_views(op, images, views, None)
    mirrored, first = divmod(block.first, len(views.angles))
    part = views._replace(angles=views.angles[first : first + block.views], flip=False)
    height, width = images.shape[2:]
    if canvas_size(height, width, part) != canvas_size(height, width, views):  # half turns alone keep a rectangle
        part = part._replace(angles=(*part.angles, 90.0))
    return op(images.flip(-1) if mirrored else images, **keywords(part))[:, : block.views].flatten(0, 1)


def keywords(views: Views) -> dict[str, Any]:
    """The inverse of `parse_views`."""
    boundary = "reflect" if views.reflect else "edge"
    return {
        "angles": views.angles,
        "flip": views.flip,
        "expand": views.expand,
        "fill": boundary if views.fill is None else views.channel_fills or views.fill,
        "interpolation": "bilinear" if views.bilinear else "nearest",
    }
