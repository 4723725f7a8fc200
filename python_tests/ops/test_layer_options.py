"""Slopes and pooling in the CPU kernels, against the reference."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from op_cases import BACKWARD_TILES, CPU_BACK_ENDS, Case, assert_matches_reference, multiplications, running_on
from torch.testing import assert_close

from rotsym_ext.ops.checks import last_map_size
from rotsym_ext.ops.options import parse_options

layouts = pytest.mark.parametrize("cpu", CPU_BACK_ENDS[:2])
LAYER = st.tuples(
    st.sampled_from([1, 3, 8, 19]),
    st.integers(1, 8),
    st.sampled_from([1, 1, 1, 2, 3]),
    st.sampled_from([0, 0, 0.25, 1]),
    st.sampled_from([None, "max", "max", "avg"]),
)


@st.composite
def cases(draw):
    channels, kernels, strides, slopes, pools = zip(*draw(st.lists(LAYER, min_size=1, max_size=3)), strict=True)
    shape = draw(st.tuples(st.sampled_from([1, 3, 16]), st.integers(1, 2), st.integers(2, 70), st.integers(2, 40)))
    options = {"angles": draw(st.sampled_from([[0.0], [30.0, 90.0]])), "expand": draw(st.booleans())}
    options |= {"fill": draw(st.sampled_from([0.0, 1.0])), "strides": strides, "slopes": slopes, "pools": pools}
    side = min(last_map_size(*shape[2:], parse_options(len(pools), **options)))
    assume(side > 0)
    options |= {"bound": draw(st.integers(0, min(2, (side - 1) // 2))), "per_view": draw(st.booleans())}
    return Case(shape, channels, kernels, draw(st.sampled_from([1, 40])), options, draw(st.integers(0, 99)))


@layouts
@settings(max_examples=80)
@given(case=cases(), tiles=st.sampled_from(BACKWARD_TILES), winograd=st.booleans(), integers=st.booleans())
def test_any_chain_of_layers(cpu, case, tiles, winograd, integers):
    """Integers tie in most windows, and each gradient must then go to the first place."""
    with running_on(cpu, tiles, winograd):
        assert_matches_reference(case, case.inputs(torch.float64, integers=integers), exact_indices=integers)


@layouts
@pytest.mark.parametrize("tiles", BACKWARD_TILES[1:])
@pytest.mark.parametrize("pools", [("max", None, None), (None, "avg", "max"), ("max", "max", "avg")])
def test_on_flat_ground_the_gradient_goes_to_the_first_of_each_window(cpu, tiles, pools):
    options = {"angles": 4, "expand": False, "per_view": True, "pools": pools, "slopes": (0.1, 0, 1)}
    case = Case((2, 2, 48, 48), (6, 6, 6), (3, 3, 3), 30, options)
    images, *parameters = case.inputs()
    blocks = images[..., :2, :2].repeat_interleave(24, 2).repeat_interleave(24, 3)
    with running_on(cpu, tiles, winograd=True):
        assert_matches_reference(case, [blocks, *parameters])


@layouts
@pytest.mark.parametrize("tiles", ["by_winner", "dense_boxes", "sparse_boxes"])
@pytest.mark.parametrize("slope", [0, 0.5, 1])
@pytest.mark.parametrize("pool", [None, "max", "avg"])
def test_non_finite_values_pass_a_layer_as_in_torch(cpu, tiles, slope, pool):
    """Each image is one window, and together they hold every arrangement of five values."""
    values = torch.tensor([float("nan"), -float("inf"), -1.0, 2.0, float("inf")])
    images = torch.cartesian_prod(*[values] * 4).reshape(-1, 1, 2, 2).requires_grad_()
    case = Case(options={"angles": 1, "expand": False, "slopes": [slope], "pools": [pool]})
    inputs = [images, torch.ones(1, 1, 1, 1), torch.zeros(1), torch.ones(1, 1)]
    with running_on(cpu, tiles):
        got, expected = case.fused(*inputs), case.plain(*inputs)
        assert_close(got, expected, equal_nan=True)
        assert_close(*(torch.autograd.grad(x.values.sum(), images) for x in (got, expected)))


@layouts
def test_pooled_layers_keep_winograd_and_the_background(cpu):
    def share(**views):
        options = {"angles": [45.0], "pools": ("max", "avg"), "slopes": (0.1, 0), **views}
        case = Case((16, 16, 48, 48), (16, 16), (3, 3), 2, options)
        return multiplications(case, case.inputs()) / (16 * 16 * 16 * 9 * (48 * 48 + 24 * 24))

    with running_on(cpu, winograd=True):
        assert share(expand=False, fill="edge") < 0.5
        assert share(fill=0.5) < 0.8 * share(fill="edge")
