"""Every private name of torch's that the package uses. Where a later torch lacks one, the reference runs."""

import ctypes
import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING: list[str] = []  # while there are any, no call reaches the kernels


def _find(path: str, stand_in: Any, root: Any = torch) -> Any:
    try:
        return operator.attrgetter(path)(root)
    except AttributeError:
        MISSING.append(path)
        return stand_in


# A context in which an op goes past its autograd kernel. The public `register_autograd` does not serve torch.func.
below_autograd = _find("_C._AutoDispatchBelowAutograd", nullcontext)
# Whether the call is within torch.func's grad, vmap or jvp.
in_func_transform = _find("_C._are_functorch_transforms_active", lambda: True)
# Unlike conv2d, this takes as arguments the flags that are otherwise the whole process's.
convolution = _find("_convolution", None)
# The address of the C function that runs a loop on torch's threads. `_C` is linked against the library that holds it.
_extension = ctypes.CDLL(_find("_C.__file__", None))
PARALLEL_FOR = ctypes.cast(_find("torch_parallel_for", 0, _extension), ctypes.c_void_p).value or 0
_find("autograd.forward_ad._current_level", None)


def in_forward_mode() -> bool:
    """Whether a level of forward-mode differentiation is open."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def constant_under_compile(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would load the compiler into every program."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Whether a hook is registered for all modules at once.
has_global_hooks = _find("nn.modules.module._has_any_global_hook", lambda: True)
# The attributes of a module that hold the hooks of its calls.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
