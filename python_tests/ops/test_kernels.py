"""The kernels against the reference, on every instruction set that this machine runs."""

import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from op_cases import (
    BACK_ENDS,
    BACKWARD_TILES,
    CPU_BACK_ENDS,
    Case,
    assert_matches_reference,
    multiplications,
    random_case,
    running_on,
    threads,
)
from torch.testing import assert_close

import rotsym_ext as rs
from rotsym_ext import _native
from rotsym_ext.ops.checks import MAX_LAYERS

# Large enough for Winograd's method, skipped corners and strips.
LARGE = {
    "paper": Case((16, 1, 20, 20), (4,) * 4, (3, 3, 5, 5), 1, {"bound": 4}),
    "wide": Case((2, 3, 20, 20), (24, 19), (3, 3), 3, {"bound": 1}),
    "long kernels": Case((2, 2, 24, 24), (6, 6, 6), (4, 7, 10), 2, {"angles": 4, "flip": True, "fill": 1.0}),
    "strided": Case((16, 3, 30, 30), (8, 9), (7, 5), 12, {"angles": 3, "strides": (2, 2), "per_view": True}),
    "one large image": Case((1, 1, 150, 260), (4, 4), (3, 5), 2, {"angles": [20.0], "bound": 2}),
    "blank tiles": Case((1, 1, 300, 120), (2,), (3,), 6, {"angles": [0.0, 40.0], "per_view": True, "fill": 3.0}),
    "strips": Case((16, 1, 9, 130), (40, 4), (3, 3), 1, {"angles": [0.0], "expand": False}),
    "many heads": Case((4, 2, 20, 20), (8, 8, 8), (5, 3, 3), 40, {"angles": 4, "per_view": True}),
    "more heads than pixels": Case((4, 6, 12, 12), (6, 7), (9, 3), 150, {"angles": 4, "per_view": True, "bound": 1}),
    "many channels, few images": Case((3, 19, 21, 17), (3,), (3,), 9, {"angles": 12, "fill": 2.0, "per_view": True}),
    "colour": Case((1, 3, 140, 150), (2,), (2,), 1, {"angles": 16, "fill": "edge"}),
    "groups": Case((17, 1, 20, 20), (4, 4), (3, 5), 2, {"angles": 2, "groups": 3}),
    "pooled": Case((16, 3, 30, 30), (8, 17, 9), (3, 3, 3), 20, {"angles": 3, "fill": 1.0, "pools": ("max",) * 3}),
    "leaky": Case((3, 2, 33, 27), (8, 5, 7), (3, 5, 2), 3, {"slopes": (0.25, 1, 0.5), "pools": (None, "avg", None)}),
    "pooled blank tiles": Case((1, 1, 400, 90), (2,), (3,), 6, {"angles": [40.0], "fill": 3.0, "pools": ("max",)}),
}
large_cases = pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)


@pytest.fixture(params=BACK_ENDS)
def back_end(request):
    with running_on(request.param) as device:
        yield device


@pytest.fixture(params=[*BACK_ENDS[:2], BACK_ENDS[-1]])
def device(request):
    """Both layouts on the best instruction set, and the GPU."""
    with running_on(request.param) as device:
        yield device


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_random_configurations(back_end, dtype, examples):
    for seed in examples(40):
        case = random_case(2 * seed + (dtype is torch.float64))
        assert_matches_reference(case, case.inputs(dtype, back_end))


@pytest.mark.parametrize("backward_tiles", BACKWARD_TILES)
@pytest.mark.parametrize("cpu", CPU_BACK_ENDS)
def test_every_method_on_random_configurations(cpu, backward_tiles, examples):
    for seed in examples(12):
        case = random_case(zlib.crc32(f"{cpu} {backward_tiles} {seed}".encode()))
        with running_on(cpu, backward_tiles, winograd=seed % 3 > 0):
            assert_matches_reference(case, case.inputs(torch.float64 if seed % 4 == 3 else torch.float32))


@pytest.mark.parametrize("cpu", CPU_BACK_ENDS[:2])
def test_the_first_of_tied_scores_wins_under_winograd(cpu, examples):
    for seed in examples(240):
        case = random_case(-1 - seed, budget=4e6)
        inputs = case.inputs(torch.float64, integers=True)
        with running_on(cpu, winograd=True):
            indices = case.fused(*inputs).indices
        right = (indices == case.plain(*inputs).indices).all(-1)
        if not right.all() and case.options.get("interpolation") == "bilinear":
            # Blends are no integers, so sums that merely coincide can round apart in direct convolution too.
            with running_on(cpu):
                right |= (indices == case.fused(*inputs).indices).all(-1)
        assert right.all(), case


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("size", range(1, 15))
@pytest.mark.parametrize("cpu", CPU_BACK_ENDS[:2])
def test_winograd_at_every_kernel_size_and_stride(cpu, size, stride):
    case = Case((2, 2, 21, 21), (19, 3), (size, size), 3, {"angles": 3, "strides": (stride, 1)})
    images, *parameters = case.inputs()
    flat = [torch.full_like(images, 0.7), *parameters]
    with running_on(cpu, "dense_boxes", winograd=True):
        assert_matches_reference(case, [images, *parameters])
        assert torch.equal(case.fused(*flat).indices, case.plain(*[x.double() for x in flat]).indices)


@pytest.mark.parametrize(("size", "share"), [(3, 4 / 6), (5, 7 / 10)])
@pytest.mark.parametrize("cpu", CPU_BACK_ENDS[::2])
def test_pairs_of_rows_multiply_less_and_change_no_bit_between_bands(cpu, size, share):
    case = Case((16, 8, 61, 24), (19,), (size,), 1, {"angles": [0.0], "expand": False})
    inputs = case.inputs()
    with running_on(cpu, winograd=True), threads(1):
        paired, whole = multiplications(case, inputs), case.fused(*inputs)
        with threads(7):
            assert_close(case.fused(*inputs), whole, rtol=0, atol=0)
        _native.override_cpu(_native.Layout.many_lanes, _native.BackwardTiles.cheapest, _native.Algorithm.winograd)
        assert paired / multiplications(case, inputs) == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize("backward_tiles", ["dense_boxes", "sparse_boxes"])
@pytest.mark.parametrize("cpu", CPU_BACK_ENDS[:2])
@pytest.mark.parametrize("strides", [(1, 1, 1), (2, 1, 2), (1, 4, 1)])
def test_gradients_roll_down_a_tall_view(cpu, backward_tiles, strides):
    options = {"angles": [0.0, 180.0], "expand": False, "strides": strides, "per_view": True}
    case = Case((3, 2, 130, 24), (5, 4, 6), (4, 3, 5), 150, options)
    for winograd in (False, True):
        with running_on(cpu, backward_tiles, winograd):
            assert_matches_reference(case, case.inputs(torch.float64))


def test_the_first_of_tied_scores_wins(back_end, examples):
    for seed in examples(30):
        case = random_case(-1 - seed)
        assert_matches_reference(case, case.inputs(torch.float64, back_end, integers=True), exact_indices=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("sign", [1.0, -1.0])
@pytest.mark.parametrize("cpu", CPU_BACK_ENDS[:2])
def test_a_head_that_scores_zero_everywhere_gives_the_first_index(cpu, sign, dtype):
    """On a black ground and without bias, these ReLUs see zero or less, and rounding must not pick the winner."""
    case = Case((4, 2, 30, 30), (4,), (3,), 1)
    images, weight, bias, readout = case.inputs(dtype)
    with running_on(cpu, winograd=True):
        values, indices = case.fused(images * (images > 1.5), -weight.abs(), 0 * bias, sign * readout.abs())
    assert_close(values, torch.zeros_like(values))
    assert not indices.any()


@large_cases
def test_large_configurations(back_end, case):
    assert_matches_reference(case, case.inputs(device=back_end))


@large_cases
def test_relus_at_exactly_zero_pass_no_gradient(device, case):
    images, *parameters = case.inputs(torch.float64, device, integers=True)
    depth = len(case.kernels)
    parameters[depth:-1] = [bias + 2 for bias in parameters[depth:-1]]
    assert_matches_reference(case, [images, *parameters], exact_indices=True)


@large_cases
@pytest.mark.parametrize("level", [0.0, 0.7])
def test_flat_images_give_the_first_index(device, case, level):
    images, *parameters = case.inputs(device=device)
    images = torch.full_like(images, level)
    exact = [x.cpu().double() for x in (images, *parameters)]
    values, indices = case.fused(images, *parameters)
    expected = case.plain(*exact)
    assert_close(values.cpu().double(), expected.values, rtol=1e-5, atol=1e-5)
    assert torch.equal(indices.cpu(), expected.indices)


@large_cases
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_non_finite_pixels_stay_in_their_receptive_fields(device, case, poison):
    inputs = case.inputs(device=device)
    inputs[0][0, 0, 5, 7] = poison
    values, indices = case.fused(*inputs)
    expected = case.plain(*[x.cpu().double() for x in inputs])
    assert not values[0].isfinite().all()
    assert_close(values.cpu().double(), expected.values, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert torch.equal(indices.cpu()[~values.isfinite().cpu()], expected.indices[~expected.values.isfinite()])


def test_a_nan_outside_the_bound_is_ignored(device):
    case = Case((16, 8, 30, 30), (8,), (3,), 1, {"angles": 1, "expand": False, "bound": 3})
    inputs = case.inputs(device=device)
    clean = case.fused(*inputs).values
    inputs[0][:, :, :, [0, 1, 28, 29]] = float("nan")
    assert_close(case.fused(*inputs).values, clean)


def test_a_no_data_marker_does_not_blur_its_neighbours(device):
    case = Case((16, 8, 30, 30), (8,), (3,), 1, {"angles": 1, "expand": False})
    images, weight, bias, readout = case.inputs(device=device)
    images[:, :, 10, 10] = -1e30
    assert_matches_reference(case, [images, weight.abs(), bias, readout])


@large_cases
@pytest.mark.parametrize("layout", BACK_ENDS[:2])
def test_results_repeat_bit_for_bit_on_any_number_of_threads(case, layout):
    def run(count):
        with running_on(layout), threads(count):
            inputs = [x.requires_grad_() for x in case.inputs()]
            values, indices = case.fused(*inputs)
            return values, indices, *torch.autograd.grad(values.square().sum(), inputs)

    first = run(1)
    for count in (2, 2, 7):
        assert all(torch.equal(a, b) for a, b in zip(first, run(count), strict=True))


@pytest.mark.parametrize("size", [1, 2, 4, 15])
def test_any_kernel_size(device, size):
    case = Case((2, 1, 5, 5), (2, 2), (size, size))
    assert_matches_reference(case, case.inputs(device=device))


def test_a_very_deep_network(device):
    case = Case((2, 1, 6, 6), (3,) * 300, (3,) * 300, 1, {"angles": 2})
    assert_matches_reference(case, case.inputs(torch.float64, device))


def test_the_deepest_network_fits_a_small_stack():
    one, images = torch.ones(1, 1, 1, 1), torch.rand(2, 1, 3, 3, generator=torch.Generator().manual_seed(0))
    arguments = images, [one] * MAX_LAYERS, [torch.zeros(1)] * MAX_LAYERS, one[0, 0]
    before = threading.stack_size(512 << 10)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(rs.rotate_conv_max, *arguments)
        threading.stack_size(before)
    assert torch.equal(call.result().values, images.amax((2, 3)))


def test_all_scores_negative(device):
    case = Case()
    images, *layers, readout = case.inputs(device=device)
    layers[-1] += 20
    inputs = [images, *layers, -readout.abs()]
    assert (case.fused(*inputs).values < 0).all()
    assert_matches_reference(case, inputs)


def test_the_first_winner_takes_the_whole_gradient(device):
    case = Case((1, 1, 6, 6), (1,), (1,), 1, {"angles": 4, "expand": False, "bound": 1})
    images, *parameters = [torch.ones_like(x).requires_grad_() for x in case.inputs(device=device)]
    values, indices = case.fused(images, *parameters)
    assert values.tolist() == [[2.0]]
    assert indices.tolist() == [[[0, 1, 1]]]
    values.sum().backward()
    assert images.grad.nonzero().tolist() == [[0, 0, 1, 1]]
    assert images.grad.sum() == 1


@pytest.mark.parametrize("size", [*((side, side) for side in range(27, 41)), (6, 8)])
def test_quarter_turns_and_mirrors_change_nothing(device, size):
    case = Case((2, 1, *size), (4, 4), (3, 4), options={"flip": True, "bound": 1})
    images, *parameters = case.inputs(device=device)
    for moved in (images.rot90(1, (2, 3)), images.flip(3)):
        assert_close(case.fused(moved, *parameters).values, case.fused(images, *parameters).values)


def test_strided_expanded_and_offset_tensors(device):
    case = Case((4, 3, 10, 10))
    images, first, second, *rest = case.inputs(device=device)
    offset = torch.cat([second.new_zeros(1), second.flatten()])[1:].view_as(second)
    for odd in (images[:1].expand_as(images), images.to(memory_format=torch.channels_last), images[:, :, ::2].mT):
        assert_matches_reference(case, [odd, first.mT, offset, *rest])


@pytest.mark.parametrize("per_view", [False, True])
def test_an_empty_batch(device, per_view):
    case = Case((0, 1, 8, 8), options={"per_view": per_view})
    inputs = [x.requires_grad_() for x in case.inputs(device=device)]
    values, indices = case.fused(*inputs)
    assert values.shape == indices.shape[:-1] == ((0, 8, 2) if per_view else (0, 2))
    assert not any(grad.any() for grad in torch.autograd.grad(values.sum(), inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_in_float32(device, dtype):
    case = Case((3, 2, 14, 14), (6, 6))
    inputs = [x.requires_grad_() for x in case.inputs(dtype, device)]
    full = [x.detach().float().requires_grad_() for x in inputs]
    got, expected = case.fused(*inputs), case.fused(*full)
    assert_close(got.values, expected.values.to(dtype))
    assert torch.equal(got.indices, expected.indices)
    wanted = [grad.to(dtype) for grad in torch.autograd.grad(expected.values.sum(), full)]
    assert_close(list(torch.autograd.grad(got.values.sum(), inputs)), wanted)


def test_any_subset_of_gradients(device):
    case = Case()
    inputs = [x.requires_grad_() for x in case.inputs(device=device)]
    everything = torch.autograd.grad(case.fused(*inputs).values.sum(), inputs)
    for chosen, expected in enumerate(everything):
        some = [x.detach().requires_grad_(i == chosen) for i, x in enumerate(inputs)]
        assert_close(torch.autograd.grad(case.fused(*some).values.sum(), some[chosen])[0], expected)
