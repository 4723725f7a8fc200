"""The fused op as a module that owns its weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..arguments import whole_number
from ..ops.options import POOLS, Fill, check_finite, parse_pools, parse_slopes, parse_views
from .initialisation import normal, start_convolutions
from .tracing.sequential import read_stack

_KEYWORDS = {
    each.__name__: tuple(each.__kwdefaults__ or ()) for each in (ops.rotate_conv_max, ops.score_maps, ops.locate)
}


def _is_list(values: Any) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str)


def _for_each_layer(values: Any, depth: int) -> Any:
    return values if _is_list(values) else [values] * depth


def _per_layer(name: str, values: Any, depth: int) -> tuple[int, ...]:
    counts = tuple(whole_number(name, value, 1) for value in _for_each_layer(values, depth))
    if len(counts) != depth:
        raise ValueError(f"{name} must have one entry for each of the {depth} layers, got {len(counts)}")
    return counts


class RotateConvMax(nn.Module):
    """Turn images through many angles, run convolutions on each view, and take each head's maximum score.

    Maps (N, in_channels, H, W) to (N, groups * heads), or to (N, views, groups * heads) with `per_view`.
    `channels`, `kernel_sizes`, `strides`, `slopes` and `pools` have an entry per layer, or one value for all layers;
    `channels` and `heads` count per group. `bias` adds a trained offset to each result, and `generator` draws the
    starting weights. The other options are those of `rotate_conv_max`.
    """

    # A layer that was pickled without these reads them here.
    interpolation = "nearest"
    slopes: tuple[float, ...] | None = None
    pools: tuple[str | None, ...] | None = None

    def __init__(
        self,
        in_channels: int,
        channels: int | Sequence[int],
        kernel_sizes: int | Sequence[int],
        heads: int = 1,
        *,
        angles: int | Sequence[float] = 8,
        flip: bool = False,
        expand: bool = True,
        fill: Fill = 0.0,
        interpolation: str = "nearest",
        bound: int = 0,
        strides: int | Sequence[int] | None = None,
        slopes: float | Sequence[float] | None = None,
        pools: str | Sequence[str | None] | None = None,
        groups: int = 1,
        per_view: bool = False,
        bias: bool = False,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        lists: list[Any] = [given for given in (channels, kernel_sizes, strides, slopes, pools) if _is_list(given)]
        depth = next((len(given) for given in lists if hasattr(given, "__len__")), 1)
        whole_number("the number of layers", depth, 1)
        self.in_channels = whole_number("in_channels", in_channels, 1)
        self.channels = _per_layer("channels", channels, depth)
        self.kernel_sizes = _per_layer("kernel_sizes", kernel_sizes, depth)
        self.strides = _per_layer("strides", 1 if strides is None else strides, depth)
        if slopes is not None:
            self.slopes = parse_slopes(_for_each_layer(slopes, depth), depth)
        if pools is not None:
            self.pools = tuple(POOLS[pool] for pool in parse_pools(_for_each_layer(pools, depth), depth))
        self.heads = whole_number("heads", heads, 1)
        self.groups = whole_number("groups", groups, 1)
        self.bound = whole_number("bound", bound, least=0)
        views = parse_views(angles, flip, expand, fill, interpolation)
        check_finite(views.angles)
        self.angles = views.angles if isinstance(angles, Iterable) else len(views.angles)
        self.flip, self.expand, self.interpolation, self.per_view = flip, expand, interpolation, per_view
        self.fill = fill if isinstance(fill, str) else views.channel_fills or views.fill

        def parameter(units: int, *shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(self.groups * units, *shape, device=device, dtype=dtype))

        layers = zip(self.channels, (self.in_channels, *self.channels), self.kernel_sizes, strict=False)
        self.weights = nn.ParameterList(parameter(outputs, inputs, size, size) for outputs, inputs, size in layers)
        self.biases = nn.ParameterList(parameter(outputs) for outputs in self.channels)
        self.readout = parameter(self.heads, self.channels[-1])
        self.offset = parameter(self.heads) if bias else None
        self.reset_parameters(generator)

    @classmethod
    def from_sequential(cls, stack: nn.Module | Iterable[nn.Module], **options: Any) -> "RotateConvMax":
        """A layer with copies of the weights of a stack that the wrappers could fuse whole.

        That is `Conv2d`, each perhaps with frozen batch norm, a ReLU or leaky ReLU, and 2×2 pooling. A last 1×1
        `Conv2d` that nothing follows becomes the readout; with none, each last channel is a head.
        `options` are those of the views, `bound` and `per_view`.
        """
        network, margin = read_stack(stack)
        first = network.weights[0]
        options["bound"] = whole_number("bound", options.get("bound", 0), least=0) + margin
        layer = cls(
            first.shape[1],
            [weight.shape[0] for weight in network.weights],
            [weight.shape[2] for weight in network.weights],
            network.readout.shape[0],
            groups=1,
            bias=network.offset is not None,
            generator=torch.Generator(),
            device=first.device,
            dtype=first.dtype,
            **network.options,
            **options,
        )
        targets: list[Any] = [*layer.weights, *layer.biases, layer.readout, layer.offset]
        for target, source in zip(targets, [*network.weights, *network.biases, *network[2:4]], strict=True):
            if source is not None:  # what the stack lacks is a constant here, so training keeps it the same network
                target.requires_grad_(source.requires_grad).detach().copy_(source.detach())
        return layer

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw new weights, under which every unit is active on any plain background from 0 to 1."""
        start_convolutions(list(self.weights), list(self.biases), self.groups, generator)
        self.readout.copy_(normal(self.readout.shape, generator) / self.channels[-1] ** 0.5)
        if self.offset is not None:
            self.offset.zero_()

    def forward(self, images: Tensor) -> Tensor:
        return self.max(images)[0]

    def max(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The values that `forward` returns, and their (view, row, column) indices."""
        values, indices = ops.rotate_conv_max(images, *self._network(), **self._options("rotate_conv_max"))
        return values if self.offset is None else values + self.offset, indices

    def locate(self, indices: Tensor, image_size: Sequence[int]) -> ops.Location:
        """Turn the indices of `max` into (x, y, angle, mirrored), in the pixels of an input of size (H, W)."""
        return ops.locate(indices, tuple(image_size), self.kernel_sizes, **self._options("locate"))

    def score_maps(self, images: Tensor) -> Tensor:
        """Every score, those outside the bound too, as (N, views, groups * heads, rows, columns)."""
        maps = ops.score_maps(images, *self._network(), **self._options("score_maps"))
        return maps if self.offset is None else maps + self.offset[:, None, None]

    def extra_repr(self) -> str:
        names = ("in_channels", "channels", "kernel_sizes", "heads", *_KEYWORDS["rotate_conv_max"])
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _network(self) -> tuple[list[Tensor], list[Tensor], Tensor]:
        return list(self.weights), list(self.biases), self.readout

    def _options(self, function: str) -> dict[str, Any]:
        """The attributes that one of the op's functions takes as keywords."""
        return {name: getattr(self, name) for name in _KEYWORDS[function]}
