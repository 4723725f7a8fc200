"""What can be told about a user's module without calling it."""

import inspect
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from ...ops.torch_internals import HOOK_TABLES

_ENTRY_POINTS = ("__call__", "forward", "_conv_forward")


def has_hooks(module: nn.Module) -> bool:
    return any([getattr(module, table) for table in HOOK_TABLES])  # noqa: C419


def acts_as(module: object, kind: type[nn.Module]) -> bool:
    """A subclass with a forward of its own computes something else, and so does an instance that was given one."""
    if not isinstance(module, kind) or is_patched(module):
        return False
    own = type(module)
    return own is kind or all([getattr(own, name, None) is getattr(kind, name, None) for name in _ENTRY_POINTS])  # noqa: C419


def is_patched(module: nn.Module) -> bool:
    """Whether a call runs something other than its class's `forward` and its hooks."""
    attributes = module.__dict__
    replaced = "forward" in attributes or "_conv_forward" in attributes or attributes.get("_compiled_call_impl")
    return bool(replaced) or type(module).__call__ is not nn.Module.__call__ or isinstance(module, ScriptModule)


def is_torchs(code: Any) -> bool:
    """Whether a class or a function is part of torch."""
    return (getattr(code, "__module__", None) or "").partition(".")[0] == "torch"


def runs_users_code(module: nn.Module) -> bool:
    return any(has_hooks(part) or is_patched(part) or not is_torchs(type(part).forward) for part in module.modules())


def parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    """Those of its forward, without `self`. A scripted module shows none."""
    forward = getattr(type(module), "forward", None)
    return list(inspect.signature(forward).parameters.values())[1:] if inspect.isfunction(forward) else []
