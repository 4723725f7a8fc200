"""What only a real GPU shows: streams, graphs, determinism, huge grids and offsets, and the choice of route."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda_cases import deterministic, tf32_matrix_products
from emulation import On
from op_cases import Case, assert_matches_reference
from torch.testing import assert_close

from rotsym_ext.ops.backends.gpu import gpu_at

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CASES = {
    "narrow": Case((8, 1, 32, 32), (4, 4, 4), (3, 3, 5), 1, {"bound": 2}),
    "tensor cores": Case((8, 3, 32, 32), (8, 16), (5, 3), 24, {"strides": (1, 2), "per_view": True, "fill": "edge"}),
    "cuDNN": Case((4, 3, 48, 48), (256, 256), (3, 3), 4, {"angles": 4}),
}
cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def step(case, inputs):
    """Values, indices, and the gradients of the images and then of the parameters."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    values, indices = case.fused(*inputs)
    return [values.detach(), indices, *torch.autograd.grad(values.square().sum(), inputs)]


def assert_same_step(got, expected):
    """Bit for bit, but for the images' gradient."""
    assert_close(got[2], expected[2], rtol=1e-4, atol=1e-4 * expected[2].abs().max().item())
    assert_close(got[:2] + got[3:], expected[:2] + expected[3:], rtol=0, atol=0)


@cases
def test_results_repeat_bit_for_bit(case):
    inputs = case.inputs(device="cuda")
    first = step(case, inputs)
    assert_same_step(step(case, inputs), first)
    with deterministic():
        ordered = step(case, inputs)
        for _ in range(5):
            assert_close(step(case, inputs), ordered, rtol=0, atol=0)
    assert_close(ordered[2], first[2], rtol=1e-2, atol=1e-2 * first[2].abs().max().item())


@cases
def test_a_graph_replays_with_new_images_and_weights(case):
    inputs = case.inputs(device="cuda")
    step(case, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(case, inputs)
    for _ in range(2):
        for tensor in inputs:
            tensor.add_(torch.randn_like(tensor), alpha=0.01)
        graph.replay()
        assert_same_step(results, step(case, inputs))


@cases
def test_kernels_run_on_the_current_stream_and_never_synchronise(case):
    inputs, stream = case.inputs(device="cuda"), torch.cuda.Stream()
    expected, late = step(case, inputs), [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # on any other stream the kernels would find zeros
            torch._foreach_copy_(late, inputs)
            got = step(case, late)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_same_step(got, expected)


def test_threads_with_streams_of_their_own():
    def run(case):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = case.inputs(device="cuda")
            return [x.cpu() for x in [step(case, inputs) for _ in range(10)][-1]]

    jobs = [CASES["narrow"], CASES["tensor cores"]] * 2
    with ThreadPoolExecutor(4) as pool:
        for case, got in zip(jobs, list(pool.map(run, jobs)), strict=True):
            assert_same_step(got, run(case))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    case = CASES["narrow"]
    first, second = ([x.cpu() for x in step(case, case.inputs(device=device))] for device in ("cuda:0", "cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_same_step(second, first)


def test_tf32_follows_torchs_flag_and_spares_narrow_networks():
    def changes(case):
        inputs = case.inputs(device="cuda")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = case.fused(*inputs).values
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            rounded = case.fused(*inputs).values
        assert_close(rounded, exact, rtol=1e-2, atol=1e-2)
        return not torch.equal(rounded, exact)

    assert not changes(CASES["narrow"])
    assert changes(CASES["tensor cores"]) == (torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.parametrize("cudnn_route", [False, True])
@pytest.mark.parametrize("why", ["narrow", "cuDNN is off", "override"])
def test_full_float32_where_it_is_promised(monkeypatch, cudnn_route, why):
    case = Case((4, 32, 32, 32), (4, 4) if why == "narrow" else (32, 32), (5, 3), 4, {"angles": 2})
    gpu = dataclasses.replace(gpu_at(torch.cuda.current_device()), cudnn=cudnn_route)
    if why == "override":
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    with torch.backends.cudnn.flags(enabled=why != "cuDNN is off", allow_tf32=True), tf32_matrix_products():
        assert_matches_reference(On(gpu, case), case.inputs(device="cuda"))


def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB")
    case = Case((2, 1, 64, 64), (2,), (3,), 1, {"angles": 1, "expand": False})
    pair, *parameters = case.inputs(device="cuda")
    images = pair.new_zeros(2**31 // 64**2 + 2, 1, 64, 64)
    images[-2:] = pair
    values, indices = case.fused(images.requires_grad_(), *parameters)
    (grad,) = torch.autograd.grad(values[-2:].square().sum(), images)
    assert_close([values[-2:].detach(), indices[-2:], grad[-2:]], step(case, [pair, *parameters])[:3])


@pytest.mark.parametrize("width", [4, 64])
def test_a_large_image_at_many_angles_needs_little_memory(width):
    side, angles = (4096, 64) if width == 4 else (2048, 2)
    case = Case((1, 1, side, side), (width,) * 3, (3, 3, 5), 1, {"angles": angles})
    inputs = case.inputs(device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    values = step(case, inputs)[0]
    assert torch.cuda.max_memory_allocated() - before < 1e9
    assert values.isfinite().all()
