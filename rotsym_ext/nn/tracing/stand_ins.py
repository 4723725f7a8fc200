"""What a `forward` holds in place of tensors and other objects while it runs in the sandbox."""

import dis
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

from .program import Constant, Slot

if TYPE_CHECKING:
    from .sandbox import Sandbox

_CONTAINERS = (list, tuple, dict, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList)


class Untraceable(Exception):
    """Says what a forward does that cannot be recorded."""


class Symbol:
    """A tensor, or any result of a step. What is done with it is recorded."""

    def __init__(self, sandbox: "Sandbox", reference: Slot | Constant) -> None:
        self._sandbox, self._known_as = sandbox, reference

    def _reference(self) -> Slot | Constant:
        return self._known_as

    def __getattr__(self, name: str) -> "Symbol":
        if name in ("grad", "grad_fn"):  # may be None, and no symbol is
            raise Untraceable(f"it reads a tensor's {name}")
        return _Attribute(self, name)

    def __iter__(self) -> Iterator["Symbol"]:
        """Only an assignment such as `a, b = x` tells how many members there are."""
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            raise Untraceable("it loops over a computed value")
        members = self._sandbox.record(tuple, (self,), {})
        return iter([self._sandbox.record(operator.getitem, (members, index), {}) for index in range(count)])

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("its control flow depends on a tensor or its size")

    __bool__ = __len__ = __index__ = __float__ = __contains__ = __format__ = _refuse


class _Attribute(Symbol):
    """Recorded when it is used, since a method and its call are one step."""

    def __init__(self, owner: Symbol, name: str) -> None:
        self._sandbox, self._owner, self._name = owner._sandbox, owner, name

    def _reference(self) -> Slot | Constant:
        return self._sandbox.record(getattr, (self._owner, self._name), {})._reference()

    def __call__(self, *args: Any, **kwargs: Any) -> Symbol:
        return self._sandbox.record(self._name, (self._owner, *args), kwargs)


def _recorded(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        return self._sandbox.record(function, (*others, self) if reflected else (self, *others), {})

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(Symbol, f"__{_name}__", _recorded(getattr(operator, f"__{_name}__")))
    setattr(Symbol, f"__i{_name}__", _recorded(getattr(operator, f"__i{_name}__")))
    setattr(Symbol, f"__r{_name}__", _recorded(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("neg", "abs", "invert", "getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _recorded(getattr(operator, _name)))
Symbol.__hash__ = None  # type: ignore[assignment]  # a lookup by identity would not be the lookup by value


class StandIn:
    """A module, a function or any other object, which can be read and called through the sandbox."""

    __slots__ = ("__name", "__sandbox", "__value")

    def __init__(self, sandbox: "Sandbox", value: Any, name: str) -> None:
        self.__sandbox, self.__value, self.__name = sandbox, value, name

    def _reference(self) -> Constant:
        return Constant(self.__value)

    def __getattr__(self, name: str) -> Any:
        return self.__sandbox.attribute(self.__value, self.__name, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__sandbox.call(self.__value, self.__name, args, kwargs)

    def __bool__(self) -> bool:
        return bool(self.__read())

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Symbol):
            return NotImplemented
        return self.__read() == (other.__read() if isinstance(other, StandIn) else other)

    def __hash__(self) -> int:
        return hash(self.__value)

    def __format__(self, specification: str) -> str:
        return format(self.__read(), specification)

    def __len__(self) -> int:
        return len(self.__container())

    def __getitem__(self, key: Any) -> Any:
        return self.__sandbox.expose(self.__container()[key], f"{self.__name}.{key}")

    def __iter__(self) -> Iterator[Any]:
        return iter([self.__sandbox.expose(each, f"{self.__name}.{i}") for i, each in enumerate(self.__container())])

    def __container(self) -> Any:
        if not isinstance(self.__value, _CONTAINERS):
            raise Untraceable(f"it looks into {self.__name}")
        return self.__read()

    def __read(self) -> Any:
        self.__sandbox.read(self.__value, self.__name)
        return self.__value
