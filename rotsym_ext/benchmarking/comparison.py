"""`rs.benchmark`."""

import numbers
import os
import sys
from collections.abc import Iterable

from torch import Tensor, nn

from ..arguments import whole_number
from ..ops import build_info
from ..ops.checks import check_images_to_measure
from ..progress import status
from .report import BenchmarkReport
from .settings import Settings, parse_baselines
from .worker import Worker

_MAX_SECONDS = 3600


def benchmark(
    module: nn.Module,
    images: Tensor,
    *,
    baselines: str | Iterable[str] = (),
    seconds: float = 1.0,
    memory: bool = True,
    threads: int | None = None,
    avx2: bool = False,
    cuda_graphs: bool = False,
    memory_limit: int | None = None,
) -> BenchmarkReport:
    """Time a module on (N, C, H, W) images beside the same computation in plain PyTorch, once the two agree.

    It all runs on copies, in a process of its own. Printing the report gives a table.

    Args:
        module: `nn.RotateConvMax`, a wrapper, or any module that holds them. One that holds none is measured in
            `Invariant` or, if it returns maps, in `Equivariant`.
        baselines: any of "compiled", "openvino" and "onnxruntime", to join eager and channels-last PyTorch.
        seconds: how long to time each contender, in inference and again in training.
        memory: also measure each step's peak memory.
        threads: for every contender. The default is `torch.get_num_threads()`.
        avx2: hold the contenders to AVX2, on a processor that has more.
        cuda_graphs: replay every contender as a CUDA graph.
        memory_limit: bytes, past which a contender on the CPU does not fit. The default is 3/4 of the free memory.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if any("_orig_mod" in dict(part.named_children()) for part in module.modules()):
        raise ValueError('pass the module as it was before torch.compile; baselines="compiled" compiles its baseline')
    _check_images(images)
    if not isinstance(seconds, numbers.Real) or not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(f"seconds must be above 0 and at most {_MAX_SECONDS}, got {seconds!r}")
    if cuda_graphs and not images.is_cuda:
        raise ValueError(f"CUDA graphs need images on a GPU, but they are on {images.device}")
    if avx2 and "avx2" not in build_info()["cpu_targets"]:
        raise ValueError("this processor, or this build, has no AVX2 kernels")
    if sys.platform != "linux":
        raise OSError(f"a benchmark needs Linux, to set the allocator and to measure memory; this is {sys.platform}")
    if threads is not None:
        threads = whole_number("threads", threads, 1, os.cpu_count() or 1)
    if memory_limit is not None:
        memory_limit = whole_number("memory_limit", memory_limit, 1, 2**62)
    names = parse_baselines(baselines, images.device, images.dtype)
    if avx2 and "onnxruntime" in names and "avx512" in build_info()["cpu_targets"]:
        raise ValueError("ONNX Runtime has no setting that holds it to AVX2; leave it out of the baselines")
    settings = Settings(names, seconds=float(seconds), memory=bool(memory), cuda_graphs=bool(cuda_graphs))
    with Worker(threads, avx2, memory_limit) as worker, status("starting") as progress:
        return worker.measure(module, images, settings, progress)


def _check_images(images: Tensor) -> None:
    check_images_to_measure(images)
    if images.device.type not in ("cpu", "cuda"):
        raise ValueError(f"images must be on the CPU or a CUDA GPU, got {images.device}")
