"""The CPU op is as exact as direct convolution on any input: in its values, its winners and its gradients."""

import zlib

import pytest
import torch
from op_cases import BACKWARD_TILES, CPU_BACK_ENDS, Case, at, multiplications, running_on, threads
from rounding_cases import scores_and_rounding, straining_case


def assert_as_exact_as_direct(case, inputs):
    """Each result is held to the rounding of its own receptive field, so a huge score excuses no other."""
    epsilon, tiny = torch.finfo(inputs[0].dtype).eps, torch.finfo(inputs[0].dtype).tiny
    ours, exact = ([x.detach().to(dtype).requires_grad_() for x in inputs] for dtype in (inputs[0], torch.float64))
    scores, rounding = scores_and_rounding(case, exact, 8 * epsilon)
    if not rounding.max() < 1e36:
        return  # sums may overflow
    values, indices = case.fused(*ours)
    with torch.no_grad():
        expected, plain = case.plain(*exact), case.plain(*inputs)
        allowed = 64 * epsilon * torch.maximum(at(rounding, indices), at(rounding, expected.indices)) + tiny
        assert ((values - expected.values).abs() <= allowed).all(), case
        maps = case.score_maps(exact)
        assert (expected.values - at(maps, indices) <= allowed).all(), case
        # Equal receptive fields tie under any parameters. Sums that merely coincide may round apart in any method.
        generator = torch.Generator().manual_seed(2)
        nudged = case.score_maps(
            [exact[0], *(x * (1 + torch.rand(x.shape, generator=generator) / 99) for x in exact[1:])]
        )
    tied = (at(maps, indices) == expected.values) & (at(nudged, indices) == at(nudged, expected.indices))
    tied &= (plain.indices == expected.indices).all(-1)
    assert torch.equal(indices[tied], expected.indices[tied]), case

    grad = torch.randn(values.shape, generator=torch.Generator().manual_seed(1)).to(values)
    shut = scores_and_rounding(case, exact, -8 * epsilon)[0]
    opened, shut = (torch.autograd.grad(at(x, indices), exact, grad.double()) for x in (scores, shut))
    direct = torch.autograd.grad(at(case.score_maps(ours), indices), ours, grad)
    for got, one, other, third in zip(torch.autograd.grad(values, ours, grad), opened, shut, direct, strict=True):
        allowed = 512 * epsilon * one.abs().max() + 4 * (one - other).abs().max() + 4 * (one - third).abs().max()
        assert not (got - one).abs().max() > allowed + tiny, case
        assert got.isfinite().all() or not third.isfinite().all(), case


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("back_end", CPU_BACK_ENDS)
@pytest.mark.parametrize("pooled", [False, True], ids=["relus", "slopes and pools"])
def test_straining_inputs(back_end, dtype, pooled, examples):
    for number in examples(30 if dtype is torch.float32 else 10):
        seed = zlib.crc32(f"{back_end} {dtype} {number}".encode())
        with running_on(back_end, BACKWARD_TILES[seed % len(BACKWARD_TILES)], winograd=number % 6 > 0):
            assert_as_exact_as_direct(*straining_case(seed, dtype, pooled))


@pytest.mark.parametrize(("seed", "windowing"), [(1212558467, "dense_boxes"), (3752987968, "sparse_boxes")])
@pytest.mark.parametrize("back_end", CPU_BACK_ENDS)
def test_a_bias_that_rounding_can_drown_opens_no_relu(back_end, seed, windowing):
    with running_on(back_end, windowing, winograd=True):
        assert_as_exact_as_direct(*straining_case(seed, torch.float32))


@pytest.mark.parametrize("marker", [-999.0, -9999.0, -(2.0**31), -1e30])
@pytest.mark.parametrize("back_end", CPU_BACK_ENDS[:2])
def test_sparse_counts_beside_markers_that_shut_every_unit(back_end, marker):
    options = {"angles": 4, "expand": True, "fill": 0.0, "strides": (1, 1)}
    case = Case((3, 1, 30, 30), (8, 8), (5, 3), 4, options)
    images, first, *rest = case.inputs()
    images = (images > 2.2) * 2.0
    images[1, ..., :6] = marker
    with running_on(back_end, "dense_boxes", winograd=True):
        assert_as_exact_as_direct(case, [images, first.abs(), *rest])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("back_end", CPU_BACK_ENDS[:2])
def test_the_first_tie_wins_on_a_large_offset(back_end, seed):
    options = {"angles": 8, "expand": True, "fill": "edge", "strides": (1, 1), "bound": 3}
    case = Case((4, 3, 24, 24), (8, 8), (5, 3), 4, options, seed)
    images, first, second, *rest = case.inputs()
    with running_on(back_end, winograd=True):
        assert_as_exact_as_direct(case, [30000 + 3 * images, first.abs(), second.abs(), *rest])


@pytest.mark.parametrize("back_end", CPU_BACK_ENDS[:2])
def test_the_guards_decide_alike_on_any_number_of_threads(back_end, examples):
    def run(count):
        with running_on(back_end, winograd=True), threads(count):
            values, indices = case.fused(*[x.requires_grad_() for x in inputs])
            return values, indices, *torch.autograd.grad(values.sum(), inputs)

    for seed in examples(45):
        case, inputs = straining_case(seed, torch.float32, pooled=seed >= 30)
        torch.testing.assert_close(run(1), run(3), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("back_end", CPU_BACK_ENDS[:2])
def test_only_the_image_that_needs_it_is_computed_again(back_end):
    case = Case((16, 4, 24, 24), (8,), (5,), 2, {"angles": 4, "expand": False})
    inputs = case.inputs()
    direct = 4 * 24 * 24 * inputs[1].abs_().numel()  # of one image
    with running_on(back_end, winograd=True):
        ordinary = multiplications(case, inputs)
        inputs[0][5, :, 9, 9] = -1e9
        marked = multiplications(case, inputs)
    assert ordinary < 0.5 * 16 * direct
    assert 0.8 * direct < marked - ordinary < 1.2 * direct
