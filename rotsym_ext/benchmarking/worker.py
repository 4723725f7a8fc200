"""The process in which benchmarks run.

A fair baseline needs allocator settings that cannot be undone, and may crash or run out of memory. So the user's
process only sends copies of the module and the images.
"""

import getpass
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .measurement import OUT_OF_MEMORY, describe_failure, measure
from .memory import keep_freed_memory, limit_growth, spare_bytes
from .report import BenchmarkReport
from .settings import OURS, Settings

_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import serve; serve(*map(int, sys.argv[1:4]))"
_AVX2 = {
    "ROTSYM_CPU_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # the convolutions of PyTorch and OpenVINO
    "OV_CPU_MAX_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
}


class _Pickler(cloudpickle.Pickler):
    """Sends a script's or notebook's classes by value, and also the two kinds of module that refuse `pickle`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, archive := io.BytesIO())
            return torch.jit.load, (io.BytesIO(archive.getvalue()),)
        return super().reducer_override(value)


def _avx2_environment() -> dict[str, str]:
    # The compiler's cache does not tell instruction sets apart, and code from the other one has returned NaN.
    default = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    return {**_AVX2, "TORCHINDUCTOR_CACHE_DIR": str(Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default), "avx2"))}


class Worker:
    """Measures one module after another, in a process that starts on first use and again after each death."""

    def __init__(self, threads: int | None = None, avx2: bool = False, memory_limit: int | None = None) -> None:
        self.threads, self.memory_limit = threads or torch.get_num_threads(), memory_limit
        self.environment = {**os.environ, "OMP_NUM_THREADS": str(self.threads), **(_avx2_environment() if avx2 else {})}
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.connection.close()
            self.process = None

    def measure(
        self, module: nn.Module, images: Tensor, settings: Settings, progress: Callable[[str], object] = lambda _: None
    ) -> BenchmarkReport:
        """A baseline that ends the process is reported as failed, and the others are measured again without it."""
        request, failures = _pickled(module, images), dict[tuple[str, str], str]()
        while True:
            running = settings.modes[0], OURS
            try:
                self._send((request, settings, failures))
                while isinstance(message := self.connection.recv(), tuple):
                    running = message
                    progress("{}: {}".format(*running))
            except (EOFError, ConnectionError):
                message = _Failure(self._cause_of_death(), "")
            except BaseException:
                self.stop()
                raise
            if isinstance(message, BenchmarkReport):
                return message
            if not message.details or message.cause == OUT_OF_MEMORY or images.is_cuda:  # such errors last
                self.stop()
            if running[1] == OURS:
                problem = "it " * (message.cause == OUT_OF_MEMORY) + message.cause
                raise ValueError(
                    f"cannot benchmark {running[0]} on images of shape {tuple(images.shape)}: {problem}"
                ) from (message if message.details else None)
            failures[running] = message.cause

    def _send(self, message: object) -> None:
        if self.process is None:
            self.connection, other = multiprocessing.Pipe()
            numbers = other.fileno(), self.threads, self.memory_limit or spare_bytes()
            command = [sys.executable, "-c", _START, *map(str, (*numbers, *sys.path))]
            with other:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, env=self.environment, pass_fds=[other.fileno()]
                )
        self.connection.send(message)

    def _cause_of_death(self) -> str:
        assert self.process is not None
        code = self.process.wait()
        if code == -signal.SIGKILL:
            return "its process was killed, most likely for want of memory"
        return f"its process ended with {signal.strsignal(-code) if code < 0 else f'code {code}'}"


class _Failure(Exception):
    """An error in the other process: its cause in a line, and its traceback."""

    def __init__(self, cause: str, details: str) -> None:
        super().__init__(cause, details)
        self.cause, self.details = cause, details

    def __str__(self) -> str:
        return self.details


def _pickled(module: nn.Module, images: Tensor) -> bytes:
    buffer = io.BytesIO()
    try:
        # A view would take its whole storage along.
        _Pickler(buffer).dump((module, images.detach().clone().requires_grad_(images.requires_grad)))
    except Exception as error:  # each object refuses in its own way
        raise ValueError(f"the module runs in a process of its own, but cannot be pickled: {error}") from error
    return buffer.getvalue()


def serve(handle: int, threads: int, memory_limit: int) -> None:
    """Answer each request with the (mode, contender) pairs as they run, and then a report or a failure."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    warnings.simplefilter("ignore")
    os.set_inheritable(handle, False)  # or the compiler's helpers would hide this process's death
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    connection, is_limited = Connection(handle), False
    while True:
        try:
            request, settings, failures = connection.recv()
        except EOFError:
            return
        try:
            module, images = pickle.loads(request)
            del request
            if images.is_cuda:
                torch.cuda.set_device(images.device)
            elif not is_limited:
                limit_growth(memory_limit)
                is_limited = True
            connection.send(measure(module, images, settings, failures, lambda *running: connection.send(running)))
        except ConnectionError:
            return
        except Exception as error:
            connection.send(_Failure(describe_failure(error), "".join(traceback.format_exception(error))))
