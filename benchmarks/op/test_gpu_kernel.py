"""The CUDA forward pass's share of the card's float32 peak."""

import subprocess
from pathlib import Path

import pytest
import torch
from common import bare_call
from torch.utils.benchmark import Timer
from workloads import WORKLOADS

from rotsym_ext.ops.backends.gpu import gpu_at
from rotsym_ext.ops.options import parse_options
from rotsym_ext.ops.plan import checked_plan


@pytest.fixture(scope="module")
def peak(tmp_path_factory, device):
    """Multiply-adds per second, in a bare loop and in a large matrix product by cuBLAS."""
    if device != "cuda":
        pytest.skip("needs --device cuda")
    program = tmp_path_factory.mktemp("peak") / "peak"
    subprocess.run(["nvcc", "-arch=native", Path(__file__).with_name("gpu_peak.cu"), "-o", program], check=True)
    matrix = torch.randn(8192, 8192, device=device)
    return float(subprocess.check_output([program])), len(matrix) ** 3 / seconds(lambda: matrix @ matrix)


def seconds(step):
    return Timer("step()", globals={"step": step}).blocked_autorange(min_run_time=0.3).median


def test_gpu_peak_share(notes, peak, scale):
    workload = WORKLOADS["paper64"]
    inputs = workload.inputs("cuda", scale)
    plan = checked_plan(inputs, parse_options(len(workload.kernels), **workload.options))
    products = gpu_at(0).forward_schedule(plan, inputs[0]).multiplications()
    rate, (loop, cublas) = products / seconds(bare_call(workload, "cuda", scale)), peak
    notes.append(
        f"paper64 ×{scale} on {torch.cuda.get_device_name()}: {2e-12 * rate:.1f} TFLOP/s, {rate / loop:.0%} of the "
        f"float32 peak of {2e-12 * loop:.1f}; cuBLAS reaches {cublas / loop:.0%}"
    )
