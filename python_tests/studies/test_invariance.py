"""`measure_invariance`, on functions whose symmetry is known."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import rotsym_ext as rs


def smooth_images(count=4, height=32, width=32):
    coarse = torch.rand(count, 2, 5, 5, generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(coarse, (height, width), mode="bicubic")


def errors(report):
    return dict(zip(report.angles, report.errors, strict=True))


@given(height=st.integers(3, 20), width=st.integers(3, 20), dense=st.booleans())
def test_quarter_turns_and_mirrors_are_measured_exactly(height, width, dense):
    symmetric = torch.sin if dense else lambda images: images.amax((2, 3))
    report = rs.measure_invariance(symmetric, smooth_images(2, height, width), dense, angles=4)
    assert max(movement.largest for movement in [*report.rotations, report.mirror]) < 1e-6


def test_the_error_of_a_vector_that_turns_with_the_image_is_its_chord():
    ramp = torch.arange(33.0) - 16
    window = (-(ramp[:, None] ** 2 + ramp**2) / 40).exp()

    def moment(images):
        return torch.stack([(images[:, 0] * window * axis).sum((1, 2)) for axis in (ramp, ramp[:, None])], 1)

    report = rs.measure_invariance(moment, smooth_images(1, 33, 33), angles=12)
    assert report.errors == pytest.approx([2 * math.sin(math.radians(angle) / 2) for angle in report.angles], abs=0.01)
    assert report.between_images is None


def test_a_map_is_compared_with_its_turned_self_at_any_resolution():
    images = smooth_images(3, 64, 64)
    equivariant = errors(rs.measure_invariance(nn.AvgPool2d(2), images, dense=True, angles=8))
    directed = errors(rs.measure_invariance(lambda x: x[:, 0] - x[:, 0].roll(1, 2), images, dense=True, angles=8))
    assert equivariant[90] < 1e-6
    assert equivariant[45] < 0.02
    assert min(directed[45], directed[90]) > 0.5


def test_a_disc_keeps_the_corners_from_counting():
    images = torch.ones(1, 1, 40, 40)
    images[..., :4, :4] = 9
    whole, faded = (rs.measure_invariance(lambda x: x.amax((2, 3)), images, angles=8, disc=d) for d in (False, True))
    assert errors(whole)[45] > 0.5
    assert errors(faded)[45] < 0.01


def test_the_distance_between_images_is_that_of_every_pair():
    images = smooth_images(6)
    outputs = images.mean((2, 3))
    expected = (torch.pdist(outputs).square().mean() / outputs.square().sum(1).mean()).sqrt()
    assert rs.measure_invariance(lambda x: x.mean((2, 3)), images, angles=1).between_images == pytest.approx(expected)


def test_the_module_is_measured_in_eval_mode_and_left_as_it_was():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm2d(2), nn.Dropout(), nn.BatchNorm2d(2).eval())
    images, state = smooth_images() - 0.5, copy.deepcopy(model.state_dict())
    assert max(rs.measure_invariance(model, images, dense=True, angles=4).errors) < 1e-6
    assert [part.training for part in model] == [True, True, True, False]
    assert_close((model.state_dict(), images), (state, smooth_images() - 0.5))


@pytest.mark.parametrize("pack", [lambda y: (y, y + 1), lambda y: {"loss": y.sum(), "none": None, "logits": y}])
def test_the_first_tensor_of_several_is_measured(pack):
    def corner(images):
        return images[:, :, 0, 0]

    found, expected = (rs.measure_invariance(f, smooth_images(), angles=4) for f in (lambda x: pack(corner(x)), corner))
    assert found == expected
    assert found.rotations[1].relabelled > 0


def test_the_summary_and_the_plot(tmp_path):
    report = rs.measure_invariance(lambda x: x[:, 0, 3, 3], smooth_images().half(), angles=8)
    assert [line[:30].strip() for line in repr(report).splitlines()[1:]] == [
        *("quarter turns", "other angles", "mirror", "between different images")
    ]
    figure = report.plot(tmp_path / "error.svg")
    assert list(figure.axes[0].lines[0].get_ydata()) == report.errors
    assert b"<svg" in (tmp_path / "error.svg").read_bytes()
    with pytest.raises(ValueError, match="must end in"):
        report.plot(tmp_path / "error.docx")


@pytest.mark.parametrize(
    ("module", "images", "dense", "message"),
    [
        (torch.sin, smooth_images(), False, "is a map.*dense=True"),
        (lambda x: x.mean((2, 3)), smooth_images(), True, r"must be a map.*got \(4, 2\)"),
        (lambda x: x.mean((0, 2, 3)), smooth_images(), False, "a row for each of 4 images"),
        (lambda x: x.flatten(1)[:, : x.shape[2]], smooth_images(2, 8, 9), False, r"shape \(2, 9\).*\(2, 8\)"),
        (lambda x: "cat", smooth_images(), False, "must return a tensor.*got str"),
        (torch.sin, smooth_images()[0], True, r"\(N, C, H, W\)"),
        (torch.sin, smooth_images()[:0], True, "no image"),
        (torch.sin, smooth_images().byte(), True, "floating point"),
        (torch.sin, smooth_images().numpy(), True, "must be a tensor"),
    ],
)
def test_bad_input(module, images, dense, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rs.measure_invariance(module, images, dense, angles=4)
