"""`score_maps` on the CPU kernels: every score, and the dense backward pass."""

import itertools
import zlib
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
from op_cases import CPU_BACK_ENDS, Case, random_case, running_on, threads
from rounding_cases import scores_and_rounding, straining_case
from test_interrupt import ctrl_c
from torch.testing import assert_close

from rotsym_ext import _native
from rotsym_ext.ops.backends import cpu
from rotsym_ext.ops.options import parse_options
from rotsym_ext.ops.plan import checked_plan, maps_shape

LAYOUTS = CPU_BACK_ENDS[:2]
ALGORITHMS = list(_native.Algorithm.__members__)


@contextmanager
def forced(back_end, algorithm):
    with running_on(back_end):
        layout = getattr(_native.Layout, back_end.split("-")[1])
        _native.override_cpu(layout, _native.BackwardTiles.cheapest, getattr(_native.Algorithm, algorithm))
        yield


def noise_like(tensor, seed=1):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed)).to(tensor)


def both_passes(function, inputs, grad=None):
    """The maps, and then the gradient of each input."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    maps = function(inputs)
    return maps.detach(), *torch.autograd.grad(maps, inputs, noise_like(maps) if grad is None else grad.to(maps))


def fused(case, inputs, grad=None):
    return both_passes(lambda leaves: case.fused_maps(*leaves), inputs, grad)


def assert_matches_reference(case, inputs):
    tolerance = 2e-5 if inputs[0].dtype == torch.float32 else 1e-11
    exact = [x.double() for x in inputs]
    results, expected = fused(case, inputs), both_passes(case.score_maps, exact)
    allowed = [tolerance * max(1.0, x.abs().max().item()) for x in expected]
    if any((got - wanted).abs().max() > most for got, wanted, most in zip(results, expected, allowed, strict=True)):
        # Among so many units, rounding may open a ReLU or change a pool's winner. So does a nudge of that size.
        for step in (tolerance / 4, -tolerance / 4):
            nudged = both_passes(case.score_maps, [x * (1 + step * noise_like(x, 2)) for x in exact])
            for i in range(1, len(allowed)):
                allowed[i] += (nudged[i] - expected[i]).abs().max().item()
    for got, wanted, most in zip(results, expected, allowed, strict=True):
        assert_close(got.double(), wanted, rtol=0, atol=most, msg=lambda message: f"{case}\n{message}")


def with_identity(case, inputs):
    groups = case.options.get("groups", 1)
    return [*inputs[:-1], torch.eye(case.channels[-1], dtype=inputs[0].dtype).repeat(groups, 1)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("back_end", CPU_BACK_ENDS)
def test_random_cases(back_end, dtype, algorithm, examples):
    for number in examples(8):
        case = random_case(zlib.crc32(f"{back_end} {dtype} {algorithm} {number}".encode()), budget=5e6)
        inputs = case.inputs(dtype)
        with forced(back_end, algorithm):
            assert_matches_reference(case, inputs if number % 4 else with_identity(case, inputs))


@pytest.mark.parametrize("algorithm", ["direct", "row_pairs"])
@pytest.mark.parametrize("back_end", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 67, 131), (3, 2, 5, 1201), (17, 1, 7, 601), (1, 12, 419, 23), (16, 5, 131, 211)],
    ids=lambda shape: "x".join(map(str, shape)),
)
def test_tiles_that_overlap_count_each_score_once(shape, back_end, algorithm):
    case = Case(shape, (9, 3), (3, 2), 2, {"angles": 1, "expand": False})
    with forced(back_end, algorithm):
        assert_matches_reference(case, case.inputs(torch.float64))


@pytest.mark.parametrize("back_end", LAYOUTS)
def test_the_blank_canvas_of_a_thin_image_is_stored_too(back_end):
    case = Case((1, 1, 2, 200), (2, 2), (3, 3), 1, {"angles": [0, 40], "fill": 0.5})
    with forced(back_end, "cheapest"):
        assert_matches_reference(case, case.inputs(torch.float64))


@pytest.mark.parametrize("algorithm", ["direct", "row_pairs"])
@pytest.mark.parametrize("back_end", LAYOUTS)
def test_any_choice_of_gradients(back_end, algorithm):
    case = Case((2, 2, 9, 11), (4, 3), (3, 3), 2, {"angles": 2, "groups": 2})
    inputs = case.inputs(torch.float64)
    expected = both_passes(case.score_maps, inputs)[1:]
    for needed in list(itertools.product([False, True], repeat=len(inputs)))[1:]:
        leaves = [x.detach().requires_grad_(wanted) for x, wanted in zip(inputs, needed, strict=True)]
        with forced(back_end, algorithm):
            maps = case.fused_maps(*leaves)
            grads = torch.autograd.grad(maps, list(itertools.compress(leaves, needed)), noise_like(maps))
        assert_close(list(grads), list(itertools.compress(expected, needed)))


@pytest.mark.parametrize("tiles", ["cheapest", "sparse_boxes", "sparse_bands"])
@pytest.mark.parametrize("back_end", CPU_BACK_ENDS)
def test_a_frozen_identity_readout_under_either_output(back_end, tiles, examples):
    """As wrappers pass it. Small integers make every sum exact, and many ties within the pooling windows."""

    def results(output, inputs):
        return both_passes(lambda leaves: output([*inputs[:first], *leaves, inputs[-1]]), inputs[first:-1])

    for number in examples(10):
        case, first = random_case(zlib.crc32(f"{back_end} {tiles} {number}".encode()), budget=3e6), number % 2
        integers = number % 3 == 0 and "interpolation" not in case.options
        inputs = with_identity(case, case.inputs(torch.float64, integers=integers))
        with running_on(back_end, tiles, winograd=number % 3 == 1):
            indices = case.fused(*inputs).indices
            maxima = results(lambda x, case=case: case.fused(*x).values, inputs)
            maps = results(lambda x, case=case: case.fused_maps(*x), inputs)
        assert_close(maxima, results(partial(case.scores_at, indices=indices), inputs), msg=str(case))
        assert_close(maps, results(case.score_maps, inputs), msg=str(case))


@pytest.mark.parametrize("back_end", LAYOUTS)
def test_scores_too_many_for_the_cache(back_end):
    case = Case((2, 1, 64, 320), (2,), (3,), 27, {"angles": 8, "expand": False})
    inputs = case.inputs()
    with running_on(back_end):
        assert_close(case.fused_maps(*inputs), case.score_maps(inputs))


@pytest.mark.parametrize("back_end", LAYOUTS)
def test_the_gradient_of_a_mean_over_a_large_map_stays_exact(back_end):
    case = Case((1, 1, 500, 500), (1,), (1,), 1, {"angles": 1, "slopes": [1]})
    images, weight, bias, _ = case.inputs()
    with running_on(back_end):
        mean = case.fused_maps(images, weight, bias.requires_grad_(), torch.eye(1)).mean()
        assert_close(torch.autograd.grad(mean, bias)[0], torch.ones(1), rtol=2e-5, atol=0)


@pytest.mark.parametrize("back_end", LAYOUTS)
def test_a_nan_in_the_gradient_spreads_no_further_with_frozen_weights(back_end):
    case = Case((1, 2, 12, 30), (3,), (3,), 3, {"angles": 1, "expand": False, "slopes": [0.5]})
    images, *frozen = with_identity(case, case.inputs())
    grad = torch.ones(1, 1, 3, 12, 30)
    grad[0, 0, 1, 5, 14] = float("nan")
    with forced(back_end, "winograd"):
        results = both_passes(lambda leaves: case.fused_maps(*leaves, *frozen), [images], grad)
    assert_close(
        results, both_passes(lambda leaves: case.score_maps([*leaves, *frozen]), [images], grad), equal_nan=True
    )


def test_an_empty_batch_has_gradients_of_zero():
    case = Case((0, 1, 6, 6), options={"angles": 3, "expand": False})
    maps, *grads = fused(case, case.inputs())
    assert maps.shape == (0, 3, 2, 6, 6)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("back_end", LAYOUTS)
def test_any_number_of_threads_gives_the_same_bits(back_end, examples):
    def run(count):
        with forced(back_end, ALGORITHMS[seed % len(ALGORITHMS)]), threads(count):
            return fused(case, inputs)

    for seed in examples(12):
        case = random_case(seed)
        case, inputs = (case, case.inputs()) if seed % 2 else straining_case(seed, torch.float32)
        assert_close(run(1), run(3), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("algorithm", ["direct", "row_pairs"])
@pytest.mark.parametrize("back_end", LAYOUTS)
@pytest.mark.parametrize(("batch", "side", "expand"), [(1, 27, False), (3, 40, True), (16, 30, True), (17, 33, False)])
def test_a_quarter_turn_permutes_the_views(batch, side, expand, back_end, algorithm):
    case = Case((batch, 2, side, side), (5, 4), (3, 5), 3, {"angles": 12, "expand": expand})
    images, *parameters = case.inputs()
    images[0, :, :3] = -1e30
    with forced(back_end, algorithm):
        maps, turned = (case.fused_maps(x, *parameters) for x in (images, images.rot90(1, (2, 3))))
    assert torch.equal(turned, maps.roll(-3, 1))


@pytest.mark.parametrize("algorithm", ["direct", "row_pairs"])
@pytest.mark.parametrize("back_end", LAYOUTS)
@pytest.mark.parametrize("identity", [False, True])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("place", ["image", "bias", "gradient"])
def test_what_is_not_finite_spreads_as_in_the_reference(place, value, identity, back_end, algorithm):
    case = Case((3, 1, 14, 20), (4, 3), (3, 3), 3, {"angles": 4, "expand": False})
    inputs = with_identity(case, case.inputs()) if identity else case.inputs()
    grad = noise_like(case.score_maps(inputs))
    {"image": inputs[0][1, 0, 6], "bias": inputs[4], "gradient": grad[1, 0, 0, 6]}[place][2] = value
    with forced(back_end, algorithm):
        results = fused(case, inputs, grad)
    for got, wanted in zip(results, both_passes(case.score_maps, inputs, grad), strict=True):
        assert torch.equal(got.isfinite(), wanted.isfinite())
        assert_close(got[got.isfinite()], wanted[got.isfinite()], rtol=1e-4, atol=1e-4)


def off_zero(inputs):
    """Terms that cancel exactly are rounded like any others, so this moves their sums off zero."""
    return [x * (1 + 1e-15 * noise_like(x, i)) for i, x in enumerate(inputs)]


def direct_rounding(case, inputs, epsilon):
    """That of each score's own terms, and at least that of the biases alone, in a typical head."""
    own = scores_and_rounding(case, off_zero(inputs), 64 * epsilon)[1]
    blank = replace(case, options={**case.options, "fill": 0.0})
    of_biases = scores_and_rounding(blank, off_zero([0 * inputs[0], *inputs[1:]]), 1e30)[1]
    return epsilon * (own + of_biases.mean(2, keepdim=True))


def assert_as_exact_as_direct(case, inputs):
    """Each score is held to the rounding of its own receptive field, within the range that the guard allows."""
    epsilon, tiny = torch.finfo(inputs[0].dtype).eps, torch.finfo(inputs[0].dtype).tiny
    exact = [x.double() for x in inputs]
    rounding = direct_rounding(case, exact, epsilon)
    if not rounding.max() < 1e36 * epsilon:
        return  # sums may overflow
    maps, *grads = fused(case, inputs)
    assert ((maps - case.score_maps(exact)).abs() <= 1024 * rounding + tiny).all(), case
    opened, shut = (
        both_passes(lambda leaves, slack=slack: scores_and_rounding(case, leaves, slack)[0], off_zero(exact))[1:]
        for slack in (8 * epsilon, -8 * epsilon)
    )
    for got, one, other, direct in zip(grads, opened, shut, both_passes(case.score_maps, inputs)[1:], strict=True):
        allowed = 512 * epsilon * one.abs().max() + 4 * (one - other).abs().max() + 4 * (one - direct).abs().max()
        assert not (got - one).abs().max() > allowed + tiny, case
        assert got.isfinite().all() or not direct.isfinite().all(), case


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("back_end", CPU_BACK_ENDS)
def test_straining_inputs(back_end, dtype, examples):
    for number in examples(15 if dtype is torch.float32 else 4):
        with forced(back_end, "winograd" if number % 4 == 0 else "row_pairs"):
            seed = zlib.crc32(f"{back_end} {dtype} {number}".encode())
            assert_as_exact_as_direct(*straining_case(seed, dtype, pooled=number % 3 == 0))


@pytest.mark.parametrize("marker", [-9999.0, -(2.0**31), -1e30])
@pytest.mark.parametrize("back_end", LAYOUTS)
def test_sparse_counts_beside_a_strip_of_markers(back_end, marker):
    case = Case((3, 1, 30, 30), (8, 8), (5, 3), 4, {"angles": 4, "expand": True, "fill": 0.0, "strides": (1, 1)})
    images, first, *rest = case.inputs()
    images = (images > 2.2) * 2.0
    images[1, ..., :6] = marker
    with forced(back_end, "winograd"):
        assert_as_exact_as_direct(case, [images, first.abs(), *rest])


def multiplications(case, inputs):
    options = parse_options(len(case.kernels), **case.options)
    plan, maps = checked_plan(inputs, options, dense=True), torch.empty(maps_shape(inputs, options))
    return cpu.runner(maps).forward(plan, len(maps), cpu.addresses(inputs), maps.data_ptr(), 0)


@pytest.mark.parametrize("back_end", LAYOUTS)
def test_only_the_tiles_that_need_it_are_computed_again(back_end):
    case = Case((64, 4, 24, 24), (8, 8), (5, 5), 2, {"angles": 8, "expand": False})
    inputs = case.inputs()
    with forced(back_end, "direct"):
        direct = multiplications(case, inputs)
    with forced(back_end, "winograd"):
        ordinary = multiplications(case, inputs)
        inputs[0][5, :, 12, 12] = -1e9
        marked = multiplications(case, inputs)
    assert ordinary < 0.5 * direct
    assert ordinary < marked < ordinary + 0.3 * direct


@pytest.mark.parametrize("backward", [False, True])
def test_ctrl_c_stops_either_pass(backward):
    case = Case((1, 1, 1000, 1000), (16,) * 4, (63,) * 4, 1, {"angles": 4, "expand": False})  # hours of work
    inputs, options = case.inputs(), parse_options(4, **case.options)
    plan, grad = checked_plan(inputs, options, dense=True), torch.ones(maps_shape(inputs, options))
    with pytest.raises(KeyboardInterrupt), ctrl_c():
        if backward:
            cpu.backward(plan, grad, None, inputs, [True] * len(inputs), options)
        else:
            case.fused_maps(*inputs)
