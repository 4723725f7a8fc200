"""Trial runs of a module's replica on two views, which show whether its views can run apart, and in what memory."""

import math
import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ...ops.autograd import Function
from ...ops.torch_internals import HOOK_TABLES
from ..nested import leaves
from ..views.calls import Block, Call
from ..views.fusion import run_module
from ..views.pooling import Pooling
from .batch_norm import BatchNormCall, Statistics, TrainingBatchNorms
from .randomness import generator_state, seeded
from .replicas import aliases, replicate, weights_of

TWO_VIEWS = [Block(slice(None), 0, 1)]  # of two images


class Profile(NamedTuple):
    """Of a module whose views can run apart. Sizes are bytes for each pixel of a view."""

    saved: float  # for the backward pass
    largest: float  # of any one tensor
    outputs: int  # numbers for each view
    has_batch_norm: bool  # in training mode
    is_random: bool
    has_side_effects: bool  # on its attributes
    is_differentiated: bool
    gains_channels_last: bool
    weight_bytes: int


def two_images(call: Call, seed: int) -> Call:
    """Noise, since equal images would hide a layer that mixes them. The first image is the same for every seed."""
    shape = call.images.shape[1:]
    noise = [torch.rand(shape, generator=torch.Generator().manual_seed(each), device="cpu") for each in (0, seed)]
    images, *others = aliases(call.tensors())
    others = [other[[0, 0]] if own else other for other, own in zip(others, call.per_image, strict=True)]
    return call.with_tensors(aliases([torch.stack(noise).to(images).requires_grad_(images.requires_grad), *others]))


class _Meter(TorchFunctionMode):
    """Measures activations. What has a weight's shape is taken to be made from weights alone."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weight_shapes = {tuple(sorted(weight.shape)) for weight in weights}
        self.largest = 0
        self.saved: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and self._is_activation(result):
            self.largest = max(self.largest, result.nbytes)
        return result

    def save(self, tensor: Tensor) -> None:
        if self._is_activation(tensor):
            self.saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    def _is_activation(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tuple(sorted(tensor.shape)) not in self._weight_shapes


def profile_of(module: nn.Module, pooling: Pooling) -> Profile | None:
    """None if the views must run together."""
    before = _other_generators()
    try:
        profile = _compare_two_runs(module, pooling)
    except Exception:  # the real call, on all views, shows whether that was the module's fault or the trial's
        return None
    return profile if _other_generators() == before else None


def _other_generators() -> Any:
    """Python's and NumPy's, whose draws recomputation would not repeat."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), *state[2:]


def _compare_two_runs(module: nn.Module, pooling: Pooling) -> Profile | None:
    """Views can run apart if one's results do not depend on the other, and the buffers stay as they are."""
    weights = aliases(weights_of(module))
    replica, device, firsts = replicate(module, weights, hooks=False), pooling.call.images.device, []
    for seed in (1, 2):  # the first run may fill caches, which is no side effect
        call, meter, norms = two_images(pooling.call, seed), _Meter(weights), TrainingBatchNorms(_normalise_alone)
        attributes, buffers = _attributes(replica), [buffer.clone() for buffer in _buffers(replica)]
        with seeded(device, 0), torch.autograd.graph.saved_tensors_hooks(meter.save, lambda nothing: nothing):
            state = generator_state(device)
            with meter, norms:
                output = run_module(replica, call, TWO_VIEWS)
            is_random = generator_state(device) != state
        pooling.check(output, 2)
        outputs = leaves(output)
        if not all(each.ndim > 0 and each.is_floating_point() for each in outputs):
            return None
        nodes, inputs = _graph(outputs), set(map(id, [*weights, *call.tensors()]))
        # Recomputation must find every gradient, and reentrant checkpointing hides its own.
        if any(id(node.variable) not in inputs for node in nodes if hasattr(node, "variable")):
            return None
        if any("CheckpointFunction" in node.name() for node in nodes):
            return None
        firsts.append([each.detach()[0] for each in outputs])
    if not all(map(_alike, *firsts)) or not all(map(torch.equal, buffers, _buffers(replica))):
        return None
    pixels, has_side_effects = 2 * math.prod(call.canvas()), not _same_attributes(attributes, _attributes(replica))
    # In channels-last, batch norm sums with a hundred times the error, and dropout draws other masks.
    keeps_layout = norms.count > 0 or is_random or any(map(_is_users_function, nodes))
    return Profile(
        saved=sum(tensor.untyped_storage().nbytes() for tensor in meter.saved.values()) / pixels,
        largest=meter.largest / pixels,
        outputs=sum(each.numel() for each in firsts[0]),
        has_batch_norm=norms.count > 0,
        is_random=is_random,
        has_side_effects=has_side_effects,
        is_differentiated=bool(nodes),
        gains_channels_last=not keeps_layout and _gains_channels_last(replica, call, firsts[1]),
        weight_bytes=sum(weight.nbytes for weight in weights),
    )


def _is_users_function(node: Any) -> bool:
    """No trial runs its backward pass, which may depend on the layout."""
    return isinstance(node, BackwardCFunction) and not issubclass(node._forward_cls, Function)  # type: ignore[attr-defined]


def _gains_channels_last(replica: nn.Module, call: Call, expected: list[Tensor]) -> bool:
    """oneDNN's convolutions and pooling are faster in it, where the channels fill a vector."""
    wide = [part for part in replica.modules() if isinstance(part, nn.Conv2d) and part.out_channels >= 16]
    if not call.images.is_cpu or call.images.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    if len(wide) < 2 or any(isinstance(part, (nn.InstanceNorm2d, nn.GroupNorm)) for part in replica.modules()):
        return False
    try:
        with torch.no_grad():
            outputs = leaves(run_module(replica, call._replace(channels_last=True), TWO_VIEWS))
    except RuntimeError:  # `view` needs the usual layout
        return False
    return all(_alike(first, output[0], 1000) for first, output in zip(expected, outputs, strict=True))


def _normalise_alone(_: int, call: BatchNormCall) -> Tensor:
    """By the first view's statistics, so that only other layers can make it depend on the second."""
    statistics = Statistics.of(call.input.detach()[: call.input.shape[0] // 2])
    statistics.variance += 1e-2  # a view's one value in a channel has none
    statistics.mean /= 2  # which would also hide every layer before
    return statistics.normalise(call)


def _alike(first: Tensor, second: Tensor, roundings: int = 8) -> bool:
    scale = float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0.0
    return torch.allclose(first, second, rtol=0, atol=roundings * torch.finfo(first.dtype).eps * scale, equal_nan=True)


def _buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in module.named_buffers() if not name.endswith("num_batches_tracked")]


def _attributes(module: nn.Module) -> list[Any]:
    """With the members of containers. A module with hooks has its tensors set by them, as pruning does."""
    values: list[Any] = []
    for part in module.modules():
        hooked = any(getattr(part, table) for table in HOOK_TABLES)
        for value in vars(part).values():
            if isinstance(value, (list, set, dict)):
                values += value.values() if isinstance(value, dict) else value
            elif not (hooked and isinstance(value, Tensor)):
                values.append(value)
    return values


def _same_attributes(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(old is new for old, new in zip(before, after, strict=True))


def _graph(outputs: list[Tensor]) -> set[Any]:
    """The nodes of autograd that lead to the outputs."""
    seen, nodes = set(), [output.grad_fn for output in outputs]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
    return seen
