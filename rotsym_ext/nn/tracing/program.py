"""A module's forward pass as a list of calls, of which some can be left to the kernels and the rest replayed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..nested import leaves, map_leaves
from .operations import Operation


class Slot:
    """The result of the step with this index."""

    def __init__(self, index: int) -> None:
        self.index = index


class Constant:
    """An object that a step gets as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


INPUT = -1  # the slot of the module's images


class Step(NamedTuple):
    """A call of a module, of a function, or of the method of its first argument that `target` names."""

    name: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[int]
    operation: Operation


class Program(NamedTuple):
    steps: list[Step]
    output: Any

    def readers(self) -> dict[int, list[int]]:
        """For each slot, the steps that read it, in order. The output reads after the last step."""
        found: dict[int, list[int]] = {slot: [] for slot in range(INPUT, len(self.steps))}
        for index, reads in enumerate([*[step.reads for step in self.steps], slots_in(self.output)]):
            for slot in reads:
                found[slot].append(index)
        return found

    def run(self, indices: Sequence[int], values: dict[int, Any], readers: dict[int, list[int]]) -> Any:
        """The output, from these steps and the `values` of the other slots. A value is freed after its last use."""

        def resolve(reference: Slot | Constant) -> Any:
            return values[reference.index] if isinstance(reference, Slot) else reference.value

        for index in indices:
            step = self.steps[index]
            args = map_leaves(resolve, step.args, (Slot, Constant))
            kwargs = map_leaves(resolve, step.kwargs, (Slot, Constant)) if step.kwargs else {}
            if isinstance(step.target, str):
                values[index] = getattr(args[0], step.target)(*args[1:], **kwargs)
            else:
                values[index] = step.target(*args, **kwargs)
            for slot in step.reads:
                if readers[slot][-1] == index:
                    values.pop(slot, None)
        return map_leaves(resolve, self.output, (Slot, Constant))


def slots_in(value: Any) -> list[int]:
    return [value.index] if isinstance(value, Slot) else [slot.index for slot in leaves(value, Slot)]
