"""Running a user's `forward` on stand-ins, so that it can read everything and change nothing.

torch.fx would patch `Module.__call__` for the whole process while it traces, and run the forward's side effects. Here
the function runs with globals, closure and arguments that are immutable or stand-ins, and every call that it makes is
recorded, or run in the same way, or refused. torch.fx would also take the wrong branch of `isinstance(x, Tensor)`, and
lose a `with torch.no_grad()`.
"""

import builtins
import dataclasses
import dis
import functools
import inspect
import math
import operator
from collections import ChainMap, OrderedDict
from itertools import pairwise
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nested import leaves, map_leaves
from .inspection import is_torchs, runs_users_code
from .program import Constant, Slot, Step
from .stand_ins import StandIn, Symbol, Untraceable

if TYPE_CHECKING:
    from .tracer import Tracer

_IMMUTABLE = (type(None), bool, int, float, str, range, type(...), torch.dtype, torch.device, torch.memory_format)
_PURE = (abs, dict, enumerate, float, int, len, list, max, min, range, reversed, sum, tuple, zip)
_PURE_IDS = frozenset(map(id, _PURE))
_REFUSED = {
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "it sets an attribute"),
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL"], "it sets a global variable"),
    **dict.fromkeys(["PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"], "it has a try or with block"),
    "IMPORT_NAME": "it imports a module",
}


class _Code(NamedTuple):
    global_names: frozenset[str]
    tests_identity: bool
    refusal: str | None


@functools.lru_cache(maxsize=1024)
def _read_code(code: CodeType) -> _Code:
    """With the functions and comprehensions within it."""
    instructions = list(dis.get_instructions(code))
    inner = [_read_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    refusals = [_REFUSED.get(each.opname) for each in instructions] + [each.refusal for each in inner]
    if any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in instructions):
        refusals.append("it sets a nonlocal variable")
    for before, each in pairwise(instructions):
        if each.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None):
            refusals.append("it compares by `is`")
    names = frozenset(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    return _Code(
        names.union(*(each.global_names for each in inner)),
        any(each.opname == "IS_OP" or each.opname.endswith("_NONE") for each in instructions)
        or any(each.tests_identity for each in inner),
        next(filter(None, refusals), None),
    )


def reads_size(target: Any) -> bool:
    """Whether a step can do no more than look at its argument, as in `n, c, h, w = x.shape`."""
    return target is getattr or target is tuple or target is operator.getitem or target in ("size", "dim")


class Sandbox:
    """One module's forward. Outside it values are slots and constants; within it, symbols and stand-ins."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer = tracer
        self._stand_ins: dict[int, StandIn] = {}

    def forward(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._enter((args, kwargs))
        return self._leave(self._run(type(module).forward, (self.expose(module, name), *args), kwargs))

    def expose(self, value: Any, name: str = "") -> Any:
        """What the sandbox sees of an object outside it."""
        if type(value) in _IMMUTABLE or id(value) in _PURE_IDS:
            return value
        if type(value) is tuple:
            return tuple(self.expose(member, name) for member in value)
        if isinstance(value, Tensor):
            return Symbol(self, Constant(value))
        if id(value) not in self._stand_ins:  # one for each object, so that `is` keeps its meaning
            self._stand_ins[id(value)] = StandIn(self, value, name)
        return self._stand_ins[id(value)]

    def attribute(self, owner: Any, name: str, attribute: str) -> Any:
        path = f"{name}.{attribute}" if name else attribute
        if not isinstance(owner, ModuleType) and inspect.isdatadescriptor(getattr(type(owner), attribute, None)):
            raise Untraceable(f"it reads the property {attribute}")
        value = getattr(owner, attribute)
        if attribute != "training" and owner is not torch and owner is not math:
            self.read(value, path)
        return self.expose(value, path)

    def read(self, value: Any, name: str) -> None:
        """The steps run only later, so data must not be read after one that may change it, as a hook may."""
        if _is_data(value) and (step := self._step_with_users_code()):
            raise Untraceable(f"it reads {name}, which the call of {step.name} may change")

    def _step_with_users_code(self) -> Step | None:
        for step in self._tracer.steps:
            callees = [step.target, *(each.value for each in leaves((step.args, step.kwargs), Constant))]
            for callee in filter(callable, callees):
                if runs_users_code(callee) if isinstance(callee, nn.Module) else _is_users_function(callee):
                    return step
        return None

    def call(self, callee: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, nn.Module):
            mutable = any(isinstance(argument, (list, dict)) for argument in (*args, *kwargs.values()))
            if mutable and runs_users_code(callee):
                raise Untraceable(f"it passes a list or a dict to {name}, which may change it")
            return self._enter(self._tracer.call(name, callee, self._leave(args), self._leave(kwargs)))
        if isinstance(callee, MethodType):
            return self._run(callee.__func__, (self.expose(callee.__self__, name.rpartition(".")[0]), *args), kwargs)
        if is_torchs(callee) or getattr(callee, "__module__", None) == "math" or _holds_fields(callee):
            return self.record(callee, args, kwargs)
        if isinstance(callee, FunctionType):
            return self._run(callee, args, kwargs)
        raise Untraceable(f"it calls {name}")

    def record(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
        name = target if isinstance(target, str) else getattr(target, "__name__", "a function")
        return Symbol(self, self._tracer.record(name, target, self._leave(args), self._leave(kwargs)))

    def _run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code = _read_code(function.__code__)
        if code.refusal:
            raise Untraceable(code.refusal)
        known = ChainMap(function.__globals__, vars(builtins))
        outer = {name: known[name] for name in code.global_names if name in known}
        scope = {"__builtins__": {}, **{name: self.expose(value, name) for name, value in outer.items()}}
        enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
        cells = tuple(CellType(self.expose(value)) for value in enclosed)
        confined = FunctionType(function.__code__, scope, None, self.expose(function.__defaults__), cells)
        confined.__kwdefaults__ = {key: self.expose(value) for key, value in (function.__kwdefaults__ or {}).items()}
        result = confined(*args, **kwargs)
        for name, value in [*outer.items(), *zip(function.__code__.co_freevars, enclosed, strict=True)]:
            self.read(value, name)  # at any time during the run
        # `is None` cannot be recorded, and a symbol may stand for None once a user's module has made it.
        if code.tests_identity and (step := self._step_with_users_code()):
            raise Untraceable(f"it may test whether {step.name} returns None")
        return result

    def _enter(self, value: Any) -> Any:
        def convert(reference: Slot | Constant) -> Any:
            return Symbol(self, reference) if isinstance(reference, Slot) else self.expose(reference.value)

        return map_leaves(convert, value, (Slot, Constant))

    def _leave(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, (Symbol, StandIn)):
            return value._reference()
        if kind in _IMMUTABLE:
            return value
        if kind is tuple or kind is list:
            return kind([self._leave(member) for member in value])
        if kind is dict and all(type(key) in _IMMUTABLE for key in value):
            return {key: self._leave(member) for key, member in value.items()}
        if kind is slice:
            return slice(*self._leave((value.start, value.stop, value.step)))
        raise Untraceable(f"it passes on a {kind.__name__}")


def _holds_fields(callee: Any) -> bool:
    """Whether it is a class that outputs are returned in."""
    return isinstance(callee, type) and (
        callee is OrderedDict or hasattr(callee, "_fields") or dataclasses.is_dataclass(callee)
    )


def _is_data(value: Any) -> bool:
    return not callable(value) and not isinstance(value, ModuleType)


def _is_users_function(callee: Any) -> bool:
    return isinstance(callee, (FunctionType, MethodType, functools.partial)) and not is_torchs(callee)
