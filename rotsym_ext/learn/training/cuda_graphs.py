"""Replaying a training step as a CUDA graph, where launching its small kernels costs more than running them."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

WARM_UP_STEPS = 3  # libraries and caches set themselves up in these, which they cannot do under capture

# torch allows one capture at a time in a process. Meanwhile its default generator serves no other thread, and neither
# does the capturing stream, which torch may have lent to two. So threads take their steps in turn.
_STEP_LOCK = threading.RLock()


class _SyncWatch:
    """Notes whether this thread waits for the GPU, from the warnings of torch's sync debug mode.

    That mode and the warnings filters belong to the whole process. `catch_warnings` would take other threads' warnings
    for this one's, and undo their filters. So this object stands in one filter as its message pattern, and is asked
    about each warning on the thread that issues it.
    """

    pattern = "called a synchronizing"  # by this name, scikit-learn copies a filter's pattern to its workers

    def __enter__(self) -> "_SyncWatch":
        self.thread, self.waited = threading.get_ident(), False
        self.mode, self.watching = torch.cuda.get_sync_debug_mode(), True
        self.filter = ("ignore", self, Warning, None, 0)
        self.filters = cast(list[Any], warnings.filters)
        self.filters.insert(0, self.filter)
        warnings._filters_mutated()  # type: ignore[attr-defined]  # or a warning already shown would skip the filters
        torch.cuda.set_sync_debug_mode(self.mode or "warn")
        return self

    def match(self, message: str) -> bool:
        """Whether to hide a warning: only those that the watch itself caused."""
        waits = self.pattern in message
        if waits and threading.get_ident() == self.thread:
            self.waited = True
        return self.watching and not self.mode and (waits or "Synchronization debug mode" in message)

    def __exit__(self, *error: object) -> None:
        torch.cuda.set_sync_debug_mode(self.mode)
        self.watching = False
        self.reliable = warnings.filters[:1] == [self.filter]  # another thread may have replaced the filters meanwhile
        if self.filter in self.filters:
            self.filters.remove(self.filter)


class Replay:
    """Calls `step(rows)`: plainly at first, then as a graph. Every call is exactly one step of the training.

    `rows` keeps one shape, and a result is valid until the next call. `generator` is the one that the step
    draws from, so that each replay gets new numbers.
    """

    def __init__(self, step: Callable[[Tensor], Tensor], generator: torch.Generator) -> None:
        self.step, self.generator = step, generator
        self.stream = torch.cuda.Stream(generator.device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.calls = 0
        self.waits: bool | None = None  # whether a step waits for the GPU: such a step cannot be captured

    def __call__(self, rows: Tensor) -> Tensor:
        self.calls += 1
        with _STEP_LOCK, torch.cuda.device(rows.device):
            if self.waits is None:
                return self._warm_up(rows)
            if self.waits:
                return self.step(rows)
            if self.graph is None:
                self.graph = self._capture(rows)
            self.rows.copy_(rows)
            self.graph.replay()
            return self.result

    def close(self) -> None:
        """Free the graph, at a time when no other thread is capturing one."""
        with _STEP_LOCK:
            self.graph = None

    def _warm_up(self, rows: Tensor) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = self._watched(rows) if self.calls >= WARM_UP_STEPS else self.step(rows)
        torch.cuda.current_stream().wait_stream(self.stream)
        return result

    def _watched(self, rows: Tensor) -> Tensor:
        with _SyncWatch() as watch:
            result = self.step(rows)
        if watch.waited or watch.reliable:
            self.waits = watch.waited
        return result

    def _capture(self, rows: Tensor) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self.generator)
        self.rows = rows.clone()
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            self.result = self.step(self.rows)  # recorded, not run
        return graph
