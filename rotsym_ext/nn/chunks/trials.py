"""What a wrapper learns about its module from trial runs of a replica, and for how long it remembers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.torch_internals import has_global_hooks, in_forward_mode, in_func_transform
from ..nested import leaves
from ..views.calls import Call
from ..views.fusion import run_module
from ..views.pooling import Pooling
from .profile import FIRST_VIEWS, Profile, on_noise, profile_of
from .randomness import seeded
from .replicas import GENERATORS, can_replicate, has_users_hooks, trial_replica

_MULTIPLES = (16, 32, 64, 128)  # that a U-Net may need of the canvas's side
_REMEMBERED = 64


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

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": {}}  # its keys hold in this process only

    def profile(self, module: nn.Module, pooling: Pooling) -> Profile | str:
        """Or why the views must run together."""
        if has_global_hooks() or has_users_hooks(module):
            return "it has hooks, which must see all views, once"
        size = math.prod(pooling.call.canvas()).bit_length() // 2, len(pooling.call.images) > 1 and pooling.call.roles
        return self.recall(profile_of, module, pooling, size) or "it cannot be copied for a trial run"

    def padding(self, module: nn.Module, pooling: Pooling) -> int:
        """What an expanded canvas lacks, on each side, of a size that the module can take."""
        images = pooling.call.images
        size = images.shape[2], images.shape[3]
        if not is_eager(images):  # no trial is possible, so the last eager call's answer stands
            return self._paddings.get(size, 0) if self._paddings else 0
        if size[0] % 2 or size[1] % 2 or images.shape[0] == 0:
            return 0
        padding = self.recall(_padding, module, pooling, size) or 0
        if padding or size in self._paddings:
            self._paddings[size] = padding
        return padding

    def recall(self, trial: Callable[[nn.Module, Pooling], Any], module: nn.Module, pooling: Pooling, size: Any) -> Any:
        """The trial's result for this module and size, or None if the module has no replica."""
        if leaves((pooling.call.args, pooling.call.kwargs), GENERATORS):  # a trial would draw from it
            return None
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
    yield device, call.images.shape[1], call.keyword, *call.kwargs, call.roles, torch.is_grad_enabled()
    yield torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    yield from ((tensor.ndim, tensor.dtype, tensor.requires_grad) for tensor in call.tensors())
    yield from leaves((call.args, call.kwargs), (bool, str))
    for part in module.modules():
        yield type(part), *[value for value in vars(part).values() if type(value) in (bool, float, str)]
        yield from [(weight.requires_grad, type(weight)) for weight in part._parameters.values() if weight is not None]


def _padding(module: nn.Module, pooling: Pooling) -> int:
    """The least with which the module runs and, if any gives that, returns maps of a whole fraction of the canvas."""
    call, side = on_noise(pooling.call, 0, 1), pooling.call.canvas()[0]
    replica, running = trial_replica(module), []
    for padding in dict.fromkeys([0, *(-side % multiple // 2 for multiple in _MULTIPLES)]):
        padded = pooling._replace(call=call._replace(padding=padding))
        try:
            with torch.no_grad(), seeded(call.images.device, 0):
                outputs = leaves(run_module(replica, padded.call, FIRST_VIEWS))
        except Exception:  # if no size suits it, the real call raises its error
            continue
        sides = [output.shape[-1] for output in outputs if padded.is_map(output.shape[1:])]
        if not sides or (side + 2 * padding) % max(sides) == 0:
            return padding
        running.append(padding)
    return running[0] if running else 0
