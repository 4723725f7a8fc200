"""Every path through the CUDA kernels against the reference: emulated in both thread orders, and on a GPU."""

import pytest
import torch
from cuda_cases import BUSY, POOLED, assert_exact, deterministic, exact_inputs, random_schedule
from emulation import On
from op_cases import Case, assert_matches_reference
from torch.testing import assert_close

from rotsym_ext.ops.backends import cuda, cudnn
from rotsym_ext.ops.options import parse_options
from rotsym_ext.ops.plan import checked_plan

ENGINES = {"fma": (torch.float32, False), "fma64": (torch.float64, False), "tensor": (torch.float32, True)}
engines = pytest.mark.parametrize(("dtype", "tensor_cores"), ENGINES.values(), ids=ENGINES)


@engines
def test_random_schedules(machine, dtype, tensor_cores, examples, request):
    emulated = machine.device == "cpu"
    first = 1000 * sum(request.node.name.encode())
    for seed in examples(8 if emulated else 25):
        case, overrides = random_schedule(first + seed, 1e6 if emulated else 2e7)
        with deterministic(seed % 2 == 0):
            assert_exact(machine.gpu(tensor_cores=tensor_cores, **overrides), case, dtype, machine.device)


@engines
@pytest.mark.parametrize(("by_winner", "storage"), [(True, "SHARED"), (False, "SWAPPED"), (False, "GLOBAL")])
@pytest.mark.parametrize(("case", "side"), [(BUSY, 6), (POOLED, 1)], ids=["plain", "pooled"])
def test_many_jobs_for_each_worker(machine, dtype, tensor_cores, by_winner, storage, case, side):
    choices = {"tensor_cores": tensor_cores, "by_winner": by_winner, "storage": storage}
    gpu = machine.gpu(tile_shape=(side, side), threads=128, shared_bytes=64000 if case is BUSY else 128000, **choices)
    assert_exact(gpu, case, dtype, machine.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bilinear_views_under_random_schedules(machine, dtype, examples):
    for seed in examples(8):
        case, overrides = random_schedule(seed, 5e5, exact=False)
        case.options["interpolation"] = "bilinear"
        with deterministic(seed % 2 == 0):
            gpu = machine.gpu(tensor_cores=False, **overrides)
            assert_matches_reference(On(gpu, case), case.inputs(dtype, machine.device))


@pytest.mark.parametrize("chunk_bytes", [1, 50_000, 1 << 27])
def test_score_maps_in_chunks(machine, chunk_bytes, monkeypatch, examples):
    monkeypatch.setattr(cudnn, "CHUNK_BYTES", chunk_bytes)
    for seed in examples(6):
        case, _ = random_schedule(chunk_bytes + seed, 1e5 if chunk_bytes == 1 else 1e6, exact=False)
        inputs = case.inputs(torch.float64, machine.device)
        wanted = [x.requires_grad_() for i, x in enumerate(inputs) if seed % 3 == 0 or (i + seed) % 2]
        with deterministic(seed % 2 == 0):
            got, expected = On(machine.gpu(), case).fused_maps(*inputs), case.score_maps(inputs)
            grad = torch.randn(got.shape, generator=torch.Generator().manual_seed(1)).to(got)
            assert_close(*[(maps, torch.autograd.grad(maps, wanted, grad)) for maps in (got, expected)])


@pytest.mark.parametrize("width", [8, 16, 40])
def test_every_warp_tile(machine, width):
    case = Case((1, 3, 18, 18), (width, width), (3, 3), 9, {"angles": 1, "expand": False})
    for threads in (32, 512):
        gpu = machine.gpu(tensor_cores=True, by_winner=False, tile_shape=(18, 18), threads=threads)
        assert_exact(gpu, case, device=machine.device)


@pytest.mark.parametrize("kernel", [1, 2, 3, 4, 5, 7, 11])
def test_every_strip_and_batch_of_taps(machine, kernel):
    case = Case((1, 2, 27, 14), (3, 5), (kernel, kernel), 1, {"angles": 1, "expand": False})
    for rows in (11, 14):
        gpu = machine.gpu(tensor_cores=False, tile_shape=(rows, 14), threads=32)
        assert_matches_reference(On(gpu, case), case.inputs(device=machine.device))


@pytest.mark.parametrize("rows", [6, 11, 16, 21])
@pytest.mark.parametrize("widths", [(4, 4, 2, 2, 3), (1, 4, 4, 1, 1)])
def test_the_papers_layers_in_every_strip(machine, widths, rows):
    case = Case((1, 1, 21, 13), widths, (3, 3, 5, 3, 5), 2, {"angles": [0, 20], "expand": False, "per_view": True})
    gpu = machine.gpu(tensor_cores=False, tile_shape=(rows, 13), threads=32)
    assert_matches_reference(On(gpu, case), case.inputs(device=machine.device))


@engines
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 11])
@pytest.mark.parametrize("fill", [-1.0, "edge", "reflect", None])
def test_every_count_of_image_channels(machine, dtype, tensor_cores, channels, fill):
    fill = fill or [channel % 3 - 1.0 for channel in range(channels)]
    case = Case((2, channels, 5, 19), (2,), (3,), 3, {"angles": [30, 200], "fill": fill, "per_view": True})
    assert_exact(machine.gpu(tensor_cores=tensor_cores), case, dtype, machine.device)


@pytest.mark.parametrize("options", [{}, {"interpolation": "bilinear", "slopes": (1, 1), "pools": ("avg", None)}])
def test_tf32_stays_within_its_rounding(machine, options):
    case = Case((2, 3, 12, 12), (16, 24), (3, 3), 4, {"angles": 2, **options})
    inputs = [x.requires_grad_() for x in case.inputs(device=machine.device)]
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    values, indices = On(machine.gpu(tensor_cores=True), case).fused(*inputs)
    expected = case.scores_at(exact, indices.cpu())
    assert_close(values.cpu().double(), case.plain(*exact).values, rtol=2e-3, atol=2e-3)
    pairs = zip(torch.autograd.grad(values.sum(), inputs), torch.autograd.grad(expected.sum(), exact), strict=True)
    for got, wanted in pairs:
        assert (got.cpu() - wanted).norm() < 5e-3 * wanted.norm()


@pytest.mark.parametrize("route", ["fma", "tensor", "cudnn"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("layers", [{}, {"slopes": (0.5, 1), "pools": ("max", "max")}])
def test_non_finite_pixels(machine, route, poison, layers):
    case = Case((2, 3, 9, 9), (5, 2), (3, 1), 2, {"angles": 2, "expand": False, "per_view": True, **layers})
    inputs = [x.abs() + 1 for x in exact_inputs(case, device=machine.device)]
    inputs[0][0, 1, 4, 6] = poison
    got = On(machine.gpu(tensor_cores=route == "tensor", cudnn=route == "cudnn"), case).fused(*inputs)
    assert not got.values[0].isfinite().any()
    assert_close(got, case.plain(*[x.cpu() for x in inputs]), rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("route", ["fma", "tensor", "cudnn"])
@pytest.mark.parametrize("poisoned", range(1, 6))
def test_a_nan_among_the_parameters(machine, route, poisoned):
    case = Case((1, 3, 6, 6), (5, 2), (3, 1), 2, {"angles": 2})
    inputs = exact_inputs(case, device=machine.device)
    inputs[poisoned].view(-1)[-1] = float("nan")
    got = On(machine.gpu(tensor_cores=route == "tensor", cudnn=route == "cudnn"), case).fused(*inputs)
    assert got.values[0, -1].isnan()
    assert_close(got, case.plain(*[x.cpu() for x in inputs]), rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("fill", [0.0, -1.0, "edge"])
def test_blank_tiles(machine, fill):
    case = Case((1, 1, 30, 12), (4, 3), (3, 4), 8, {"angles": [0, 33, 200], "fill": fill, "per_view": True})
    inputs, gpu = case.inputs(), machine.gpu(tile_shape=(3, 4), threads=32)

    def products(fill):
        plan = checked_plan(inputs, parse_options(2, **{**case.options, "fill": fill}))
        return gpu.forward_schedule(plan, inputs[0]).multiplications()

    assert products(0.0) < 0.95 * products("edge")
    assert_exact(gpu, case, device=machine.device)


@pytest.mark.parametrize("chunk_bytes", [1, 20_000, 1 << 27])
def test_cudnn_in_chunks(machine, chunk_bytes, monkeypatch, examples):
    monkeypatch.setattr(cudnn, "CHUNK_BYTES", chunk_bytes)
    for seed in examples(4):
        case, _ = random_schedule(chunk_bytes + seed, 3e5, exact=False)
        assert_matches_reference(On(machine.gpu(cudnn=True), case), case.inputs(device=machine.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("width", "heads"), [(1, 1), (6, 7), (7, 37), (8, 8)])
def test_cudnn_with_spare_channels_and_ties(machine, width, heads, dtype):
    case = Case(
        (2, 3, 17, 21), (width, 5), (3, 2), heads, {"angles": 3, "groups": 2, "bound": 1, "per_view": width > 6}
    )
    if machine.device == "cpu":
        assert_exact(machine.gpu(cudnn=True), case, dtype)
    else:  # cuDNN may pick Winograd's method or an FFT, which round even on integers
        assert_matches_reference(On(machine.gpu(cudnn=True), case), case.inputs(dtype, machine.device))


def test_a_network_too_large_for_shared_memory(machine):
    gpu, inputs = machine.gpu(cudnn=None, shared_bytes=1024), BUSY.inputs(device=machine.device)
    plan = checked_plan(inputs, parse_options(3, **BUSY.options))
    assert gpu.forward_schedule(plan, inputs[0]) is None
    assert gpu.backward_schedule(plan, inputs[0]).storage.name == "GLOBAL"
    assert_matches_reference(On(gpu, BUSY), inputs)


def test_more_filters_than_one_launch_pads(machine):
    case = Case((1, 1, 3, 3), (3,) * 33, (1,) * 33, 1, {"angles": 1})
    inputs = [x.abs() for x in case.inputs(torch.float64, machine.device)]  # so that no layer is dead
    assert_matches_reference(On(machine.gpu(cudnn=True), case), inputs)


def test_more_layers_views_and_groups_than_one_launch_takes(machine):
    case = Case((1, 1, 3, 3), (2,) * 14, (2,) * 14, 1, {"angles": 17, "flip": True, "groups": 9})
    assert_matches_reference(On(machine.gpu(threads=32, shared_bytes=9000), case), case.inputs(device=machine.device))


@engines
@pytest.mark.parametrize("pools", [None, ("max", "avg")])
def test_any_one_gradient_alone(machine, dtype, tensor_cores, pools):
    case = Case((1, 1, 6, 6), (5, 5), (3, 3), 2, {"angles": 1, "pools": pools})
    op, inputs = On(machine.gpu(tensor_cores=tensor_cores), case).fused, case.inputs(dtype, machine.device)
    with deterministic():
        everything = torch.autograd.grad(op(*[x.requires_grad_() for x in inputs]).values.sum(), inputs)
        for chosen, expected in enumerate(everything):
            some = [x.detach().requires_grad_(i == chosen) for i, x in enumerate(inputs)]
            assert torch.equal(torch.autograd.grad(op(*some).values.sum(), some[chosen])[0], expected)


@pytest.mark.parametrize("by_winner", [True, False])
def test_indices_out_of_range_are_ignored(machine, by_winner):
    case = Case((2, 1, 6, 6), heads=3, options={"angles": 2})
    inputs, options = case.inputs(device=machine.device), parse_options(2, **case.options)
    wild = [[2, 1, 1], [-1, 1, 1], [0, 10, 1], [0, 1, -1], [2**32, 1, 1], [0, 2**32 + 1, 1]]
    indices, grad = torch.tensor(wild, device=machine.device).view(2, 3, 3), inputs[0].new_ones(2, 3)
    plan, gpu = checked_plan(inputs, options), machine.gpu(by_winner=by_winner)
    assert not any(one.any() for one in cuda.backward(plan, grad, indices, inputs, [True] * 6, options, gpu))
