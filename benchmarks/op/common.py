"""What the benchmarks add to rotsym_ext.benchmarking."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rotsym_ext import rotate_conv_max
from rotsym_ext.benchmarking.contenders import make_step
from rotsym_ext.benchmarking.settings import parse_baselines
from rotsym_ext.benchmarking.worker import Worker
from rotsym_ext.benchmarking.workload import Workload
from rotsym_ext.ops.checks import split_inputs


def baselines_in(names: str, device: str) -> tuple[str, ...]:
    """The eager baselines, and those of a list such as "compiled,openvino"."""
    return parse_baselines(filter(None, names.split(",")), torch.device(device), torch.float32)


@contextmanager
def start_worker(avx2: bool, baselines: tuple[str, ...]) -> Iterator[Worker]:
    """With `avx2` this also holds ONNX Runtime, which `rs.benchmark` cannot."""
    with Worker(avx2=avx2) as worker, tempfile.TemporaryDirectory() as folder:
        if avx2 and "onnxruntime" in baselines:
            library, source = Path(folder, "hide_avx512.so"), Path(__file__).with_name("hide_avx512.c")
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
            worker.environment["LD_PRELOAD"] = str(library)
        yield worker


def bare_call(workload: Workload, device: str, scale: int = 1) -> Callable[[], object]:
    """Inference by the function, with no module around it."""
    images, *network = split_inputs(workload.inputs(device, scale))
    return make_step(lambda images: rotate_conv_max(images, *network, **workload.options).values, images)
