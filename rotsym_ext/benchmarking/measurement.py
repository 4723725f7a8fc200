"""Check, time and measure each contender. This runs in the benchmark's own process."""

import copy
import importlib.metadata
import math
import platform
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.chunks.randomness import generator_state
from ..ops import build_info
from ..ops.library import LIBRARY
from .contenders import Contenders, Results, Step, gradient_difference, output_difference
from .memory import peak_bytes
from .plain_modules import WRAPPERS
from .report import BenchmarkReport, Measurement
from .settings import ENGINES, OURS, Settings
from .timing import as_graph, counts_processor_time, seconds_without_a_core, time_in_turns

OUT_OF_MEMORY = "does not fit in memory"
_ALLOCATION_FAILED = re.compile(r"bad_alloc|(can't|cannot|failed to|could not) allocate|out of memory", re.IGNORECASE)


def describe_failure(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, MemoryError) or _ALLOCATION_FAILED.search(str(error)):
        return OUT_OF_MEMORY
    line = str(error).strip().partition("\n")[0]
    return line if type(error) is ValueError else f"{type(error).__name__}: {line}"


def measure(
    module: nn.Module,
    images: Tensor,
    settings: Settings,
    failures: Mapping[tuple[str, str], str],
    announce: Callable[[str, str], object],
) -> BenchmarkReport:
    """`announce` hears of each (mode, contender) before it runs. Those among `failures` do not run."""
    announce(settings.modes[0], OURS)
    contenders, modes, waiting = Contenders(module, images), {}, 0.0
    for mode in settings.modes:
        if mode == "inference" or any(x.requires_grad for x in (images, *module.parameters())):
            run = _Run(contenders, mode, settings, announce)
            for name in (OURS, *settings.baselines):
                if (mode, name) in failures:
                    run.results[name] = Measurement(failure=failures[mode, name])
                elif mode == "inference" or name not in ENGINES:
                    run.add(name)
            waiting = max(waiting, run.time() if settings.seconds else 0.0)
            modes[mode] = run.with_memory() if settings.memory else run.results
    subject = {
        "module": _name(contenders.module),
        "images": list(images.shape),
        "dtype": str(images.dtype).removeprefix("torch."),
    }
    return BenchmarkReport(
        subject,
        _machine(images.device, settings) | {"waiting_share": waiting},
        modes.get("inference", {}),
        modes.get("training", {}),
    )


class _Run:
    """The contenders in one mode. Ours comes first, and its failure is the caller's to hear of."""

    def __init__(self, contenders: Contenders, mode: str, settings: Settings, announce: Callable[..., object]) -> None:
        self.contenders, self.training, self.settings = contenders, mode == "training", settings
        self.announce, self.device = lambda name: announce(mode, name), contenders.images.device
        self.steps: dict[str, Step] = {}
        self.results: dict[str, Measurement] = {}
        self.expected: Results | None = None  # None if they are random

    def add(self, name: str) -> None:
        self.announce(name)
        try:
            state, start = generator_state(self.device), time.perf_counter()
            step = self.contenders.step(name, self.training)
            results = step()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            result = Measurement(first_seconds=time.perf_counter() - start)
            if name == OURS:
                self._expect(results, is_random=generator_state(self.device) != state)
            else:
                result = self._compared(result, results)
        except Exception as error:  # a baseline may fail in any way, such as on a `view` that channels-last forbids
            if name == OURS:
                raise
            result = Measurement(failure=describe_failure(error))
        self.results[name] = result
        if result.failure is None:
            self.steps[name] = step
            if name == "eager" and not self.training:
                self.announce(OURS)  # the fault would be the module's
                with _RefusingOurOps():
                    step()

    def _expect(self, results: Results, is_random: bool) -> None:
        if not results.outputs:
            raise ValueError("the module must return a tensor, or a tuple, list, dict or dataclass with one")
        if not all(each.isfinite().all() for each in results.outputs):
            raise ValueError("the module's output on these images is not finite, so no baseline can be checked by it")
        if is_random and not self.training:
            raise ValueError("the module draws random numbers in eval mode, so no baseline can be checked by it")
        self.expected = None if is_random else copy.deepcopy(results)

    def _compared(self, result: Measurement, results: Results) -> Measurement:
        if self.expected is None:
            return result
        difference = output_difference(results.outputs, self.expected.outputs)
        if not difference <= self.contenders.tolerance():
            return Measurement(failure=f"disagrees with {OURS}, by {difference:.2g} of the largest output")
        gradients = gradient_difference(results.gradients, self.expected.gradients) if self.training else None
        if gradients is not None and not math.isfinite(gradients):
            return Measurement(failure=f"its gradient, or that of {OURS}, is not finite")
        return replace(result, output_difference=difference, gradient_difference=gradients)

    def time(self) -> float:
        """Returns the share of the time that the threads spent waiting for a core."""
        steps = dict(self.steps)
        for name in steps if self.settings.cuda_graphs else ():
            self.announce(name)
            steps[name] = as_graph(steps[name])
        start, waited = time.perf_counter(), seconds_without_a_core()
        for name, seconds in time_in_turns(steps, self.device.type, self.settings.seconds, self.announce).items():
            self.results[name] = replace(self.results[name], seconds=seconds)
        return max(0.0, seconds_without_a_core() - waited) / (time.perf_counter() - start) / torch.get_num_threads()

    def with_memory(self) -> dict[str, Measurement]:
        for name, step in self.steps.items():
            if name not in ENGINES:  # an engine keeps its memory from call to call
                self.announce(name)
                self.results[name] = replace(self.results[name], peak_bytes=peak_bytes(step, self.device.type))
        return self.results


class _RefusingOurOps(torch.overrides.TorchFunctionMode):
    """A baseline that called them would time the kernels beside themselves."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "namespace", None) == LIBRARY.ns:
            raise ValueError(
                f"the module calls {function.name()} itself; only nn.RotateConvMax and the wrappers have plain versions"
            )
        return function(*args, **(kwargs or {}))


def _name(module: nn.Module) -> str:
    return type(module).__name__ + (f"({_name(module.module)})" if isinstance(module, WRAPPERS) else "")


def _machine(device: torch.device, settings: Settings) -> dict[str, Any]:
    processors = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    facts = {
        "device": device.type,
        "processor": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else (*processors, platform.machine())[0],
        "instructions": build_info()["cpu_target"],
        "threads": torch.get_num_threads(),
        "clock": "processor time" if counts_processor_time(device.type) else "wall time",
        "cuda_graphs": settings.cuda_graphs,
        "torch": str(torch.__version__),
    }
    return facts | {name: importlib.metadata.version(name) for name in settings.baselines if name in ENGINES}
