"""Trial runs of a module's replica on two views, which show whether chunks suit it and what padding it needs."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ops.torch_internals import HOOK_TABLES, in_forward_mode, in_func_transform
from .batch_norm import BatchNormCall, Statistics, TrainingBatchNorms
from .calls import Block, Call
from .fusion import run_module
from .nested import leaves
from .pooling import Pooling
from .randomness import generator_state, seeded
from .replicas import aliases, can_replicate, replicate, weights_of

_TWO_VIEWS = [Block(slice(None), 0, 1)]  # of two images
_MULTIPLES = (16, 32, 64, 128)  # that a U-Net may need of the canvas's side
_REMEMBERED = 64


class Profile(NamedTuple):
    """Of a module whose views can run apart. Sizes are bytes for each pixel of a view."""

    saved: float  # for the backward pass
    largest: float  # of any one tensor
    outputs: int  # numbers for each view
    has_batch_norm: bool  # in training mode
    is_random: bool
    has_side_effects: bool  # on its attributes


def is_eager(images: Tensor) -> bool:
    """Whether the images hold values, and nothing records or transforms the call."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or in_func_transform() or in_forward_mode():
        return False
    return type(images) in (Tensor, nn.Parameter) and not images.is_meta


class Trials:
    """Remembers what trials showed, for as long as the module's layers, modes and flags stay the same."""

    def __init__(self) -> None:
        self._known: dict[int, Any] = {}
        self._paddings: dict[tuple[int, int], int] = {}

    def profile(self, module: nn.Module, pooling: Pooling) -> Profile | None:
        """None if the views must run together."""
        rows, cols = pooling.call.canvas()
        return self._recall(_profile, module, pooling, (rows * cols).bit_length() // 2)

    def padding(self, module: nn.Module, pooling: Pooling) -> int:
        """What an expanded canvas lacks, on each side, of a size that the module can take."""
        images = pooling.call.images
        size = images.shape[2], images.shape[3]
        if not is_eager(images):  # no trial is possible, so the last eager call's answer stands
            return self._paddings.get(size, 0) if self._paddings else 0
        if size[0] % 2 or size[1] % 2 or images.shape[0] == 0:
            return 0
        padding = self._recall(_padding, module, pooling, size) or 0
        if padding or size in self._paddings:
            self._paddings[size] = padding
        return padding

    def _recall(self, trial: Any, module: nn.Module, pooling: Pooling, size: Any) -> Any:
        key = hash((trial, size, *_signature(module, pooling.call)))
        try:
            return self._known[key]
        except KeyError:
            result = trial(module, pooling) if can_replicate(module) else None
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[key] = result
        return result


def _signature(module: nn.Module, call: Call) -> Iterator[Any]:
    """All that may change what a module does, but for its counters."""
    device = call.images.device
    yield device, call.images.shape[1], call.keyword, *call.kwargs, call.per_image, torch.is_grad_enabled()
    yield torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    yield from ((tensor.ndim, tensor.dtype, tensor.requires_grad) for tensor in call.tensors())
    yield from leaves((call.args, call.kwargs), (bool, str))
    for part in module.modules():
        yield type(part), *[value for value in vars(part).values() if type(value) in (bool, float, str)]
        yield from [(weight.requires_grad, type(weight)) for weight in part._parameters.values() if weight is not None]


def _two_images(call: Call, seed: int) -> Call:
    """Noise, since equal images would hide a layer that mixes them. The first image is the same for every seed."""
    shape = call.images.shape[1:]
    noise = [torch.rand(shape, generator=torch.Generator().manual_seed(each), device="cpu") for each in (0, seed)]
    images, *others = aliases(call.tensors())
    others = [other[[0, 0]] if own else other for other, own in zip(others, call.per_image, strict=True)]
    return call.with_tensors(aliases([torch.stack(noise).to(images).requires_grad_(images.requires_grad), *others]))


def _padding(module: nn.Module, pooling: Pooling) -> int:
    """The least with which the module runs and, if any gives that, returns maps of a whole fraction of the canvas."""
    call, side = _two_images(pooling.call, 1), pooling.call.canvas()[0]
    replica, running = replicate(module, weights_of(module), hooks=False), []
    for padding in dict.fromkeys([0, *(-side % multiple // 2 for multiple in _MULTIPLES)]):
        padded = pooling._replace(call=call._replace(padding=padding))
        try:
            with torch.no_grad(), seeded(call.images.device, 0):
                outputs = leaves(run_module(replica, padded.call, _TWO_VIEWS))
        except Exception:  # if no size suits it, the real call raises its error
            continue
        sides = [output.shape[-1] for output in outputs if padded.is_map(output.shape[1:])]
        if not sides or (side + 2 * padding) % max(sides) == 0:
            return padding
        running.append(padding)
    return running[0] if running else 0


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


def _profile(module: nn.Module, pooling: Pooling) -> Profile | None:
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
        call, meter, norms = _two_images(pooling.call, seed), _Meter(weights), TrainingBatchNorms(_normalise_alone)
        attributes, buffers = _attributes(replica), [buffer.clone() for buffer in _buffers(replica)]
        with seeded(device, 0), torch.autograd.graph.saved_tensors_hooks(meter.save, lambda nothing: nothing):
            state = generator_state(device)
            with meter, norms:
                output = run_module(replica, call, _TWO_VIEWS)
            is_random = generator_state(device) != state
        pooling.check(output, 2)
        outputs = leaves(output)
        if not all(each.ndim > 0 and each.is_floating_point() for each in outputs):
            return None
        if not _reaches_only(outputs, [*weights, *call.tensors()]):
            return None
        firsts.append([each.detach()[0] for each in outputs])
    if not all(map(_alike, *firsts)) or not all(map(torch.equal, buffers, _buffers(replica))):
        return None
    rows, cols = call.canvas()
    return Profile(
        sum(tensor.untyped_storage().nbytes() for tensor in meter.saved.values()) / (2 * rows * cols),
        meter.largest / (2 * rows * cols),
        sum(each.numel() for each in firsts[0]),
        norms.count > 0,
        is_random,
        not _same_attributes(attributes, _attributes(replica)),
    )


def _normalise_alone(_: int, call: BatchNormCall) -> Tensor:
    """By the first view's statistics, so that only other layers can make it depend on the second."""
    statistics = Statistics.of(call.input.detach()[: call.input.shape[0] // 2])
    statistics.variance += 1e-2  # a view's one value in a channel has none
    statistics.mean /= 2  # which would also hide every layer before
    return statistics.normalise(call)


def _alike(first: Tensor, second: Tensor) -> bool:
    scale = float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0.0
    return torch.allclose(first, second, rtol=0, atol=8 * torch.finfo(first.dtype).eps * scale, equal_nan=True)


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


def _reaches_only(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    """Whether recomputation would find every gradient. Reentrant checkpointing hides its own."""
    known, seen, nodes = set(map(id, inputs)), set(), [output.grad_fn for output in outputs]
    while nodes:
        node: Any = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if (hasattr(node, "variable") and id(node.variable) not in known) or "CheckpointFunction" in node.name():
            return False
        nodes += [source for source, _ in node.next_functions]
    return True
