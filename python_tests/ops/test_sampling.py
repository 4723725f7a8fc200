"""Bilinear views, reflection and fills by channel."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cases import BACK_ENDS, Case, assert_matches_reference, running_on, threads
from sampling_cases import ANGLES, SIZES, each_target, noise, rotate_by_grid
from torch.testing import assert_close

import rotsym_ext as rs
from rotsym_ext.ops import reference

FILLS = [-1.5, (0.5, -2.0, 3.0), "edge", "reflect"]
BOTH = (rs.rotate, reference.rotate)


@settings(max_examples=100)
@given(SIZES, ANGLES, st.integers(1, 6), st.booleans(), st.booleans(), st.sampled_from(FILLS))
def test_bilinear_views_and_their_gradient_are_grid_samples(device, size, angles, batch, flip, expand, fill):
    images = noise(batch, 3, *size, dtype=torch.float64).requires_grad_()
    for rotate in BOTH:
        got = rotate(images.to(device), angles, flip=flip, expand=expand, fill=fill, interpolation="bilinear").cpu()
        expected = rotate_by_grid(images, angles, flip, got.shape[3:], fill)
        assert_close(got, expected, atol=1e-9, rtol=0)
        grad = noise(*got.shape, dtype=torch.float64)
        assert_close(*[torch.autograd.grad(views, images, grad) for views in (got, expected)], atol=1e-8, rtol=0)


@settings(max_examples=40)
@given(SIZES, st.sampled_from([4, 8, 28]), st.sampled_from(FILLS), st.sampled_from([torch.float32, torch.float64]))
def test_turning_or_mirroring_the_input_only_permutes_bilinear_views(device, size, count, fill, dtype):
    images = noise(2, 3, *size, dtype=dtype).to(device)
    for rotate in BOTH:
        views, turned, mirrored = (
            rotate(x, count, flip=True, fill=fill, interpolation="bilinear")
            for x in (images, images.rot90(1, (2, 3)), images.flip(3))
        )
        assert torch.equal(turned[:, :count], views[:, :count].roll(-count // 4, 1))
        assert torch.equal(turned[:, count:], views[:, count:].roll(count // 4, 1))
        assert torch.equal(mirrored, views.roll(count, 1))


@pytest.mark.parametrize("rotate", BOTH)
@pytest.mark.parametrize("fill", [math.nan, "reflect"])
def test_quarter_turns_copy_even_nan_and_infinity(device, rotate, fill):
    images = noise(1, 2, 6, 10).to(device)
    images[0, 0, 2, 3], images[0, 0, 4, 4], images[0, 1, 0, 0] = math.nan, math.inf, -math.inf
    views = rotate(images, 4, expand=False, fill=fill, interpolation="bilinear")
    for q in range(4):
        inner = views[:, q, :, :, 2:8] if q % 2 else views[:, q, :, 2:8]
        assert_close(inner, images.rot90(q, (2, 3)), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("rotate", BOTH)
def test_a_tap_of_weight_zero_spreads_nothing(device, rotate):
    images = torch.ones(1, 1, 4, 5, device=device)  # the view at 0° falls between rows, and on the columns
    images[0, 0, 1, 1], images[0, 0, 2, 3] = math.nan, math.inf
    view = rotate(images, [0, 90], expand=False, fill="edge", interpolation="bilinear")[0, 0, 0]
    assert view.isnan().nonzero().tolist() == [[1, 1], [2, 1]]
    assert view.isposinf().nonzero().tolist() == [[2, 3], [3, 3]]


@pytest.mark.parametrize("rotate", BOTH)
@pytest.mark.parametrize("value", [0.1, 29999.7, -3e38, -math.inf])
def test_a_constant_image_stays_constant(device, rotate, value):
    images = torch.full((1, 2, 9, 14), value, device=device)
    for fill in ("edge", "reflect", value):
        assert (rotate(images, 7, fill=fill, interpolation="bilinear") == images.max()).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_blends_in_float32(device, dtype):
    images = noise(1, 1, 300, 300).to(device, dtype)
    got, expected = (rs.rotate(x, [31.0], interpolation="bilinear") for x in (images, images.float()))
    assert torch.equal(got, expected.to(dtype))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("fill", FILLS, ids=str)
@pytest.mark.parametrize("shape", [(7, 3, 70, 90), (6, 3, 150, 190), (1, 3, 270, 330), (1, 3, 2, 300)], ids=str)
def test_large_and_thin_images_follow_the_reference(device, shape, fill, interpolation):
    images = noise(*shape).to(device).requires_grad_()
    expected = reference.rotate(images, [90, 217], fill=fill, interpolation=interpolation)
    grad = noise(*expected.shape).to(device)
    wanted = torch.autograd.grad(expected, images, grad)
    for _ in each_target():
        got = rs.rotate(images, [90, 217], fill=fill, interpolation=interpolation)
        assert_close(got, expected)
        assert_close(torch.autograd.grad(got, images, grad), wanted, atol=2e-3, rtol=1e-4)  # edges sum thousands


def test_the_gradient_does_not_depend_on_the_threads():
    images, grads = noise(1, 3, 150, 170).requires_grad_(), []
    views = rs.rotate(images, 5, fill="reflect", interpolation="bilinear")
    for count in (1, 2, 5):
        with threads(count):
            grads += torch.autograd.grad(views, images, views.detach(), retain_graph=True)
    assert all(torch.equal(grad, grads[0]) for grad in grads)


def test_derivatives_of_every_kind():
    images = noise(1, 3, 3, 4, dtype=torch.float64).round().requires_grad_()  # with equal neighbours

    def function(x):
        return rs.rotate(x, [30, 270], fill=FILLS[1], interpolation="bilinear").square()

    assert torch.autograd.gradcheck(function, images, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, images, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("fill", FILLS, ids=str)
@pytest.mark.parametrize("shape", [(17, 3, 14, 17), (1, 3, 2, 140)], ids=["backgrounds", "blank tiles"])
def test_the_fused_op_sees_the_rim_of_a_bilinear_view(back_end, shape, fill):
    case = Case(shape, (2,), (1,), options={"angles": [20, 90], "fill": fill, "interpolation": "bilinear"})
    with running_on(back_end) as device:
        inputs = case.inputs(torch.float64, device)
        assert_matches_reference(case, inputs)
        assert_close(case.fused_maps(*inputs), case.score_maps(inputs))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("fill", ["edge", "reflect"])
@pytest.mark.parametrize("batch", [2, 16])
def test_the_fused_op_takes_the_first_place_of_a_constant_image(back_end, batch, fill):
    options = {"angles": [33, 0, 200], "bound": 2, "fill": fill, "interpolation": "bilinear"}
    case = Case((batch, 2, 13, 16), options=options)
    with running_on(back_end) as device:
        images, *parameters = case.inputs(device=device)
        indices = case.fused(images.fill_(29999.7), *parameters).indices
    assert indices.flatten(0, 1).unique(dim=0).tolist() == [[0, 2, 2]]
