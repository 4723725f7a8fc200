"""The tensors within a module's arguments or output: in tuples, lists, dicts, dataclasses and namespaces."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor


def map_leaves(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """`value` in containers of the same types, with `function` applied to each member of the given kind."""
    if isinstance(value, kind):
        return function(value)
    if value is None or isinstance(value, (int, float, str, type)):
        return value
    if isinstance(value, (tuple, list)):
        members = [map_leaves(function, member, kind) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step), kind))
    if isinstance(value, Mapping):
        return _like(value, {key: map_leaves(function, member, kind) for key, member in value.items()})
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        names = vars(value) if isinstance(value, SimpleNamespace) else [each.name for each in dataclasses.fields(value)]
        twin = copy.copy(value)
        for name in names:
            object.__setattr__(twin, name, map_leaves(function, getattr(value, name), kind))  # frozen ones too
        return twin
    return value


def _like(mapping: Mapping[Any, Any], members: dict[Any, Any]) -> Any:
    if type(mapping) is dict or not isinstance(mapping, MutableMapping):
        return members
    if dataclasses.is_dataclass(mapping):  # Hugging Face's outputs are both
        return type(mapping)(**members)
    twin = copy.copy(mapping)
    for key, member in members.items():
        twin[key] = member
    return twin


def leaves(value: Any, kind: Any = Tensor) -> list[Any]:
    found = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value, kind)
    return found


def with_leaves(value: Any, tensors: Iterable[Tensor]) -> Any:
    """The inverse of `leaves`."""
    remaining = iter(tensors)
    return map_leaves(lambda _: next(remaining), value)
