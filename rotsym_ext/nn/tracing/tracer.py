"""Recording a module's forward pass as a program, anew for each call, so that no change to the module is missed."""

from typing import Any

import torch
from torch import nn

from .inspection import acts_as, has_hooks, is_patched, is_torchs
from .operations import Operation, read_operation
from .program import Program, Slot, Step, slots_in
from .sandbox import Sandbox, Untraceable, reads_size

_AFTER_CHAIN = Operation("other", "it follows a step that is not fused")


def trace(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
    """The arguments are slots and constants. Nothing is computed, and nothing changes in the module.

    A program whose first step cannot be fused is never run, and may be cut short after that step.
    """
    tracer = Tracer()
    return Program(tracer.steps, tracer.call("", module, args, kwargs))


class Tracer:
    """Looks into submodules only while every step so far might be fused. After that, each is one step."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._fusable = True

    def call(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._fusable or has_hooks(module) or is_patched(module):
            return self.record(name, module, args, kwargs)
        if acts_as(module, nn.Sequential) and len(args) == 1 and not kwargs:
            value = args[0]
            for child_name, child in module._modules.items():  # named_children() drops a layer that is used twice
                value = self.call(f"{name}.{child_name}" if name else child_name, child, (value,), {})  # type: ignore[arg-type]
                if len(self.steps) == 1 and not self._fusable:
                    break
            return value
        if is_torchs(type(module).forward) or torch.compiler.is_compiling():  # the compiler cannot follow the sandbox
            return self.record(name, module, args, kwargs)
        count = len(self.steps)
        try:
            return Sandbox(self).forward(name, module, args, kwargs)
        except Exception as error:  # whatever is amiss, the real forward runs, and raises its own errors
            cause = error if isinstance(error, Untraceable) else f"it raises {type(error).__name__} on stand-ins"
            del self.steps[count:]
            return self.record(name, module, args, kwargs, Operation("other", f"its forward cannot be traced: {cause}"))

    def record(
        self, name: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operation: Operation | None = None
    ) -> Slot:
        if operation is None:
            operation = read_operation(target, args, kwargs) if self._fusable else _AFTER_CHAIN
        reads = slots_in(args[0] if len(args) == 1 and not kwargs else (args, kwargs))
        self.steps.append(Step(name, target, args, kwargs, reads, operation))
        if operation.kind == "other" and not reads_size(target):
            self._fusable = False
        return Slot(len(self.steps) - 1)
