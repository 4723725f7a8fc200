"""Fill torch.compile's cache for the GPU benchmark in parallel. The argument is the scales, such as 1,32."""

import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from workloads import WORKLOADS

from rotsym_ext.benchmarking.contenders import Contenders


def compile_both_passes(name: str, scale: int) -> None:
    """A failure only leaves the compiling to the benchmark. Together, these processes can fill the GPU's memory."""
    contenders = Contenders(*WORKLOADS[name].build("cuda", scale))
    for training in (False, True):
        try:
            contenders.step("compiled", training)()
        except RuntimeError as error:
            print(f"{name} ×{scale} may not be in the cache: {type(error).__name__}")
        torch.cuda.empty_cache()


if __name__ == "__main__":
    cache, scales = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]), map(int, sys.argv[1].split(","))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_both_passes, *zip(*itertools.product(WORKLOADS, scales), strict=True)))
    # These processes shared the GPU, so the launch sizes that they tuned could weaken the baseline.
    for choice in cache.rglob("*.best_config"):
        choice.unlink()
