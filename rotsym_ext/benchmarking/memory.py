"""glibc's heap and Linux's counters. What these functions set cannot be undone, so the user's process calls none."""

import ctypes
import re
import resource
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_SMALL = 65536
_GROUP = Path("/sys/fs/cgroup")


def _field(path: str | Path, name: str) -> int:
    return int(re.findall(rf"^{name}:?\s+(\d+)", Path(path).read_text(), re.MULTILINE)[0])


def _status(name: str) -> int:
    return 1024 * _field("/proc/self/status", name)


def keep_freed_memory() -> None:
    """By default each large tensor gets new pages from the system, whose faults slow PyTorch by up to five times."""
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def _return_freed_memory() -> None:
    libc = ctypes.CDLL(None)
    for option in (_M_MMAP_MAX, _M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
        libc.mallopt(option, _SMALL)
    libc.malloc_trim(0)


def spare_bytes() -> int:
    """Three quarters of the memory that the machine, or its container, has free. Only reads."""
    free, limit = 1024 * _field("/proc/meminfo", "MemAvailable"), _GROUP / "memory.max"
    if limit.exists() and (most := limit.read_text().strip()) != "max":
        free = min(free, int(most) - _field(_GROUP / "memory.stat", "anon"))
    return max(0, free * 3 // 4)


def limit_growth(size: int) -> None:
    """Make allocations past `size` more bytes fail, before the system would swap or kill a process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _status("VmData") + size
    resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))


def peak_bytes(step: Callable[[], object], device: str) -> int:
    """How far a step that has run before raises the memory in use."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before

    def growth() -> int:
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
        before = _status("VmRSS")
        step()
        return max(0, _status("VmHWM") - before)

    _return_freed_memory()
    try:
        # The kernels keep scratch memory with each thread, so only a new thread, with a new team, shows it.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(growth).result()
    finally:
        keep_freed_memory()
