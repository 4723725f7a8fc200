"""Runs each argument, LIBRARY or LIBRARY:FILE:LINE of a barrier to drop, and prints "passed" or "failed".

Each runs in a forked process, since a faulty kernel may crash or never end.
"""

import itertools
import multiprocessing
import signal
import sys
from pathlib import Path

import torch
from cuda_cases import BUSY, assert_exact, random_schedule
from emulation import Emulator

CPU_SECONDS = 60


def trial(library, file=None, line=0):
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    emulator = Emulator(Path(library))
    if file:
        emulator.drop_barrier(file, int(line))
    for reverse, tensor_cores in itertools.product([False, True], repeat=2):
        emulator.reverse(reverse)
        gpu = emulator.gpu(
            tensor_cores=tensor_cores, by_winner=reverse, storage="SWAPPED", tile_shape=(6, 6), threads=128
        )
        assert_exact(gpu, BUSY)
    for seed in range(24):
        case, overrides = random_schedule(seed, 5e5)
        emulator.reverse(seed % 2)
        torch.use_deterministic_algorithms(seed % 4 == 0)
        gpu = emulator.gpu(cudnn=seed % 5 == 4, tensor_cores=seed % 3 == 1, **overrides)
        assert_exact(gpu, case, torch.float64 if seed % 3 == 2 else torch.float32)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=trial, args=argument.split(":"))
        process.start()
        process.join()
        print("failed" if process.exitcode else "passed", flush=True)
