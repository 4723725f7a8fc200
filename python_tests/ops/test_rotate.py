"""Which pixel each view reads."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import rotsym_ext as rs
from rotsym_ext.ops import reference


def by_the_formula(image, angle, side, fill):
    """The documented sampling rule in floating point, pixel by pixel."""
    quarters, rest = divmod(angle % 360, 90)
    turned = image.rot90(int(quarters)).tolist()
    h, w = len(turned), len(turned[0])
    cos, sin = math.cos(math.radians(rest)), math.sin(math.radians(rest))

    def pixel(y, x):
        i = math.ceil(cos * y + sin * x + (h - 1) / 2 - 0.5 - 1e-9)
        j = math.ceil(-sin * y + cos * x + (w - 1) / 2 - 0.5 - 1e-9)
        if fill == "edge":
            i, j = min(max(i, 0), h - 1), min(max(j, 0), w - 1)
        return turned[i][j] if 0 <= i < h and 0 <= j < w else fill

    return [[pixel(r - (side[0] - 1) / 2, c - (side[1] - 1) / 2) for c in range(side[1])] for r in range(side[0])]


def ramp(height, width, device="cpu"):
    return torch.arange(1.0, height * width + 1, device=device).reshape(1, 1, height, width)


@settings(max_examples=150)
@given(
    size=st.tuples(st.integers(1, 14), st.integers(1, 14)),
    angle=st.sampled_from(range(-360, 720, 15)) | st.floats(-720, 720).map(lambda a: round(a, 3)),
    expand=st.booleans(),
    fill=st.sampled_from([0.0, -1.5, "edge"]),
)
def test_views_follow_the_formula(device, size, angle, expand, fill):
    image = ramp(*size, device)
    for rotate in (rs.rotate, reference.rotate):
        views = rotate(image, [angle], flip=True, expand=expand, fill=fill)[0, :, 0]
        expected = [by_the_formula(x[0, 0], angle, views.shape[1:], fill) for x in (image, image.flip(3))]
        assert views.tolist() == expected


def test_worked_examples(device):
    square = [[0, 0, 3, 0, 0], [0, 2, 3, 6, 0], [1, 1, 5, 9, 9], [0, 4, 7, 8, 0], [0, 0, 7, 0, 0]]
    oblong = [[0, 0, 0, 0, 0], [0, 0, 3, 3, 0], [0, 1, 2, 6, 0], [0, 1, 4, 0, 0], [0, 0, 0, 0, 0]]
    assert rs.rotate(ramp(3, 3, device))[0, 1, 0].tolist() == square
    assert rs.rotate(ramp(2, 3, device))[0, 1, 0].tolist() == oblong


@pytest.mark.parametrize(
    ("options", "canvas"),
    [({}, (10, 10)), ({"expand": False}, (8, 8)), ({"expand": False, "angles": [0, -180]}, (6, 8))],
)
def test_canvas_size(options, canvas):
    assert rs.rotate(ramp(6, 8), **options).shape[3:] == canvas


@pytest.mark.parametrize("side", [12, 13])
def test_quarter_turns_are_rot90(device, side):
    image = ramp(side, side, device)
    assert torch.equal(rs.rotate(image, 4, expand=False)[0], torch.cat([image.rot90(q, (2, 3)) for q in range(4)]))


@pytest.mark.parametrize("size", [(32, 32), (6, 8), (7, 10)])
def test_a_quarter_turn_permutes_the_views(device, size):
    image = ramp(*size, device)
    assert torch.equal(rs.rotate(image.rot90(1, (2, 3)), 24), rs.rotate(image, 24).roll(-6, 1))


def test_expanding_crops_nothing(device):
    image = torch.zeros(1, 4, 6, 8, device=device)
    for corner in range(4):
        rows, cols = (slice(0, 2), slice(4, 6))[corner % 2], (slice(0, 2), slice(6, 8))[corner // 2]
        image[0, corner, rows, cols] = 1
    assert (rs.rotate(image, 360).sum((3, 4)) >= 2).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_reads_the_same_pixels(device, dtype):
    image = torch.randint(256, (1, 1, 1024, 1024), generator=torch.Generator().manual_seed(0)).to(device)
    assert torch.equal(rs.rotate(image.to(dtype), [31.0]).float(), rs.rotate(image.float(), [31.0]))


@pytest.mark.parametrize("fill", [2.0, "edge"])
@pytest.mark.parametrize("shape", [(7, 3, 70, 90), (1, 2, 150, 530)], ids=["many planes", "tiles"])
def test_large_views_and_their_gradient(device, shape, fill):
    images = torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    got, expected = rs.rotate(images, 3, fill=fill), reference.rotate(images, 3, fill=fill)
    assert torch.equal(got, expected)
    grad = expected.detach().mul(8).round()
    assert_close(torch.autograd.grad(got, images, grad), torch.autograd.grad(expected, images, grad))


def test_derivatives_of_every_kind():
    images = torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=True)

    def function(x):
        return rs.rotate(x, [30, 200], fill=1.0).square()

    assert torch.autograd.gradcheck(function, images, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, images, check_fwd_over_rev=True)
