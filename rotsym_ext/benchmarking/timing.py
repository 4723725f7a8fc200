"""Median times of functions that take turns."""

import resource
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")

_TURNS = 3
_MOST_WARM_UPS = 4
_FEW_PAGE_FAULTS = 64
_GPU_BURST = 2e-3  # seconds of steps, which hide their one synchronisation


def counts_processor_time(device: str) -> bool:
    """On one thread that is the truer clock, as other programs do not move it."""
    return device == "cpu" and torch.get_num_threads() == 1


def seconds_without_a_core() -> float:
    """How long this process's threads have been ready to run while other programs held the cores."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            nanoseconds += int(path.read_text().split()[1])
    return 1e-9 * nanoseconds


def elapsed(step: Callable[[], object], device: str, count: int = 1) -> float:
    """Seconds for each of `count` calls."""
    clock = time.process_time if counts_processor_time(device) else time.perf_counter
    start = clock()
    for _ in range(count):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (clock() - start) / count


def _warm_up(step: Callable[[], object], device: str) -> int:
    """Call until the heap has stopped growing. Returns how many calls to time at once."""
    for _ in range(_MOST_WARM_UPS):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        elapsed(step, device)
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < _FEW_PAGE_FAULTS:
            break
    return max(1, round(_GPU_BURST / elapsed(step, device))) if device == "cuda" else 1


def _wait_for_idle_threads() -> None:
    """Each engine's threads spin for a while after their work, and would take cores from the next one."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def time_in_turns(
    steps: Mapping[str, Callable[[], object]],
    device: str,
    seconds: float,
    announce: Callable[[str], object] = lambda name: None,
) -> dict[str, float]:
    """Each step's median over `seconds` of calls, and at least three. Turns let a busy spell slow all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    counts: dict[str, int] = {}
    for _ in range(_TURNS):
        for name, step in steps.items():
            announce(name)
            if len(steps) > 1 and torch.get_num_threads() > 1:
                _wait_for_idle_threads()
            if name not in counts:
                counts[name] = _warm_up(step, device)
            spent = 0.0
            while spent <= seconds / _TURNS:
                times[name].append(elapsed(step, device, counts[name]))
                spent += times[name][-1] * counts[name]
    return {name: statistics.median(each) for name, each in times.items()}


def median_seconds(step: Callable[[], object], device: str, budget: float = 0.05) -> float:
    return time_in_turns({"": step}, device, budget)[""]


def as_graph(step: Callable[[], Result]) -> Callable[[], Result]:
    """The step captured in a CUDA graph, which takes Python and the launches out of its time."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay() -> Result:
        graph.replay()
        return result

    return replay
