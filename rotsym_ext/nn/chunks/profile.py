"""Trial runs of a module's replica on a few views, which show whether its views can run apart, and in what memory."""

import math
import random
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ...ops.autograd import Function
from ...ops.torch_internals import HOOK_TABLES
from ..nested import leaves, map_leaves
from ..views.calls import Block, Call
from ..views.fusion import run_module
from ..views.pooling import Pooling
from .batch_norm import BatchNormCall, Statistics, TrainingBatchNorms
from .randomness import generator_state, seeded
from .replicas import copy_of, state_of, trial_replica, weights_of

FIRST_VIEWS = [Block(slice(None), 0, 1)]


class Profile(NamedTuple):
    """Of a module whose views can run apart. Sizes are bytes for each pixel of a view."""

    saved: float  # for the backward pass
    saved_by_kernels: float  # the part of that which they cap in each call
    largest: float  # of any one tensor
    outputs: int  # numbers for each view
    has_batch_norm: bool  # in training mode
    is_random: bool
    is_differentiated: bool
    gains_channels_last: bool
    weight_bytes: int


class _Inseparable(Exception):
    """Says why the views must run together."""


def with_own_arguments(call: Call) -> Call:
    """Copies, containers included, which a trial may change."""
    args, kwargs = map_leaves(copy_of, (call.args, call.kwargs))
    return call._replace(args=args, kwargs=kwargs)


def on_noise(call: Call, *seeds: int) -> Call:
    """With an image for each seed, since equal images would hide a layer that mixes them."""
    images, *others = call.tensors()
    noise = [torch.rand(images.shape[1:], generator=torch.Generator().manual_seed(s), device="cpu") for s in seeds]
    rows = [seed % len(images) for seed in seeds]
    others = [other if role == "share" else other[rows] for other, role in zip(others, call.roles, strict=True)]
    batch = torch.stack(noise).to(images).requires_grad_(images.requires_grad)
    return with_own_arguments(call.with_tensors([batch, *others]))


class _Meter(TorchFunctionMode):
    """Measures activations. What has a weight's shape is taken to be made from weights alone."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weight_shapes = {tuple(sorted(weight.shape)) for weight in weights}
        self.largest = self.saves = 0
        self.saved: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and self._is_activation(result) and not _is_kernels_buffer(result):
            self.largest = max(self.largest, result.nbytes)
        return result

    def save(self, tensor: Tensor) -> None:
        self.saves += 1
        if self._is_activation(tensor):
            self.saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    def _is_activation(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tuple(sorted(tensor.shape)) not in self._weight_shapes


def _is_kernels_buffer(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.ndim == 1


def profile_of(module: nn.Module, pooling: Pooling) -> Profile | str:
    """Or why the views must run together."""
    before = _other_generators()
    try:
        profile = _compare_runs(module, pooling)
    except _Inseparable as reason:
        return str(reason)
    except Exception as error:  # the real call, on all views, shows whether that was the module's fault or the trial's
        return f"it raises {type(error).__name__} on a few views"
    return profile if _other_generators() == before else "it draws from Python's or NumPy's random generator"


def _other_generators() -> Any:
    """Python's and NumPy's, whose draws recomputation would not repeat."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), *state[2:]


def _compare_runs(module: nn.Module, pooling: Pooling) -> Profile:
    """Views can run apart if one's results do not depend on the others, and the module stays as it is."""
    replica, device, firsts = trial_replica(module), pooling.call.images.device, []
    weights, originals = weights_of(replica), weights_of(module)
    own = [new for new, old in zip(weights, originals, strict=True) if new is not old]  # not those of scripted parts
    for seed in (1, 2):  # the first run may fill caches, which is no side effect
        call, meter = on_noise(pooling.call, 0, seed), _Meter(weights)
        norms = TrainingBatchNorms(partial(_normalise_alone, 2, meter))
        members, tensors = _members(replica, call), [copy_of(tensor) for tensor in _tensors(replica, call)]
        with seeded(device, 0), torch.autograd.graph.saved_tensors_hooks(meter.save, lambda nothing: nothing):
            state = generator_state(device)
            with meter, norms:
                output = run_module(replica, call, FIRST_VIEWS)
            is_random = generator_state(device) != state
        pooling.check(output, 2)
        outputs = leaves(output)
        if not all(each.ndim > 0 and each.is_floating_point() for each in outputs):
            raise _Inseparable("it returns a scalar or whole numbers")
        nodes = _recomputable_graph(outputs, [*own, *call.tensors()])
        firsts.append([each.detach()[0] for each in outputs])
    pairs = zip([*tensors, *originals], [*_tensors(replica, call), *weights], strict=False)
    if not all(old.equal(new) for old, new in pairs) or not _are_same(members, _members(replica, call)):
        raise _Inseparable("it changes its buffers, weights, attributes or arguments")
    # Three views would draw other random numbers than two.
    if not all(map(_alike, *firsts)) or not (is_random or _gives(replica, on_noise(call, 0, 1, 2), firsts[0])):
        raise _Inseparable("one view's result depends on the others, or on their number")
    may_gain = _may_gain_channels_last(replica, call) and not any(map(_is_users_function, nodes))
    pixels, saved = 2 * math.prod(call.canvas()), meter.saved.values()
    return Profile(
        saved=sum(tensor.untyped_storage().nbytes() for tensor in saved) / pixels,
        saved_by_kernels=sum(each.nbytes for each in saved if _is_kernels_buffer(each)) / pixels,
        largest=meter.largest / pixels,
        outputs=sum(each.numel() for each in firsts[0]),
        has_batch_norm=norms.count > 0,
        is_random=is_random,
        is_differentiated=bool(nodes),
        gains_channels_last=may_gain and _gives(replica, call._replace(channels_last=True), firsts[1]),
        weight_bytes=sum(weight.nbytes for weight in weights),
    )


def _is_users_function(node: Any) -> bool:
    """No trial runs its backward pass, which may depend on the layout."""
    return isinstance(node, BackwardCFunction) and not issubclass(node._forward_cls, Function)  # type: ignore[attr-defined]


def _may_gain_channels_last(replica: nn.Module, call: Call) -> bool:
    """oneDNN's convolutions and pooling are faster in it, where the channels fill a vector."""
    if not call.images.is_cpu or call.images.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    if any(isinstance(part, (nn.InstanceNorm2d, nn.GroupNorm)) for part in replica.modules()):
        return False
    widths = [part.out_channels for part in replica.modules() if isinstance(part, nn.Conv2d)]
    return len(widths) >= 2 and max(widths) >= 8


def _gives(replica: nn.Module, call: Call, expected: list[Tensor]) -> bool:
    """Whether the first view's results are these, though sums may be in another order."""
    norms = TrainingBatchNorms(partial(_normalise_alone, len(call.images), None))
    try:
        with torch.no_grad(), seeded(call.images.device, 0), norms:
            outputs = leaves(run_module(replica, call, FIRST_VIEWS))
    except RuntimeError:  # as from `view`, which needs the usual layout
        return False
    return all(_alike(first, output[0], 1000) for first, output in zip(expected, outputs, strict=True))


def _normalise_alone(views: int, meter: _Meter | None, _: int, call: BatchNormCall) -> Tensor:
    """By the first view's statistics, so that only other layers can make it depend on the others."""
    if meter is not None and torch.is_grad_enabled():
        before = meter.saves
        torch.ones((), requires_grad=True).exp()
        if meter.saves == before:  # a checkpoint took the tensor, and would recompute with a chunk's statistics
            raise _Inseparable("it checkpoints batch norm in training mode")
    statistics = Statistics.of(call.input.detach()[: call.input.shape[0] // views])
    statistics.variance += 1e-2  # a view's one value in a channel has none
    statistics.mean /= 2  # which would also hide every layer before
    return statistics.normalise(call)


def _alike(first: Tensor, second: Tensor, roundings: int = 8) -> bool:
    if first.shape != second.shape:
        return False
    scale = float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0.0
    return torch.allclose(first, second, rtol=0, atol=roundings * torch.finfo(first.dtype).eps * scale, equal_nan=True)


def _tensors(module: nn.Module, call: Call) -> list[Tensor]:
    """What a run must not change in place. Batch norm counts its batches apart from the chunks."""
    counters = {id(buffer) for name, buffer in module.named_buffers() if name.endswith("num_batches_tracked")}
    return [*(tensor for tensor in state_of(module) if id(tensor) not in counters), *call.tensors()[1:]]


def _members(module: nn.Module, call: Call) -> list[Any]:
    """Attributes and arguments, or what they contain, but for the tensors that hooks set, as pruning does."""
    values = [*call.args, *call.kwargs.values()]
    for part in module.modules():
        hooked = any(getattr(part, table) for table in HOOK_TABLES)
        values += [value for value in vars(part).values() if not (hooked and isinstance(value, Tensor))]
    members: list[Any] = []
    for value in values:
        contents = value.values() if isinstance(value, dict) else value
        members += contents if isinstance(value, (list, set, dict)) else [value]
    return members


def _are_same(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(old is new for old, new in zip(before, after, strict=True))


def _recomputable_graph(outputs: list[Tensor], inputs: list[Tensor]) -> set[Any]:
    """The nodes of autograd that lead to the outputs. Recomputation finds the gradients of `inputs` only."""
    seen, nodes = set(), [output.grad_fn for output in outputs]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
    if {id(node.variable) for node in seen if hasattr(node, "variable")} - set(map(id, inputs)):
        raise _Inseparable("it differentiates a tensor that is neither its weight nor its argument")
    if any("CheckpointFunction" in node.name() for node in seen):
        raise _Inseparable("reentrant checkpointing hides its gradients")
    return seen
