"""Copies of a module that share its weights, for runs that must leave no mark on it."""

import copy
from collections import OrderedDict, deque
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.torch_internals import HOOK_TABLES
from ..tracing.inspection import is_patched, is_torchs


def can_replicate(module: nn.Module) -> bool:
    """Whether a replica's run can neither reach other processes nor update the original's statistics."""
    for part in module.modules():
        if isinstance(part, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            return False
        if part.training and isinstance(part, nn.SyncBatchNorm):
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


def replicate(module: nn.Module, weights: list[Tensor], hooks: bool = True) -> nn.Module:
    """A module with `weights` in place of `weights_of(module)`, and with its own attributes and buffers.

    Without `hooks` it keeps only those that leave no mark elsewhere.
    """
    swaps: dict[int, Any] = {id(buffer): buffer.clone() for buffer in module.buffers()}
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
        state = vars(swaps[id(part)])
        state.update(swapped(vars(part)))
        for table in () if hooks else HOOK_TABLES:
            state[table] = OrderedDict({key: hook for key, hook in state[table].items() if _is_harmless(hook)})
    return swaps.get(id(module), module)


def has_users_hooks(module: nn.Module) -> bool:
    tables = (getattr(part, table) for part in module.modules() for table in HOOK_TABLES)
    return any(not _is_harmless(hook) for table in tables for hook in table.values())


def _is_harmless(hook: Any) -> bool:
    """torch's own, as for pruning, and those by which a Hugging Face model fills in its output."""
    return is_torchs(hook) or getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
