"""A copy of a module in which every layer and wrapper of this package is written in plain PyTorch."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import Equivariant, Invariant, RotateConvMax
from ..nn.nested import map_leaves
from ..nn.views.calls import parse_call
from ..nn.views.pooling import Pooling
from ..ops import reference
from ..ops.options import LayerOptions, layer_options, parse_options
from .plain_views import Rotation, Unrotation, maximum, pool

WRAPPERS = (Invariant, Equivariant)
OUR_MODULES = (RotateConvMax, *WRAPPERS)


class _Plain(nn.Module):
    channels_last: bool
    ready: dict[Any, Any]  # tables and grids by the input's shape, which a first eager call makes


class PlainLayer(RotateConvMax, _Plain):
    def forward(self, images: Tensor) -> Tensor:
        scores, bound = self._scores(images), self.bound
        scores = scores[:, :, bound : scores.shape[2] - bound, bound : scores.shape[3] - bound]
        values = scores.flatten(2).max(2).values if scores.requires_grad else scores.amax((2, 3))
        values = values.unflatten(0, (len(images), -1))
        values = values if self.per_view else maximum(values, 1)
        return values if self.offset is None else values + self.offset

    def max(self, images: Tensor) -> tuple[Tensor, Tensor]:
        options = self._prepared(images)[0]
        values, indices = reference.maxima_of(self._scores(images).unflatten(0, (len(images), -1)), options)
        return values if self.offset is None else values + self.offset, indices

    def score_maps(self, images: Tensor) -> Tensor:
        maps = self._scores(images).unflatten(0, (len(images), -1))
        return maps if self.offset is None else maps + self.offset[:, None, None]

    def _prepared(self, images: Tensor) -> Any:
        if (shape := tuple(images.shape)) not in self.ready:
            options = parse_options(len(self.channels), **self._options("rotate_conv_max"))
            self.ready[shape] = options, layer_options(options), Rotation(images, options.views)
        return self.ready[shape]

    def _scores(self, images: Tensor) -> Tensor:
        _, layers, rotation = self._prepared(images)
        maps = rotation(images, self.channels_last)
        for index, (weight, bias, layer) in enumerate(zip(self.weights, self.biases, layers, strict=True)):
            maps = _run_layer(maps, weight, bias, layer, self.groups if index else 1)
        return F.conv2d(maps, self.readout[:, :, None, None], groups=self.groups)


def _run_layer(maps: Tensor, weight: Tensor, bias: Tensor, layer: LayerOptions, groups: int) -> Tensor:
    """Unlike the reference, this pads within the convolution and activates in place."""
    size, stride = weight.shape[-1], layer.stride
    maps = maps if size % 2 else F.pad(maps, (0, 1, 0, 1))
    if size == 1 and stride > 1:  # torch 2.13 corrupts memory in the channels-last gradient of such a layer
        maps, stride = maps[:, :, ::stride, ::stride], 1
    maps = F.conv2d(maps, weight, bias, stride, (size - 1) // 2, groups=groups)
    if layer.slope != 1:
        maps = F.leaky_relu_(maps, layer.slope) if layer.slope else maps.relu_()
    return reference.pool(maps, layer)


class _PlainWrapper(_Plain):
    def forward(self: Any, images: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if images is None or args or kwargs:
            raise ValueError(
                "there is no plain version of a wrapper that is called with keywords, or with more than its images"
            )
        if (shape := tuple(images.shape)) not in self.ready:
            pooling = Pooling(parse_call(images.detach(), (), {}, self._views()), self.reduce, self._TURN_BACK)
            margin = self._trials.padding(self.module, pooling) if self.expand else 0
            pooling = pooling._replace(call=pooling.call._replace(padding=margin))
            self.ready[shape] = pooling, Rotation(images, pooling.call.views, margin), {}
        pooling, rotation, unrotations = self.ready[shape]

        def pooled(member: Tensor) -> Tensor:
            if member.ndim == 0:
                return member
            if not member.is_floating_point():
                return pooling.of_output(member)
            results = member.unflatten(0, (shape[0], -1))
            if not pooling.is_map(member.shape[1:]):
                return pool(results, self.reduce)
            maps, size = pooling._on_canvas(results)
            if size not in unrotations:
                unrotations[size] = Unrotation(maps, size, pooling.call.views, self.reduce)
            return unrotations[size](maps).reshape(shape[0], *member.shape[1:-2], *size)

        output = self.module(rotation(images, self.channels_last))
        return pooled(output) if isinstance(output, Tensor) else map_leaves(pooled, output)


class PlainInvariant(_PlainWrapper, Invariant):
    pass


class PlainEquivariant(_PlainWrapper, Equivariant):
    pass


_PLAIN = {RotateConvMax: PlainLayer, Invariant: PlainInvariant, Equivariant: PlainEquivariant}


def plain_copy(module: nn.Module, channels_last: bool) -> nn.Module:
    """Its parameters come in the same order as the module's."""
    twin = copy.deepcopy(module)
    for part in twin.modules():
        for ours, plain in _PLAIN.items():
            if isinstance(part, ours):
                # A subclass keeps its own methods, and reaches the plain ones through `super()`.
                part.__class__ = plain if type(part) is ours else type(type(part).__name__, (type(part), plain), {})
                vars(part).update(channels_last=channels_last, ready={})
    for weight in twin.parameters():
        if channels_last and weight.ndim == 4:
            weight.data = weight.data.to(memory_format=torch.channels_last)
    return twin
