"""Copies of a module, for runs that must leave no mark on it."""

import copy
import random
from collections import OrderedDict, deque
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...ops.torch_internals import HOOK_TABLES
from ..tracing.inspection import is_patched, is_torchs

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def can_replicate(module: nn.Module) -> bool:
    """Whether a replica's run can neither reach other processes nor change the original's statistics or generators."""
    for part in module.modules():
        if isinstance(part, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            return False
        if part.training and isinstance(part, nn.SyncBatchNorm):
            return False
        if any(isinstance(value, GENERATORS) for value in vars(part).values()):
            return False
        if is_patched(part) and any(_has_statistics(part)):
            return False  # its code is bound to the original
    return all(type(weight) in (Tensor, nn.Parameter) for weight in module.parameters())  # not lazy, not sharded


def _has_statistics(module: nn.Module) -> list[bool]:
    return [part.training and any(True for _ in part.buffers(recurse=False)) for part in module.modules()]


def weights_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *(buffer for buffer in module.buffers() if buffer.requires_grad)]


def aliases(tensors: list[Tensor]) -> list[Tensor]:
    """Leaves with the same data, whose gradients reach neither the originals nor their hooks."""
    return [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def state_of(module: nn.Module) -> list[Tensor]:
    """Its buffers, and the constant tensors among its plain attributes."""
    values = (value for part in module.modules() for value in vars(part).values())
    return [*module.buffers(), *(value for value in values if isinstance(value, Tensor) and not value.requires_grad)]


def trial_replica(module: nn.Module) -> nn.Module:
    """With its own weights too, which a forward may update, and without the user's hooks."""
    replica = replicate(module, [copy_of(weight) for weight in weights_of(module)])
    for part in replica.modules():
        for table in () if isinstance(part, torch.jit.ScriptModule) else HOOK_TABLES:
            hooks = getattr(part, table)
            vars(part)[table] = OrderedDict({key: hook for key, hook in hooks.items() if _is_harmless(hook)})
    return replica


def replicate(module: nn.Module, weights: list[Tensor]) -> nn.Module:
    """A module with `weights` in place of `weights_of(module)`, and with its own attributes and buffers."""
    swaps: dict[int, Any] = {id(tensor): tensor.clone() for tensor in state_of(module)}
    swaps.update(zip(map(id, weights_of(module)), weights, strict=True))
    parts = [part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
    swaps.update({id(part): object.__new__(type(part)) for part in parts})

    def swapped(value: Any) -> Any:
        kind = type(value)
        if kind is dict or kind is OrderedDict:
            return kind({key: swapped(member) for key, member in value.items()})
        if kind is list or kind is tuple:
            return kind(map(swapped, value))
        if kind is MethodType:
            return MethodType(value.__func__, swaps.get(id(value.__self__), value.__self__))
        return copy.copy(value) if isinstance(value, (dict, set, deque)) else swaps.get(id(value), value)

    for part in parts:
        vars(swaps[id(part)]).update(swapped(vars(part)))
    return swaps.get(id(module), module)


def has_users_hooks(module: nn.Module) -> bool:
    tables = (getattr(part, table) for part in module.modules() for table in HOOK_TABLES)
    return any(not _is_harmless(hook) for table in tables for hook in table.values())


def _is_harmless(hook: Any) -> bool:
    """torch's own, as for pruning, and those by which a Hugging Face model fills in its output."""
    return is_torchs(hook) or getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
