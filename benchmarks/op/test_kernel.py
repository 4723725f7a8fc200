"""The bare CPU kernel: its share of the multiply-add peak, and what a call adds to it."""

import functools
import os
import statistics
import subprocess
import timeit
from pathlib import Path

import pytest
import torch
from common import bare_call
from workloads import WORKLOADS, Workload

from rotsym_ext.benchmarking.timing import median_seconds
from rotsym_ext.ops.backends import cpu
from rotsym_ext.ops.options import parse_options
from rotsym_ext.ops.plan import checked_plan


@pytest.fixture(scope="module")
def peak(pytestconfig, tmp_path_factory, device):
    """Measures GFLOP/s, on as many threads as torch uses."""
    if device != "cpu" or pytestconfig.getoption("avx2"):
        pytest.skip("measures the CPU's best instruction set")
    program, source = tmp_path_factory.mktemp("peak") / "peak", Path(__file__).with_name("peak.cpp")
    subprocess.run(["c++", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", source, "-o", program], check=True)
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    return lambda: float(subprocess.check_output([program], env=environment))


def bare_kernel(workload):
    """A function that runs the forward kernel alone, and returns its count of multiplications."""
    inputs = workload.inputs("cpu")
    options = parse_options(len(workload.kernels), **workload.options)
    plan = checked_plan(inputs, options)
    values, indices = cpu.forward(plan, inputs, options)
    arguments = plan, len(values), [tensor.data_ptr() for tensor in inputs], values.data_ptr(), indices.data_ptr()
    kernel = functools.partial(cpu.runner(values).forward, *arguments)
    kernel.tensors = inputs, values, indices  # the addresses are good only while these live
    return kernel


def test_call_overhead(notes, peak):
    workload = Workload((1, 1, 8, 8), (2, 2), (3, 3), 1)
    call = bare_call(workload, "cpu")
    whole, kernel = (1e3 * statistics.median(timeit.repeat(f, number=1000)) for f in (call, bare_kernel(workload)))
    notes.append(f"one 8×8 image: {whole:.0f} µs a call, of which the kernel takes {kernel:.0f}")


@pytest.mark.parametrize("name", WORKLOADS)
def test_peak_share(notes, peak, name):
    kernel = bare_kernel(WORKLOADS[name])
    rate, most = 2e-9 * kernel() / median_seconds(kernel, "cpu", budget=0.5), peak()
    notes.append(f"{name}: {rate:.0f} GFLOP/s on weights, {rate / most:.0%} of the peak of {most:.0f}")
