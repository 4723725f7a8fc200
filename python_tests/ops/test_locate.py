"""From indices back to the image."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from op_cases import Case, random_case
from torch.testing import assert_close

import rotsym_ext as rs


@given(
    x=st.integers(0, 16),
    y=st.integers(0, 10),
    angle=st.floats(-360, 360),
    flip=st.booleans(),
    expand=st.booleans(),
    view=st.integers(0, 1),
)
def test_a_location_rounds_to_the_pixel_that_was_read(x, y, angle, flip, expand, view):
    image = torch.zeros(1, 1, 11, 17)
    image[..., y, x] = 1
    view *= flip
    options = {"angles": [angle], "flip": flip, "expand": expand}
    places = rs.rotate(image, **options)[0, view, 0].nonzero()
    found = rs.locate(torch.nn.functional.pad(places, (1, 0), value=view), (11, 17), [3, 5], **options)
    assert ((found.x - x).abs() <= 0.5).all()
    assert ((found.y - y).abs() <= 0.5).all()
    assert found.mirrored.tolist() == [view == 1] * len(places)
    assert_close(found.angle, torch.full((len(places),), angle))


@pytest.mark.parametrize("quarters", range(4))
def test_a_pattern_is_found_with_its_angle(device, quarters):
    pattern = torch.tensor([[3.0, 1.0], [-1.0, -3.0]], device=device) + torch.tensor([[0, 1], [0, 0]], device=device)
    image = torch.zeros(1, 1, 12, 16, device=device)
    image[0, 0, 4:6, 10:12] = pattern.rot90(-quarters)
    weights, biases = [pattern[None, None], image.new_ones(1, 1, 1, 1)], [image.new_zeros(1)] * 2
    options = {"angles": 4, "expand": False, "strides": (1, 2)}
    indices = rs.rotate_conv_max(image, weights, biases, image.new_ones(1, 1), **options).indices
    found = rs.locate(indices, (12, 16), [2, 1], **options)
    assert [field.item() for field in found] == [10.5, 4.5, 90 * quarters, False]


@given(
    layers=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 2), st.booleans()), min_size=1, max_size=2),
    angle=st.floats(-360, 360),
)
def test_a_location_is_the_centre_of_the_receptive_field(layers, angle):
    """Means of the pixels' own coordinates give that centre."""
    sizes, strides, pooled = zip(*layers, strict=True)
    coordinates = torch.stack(torch.meshgrid(*[torch.arange(81.0).double()] * 2, indexing="xy"))[None]
    weights = [torch.eye(2).double()[..., None, None].expand(2, 2, size, size) / size**2 for size in sizes]
    options = {"angles": [angle], "strides": strides, "pools": ["avg" if pool else None for pool in pooled]}
    network = weights, [torch.zeros(2).double()] * len(sizes), torch.eye(2).double()
    maps = rs.score_maps(coordinates, *network, interpolation="bilinear", **options)[0, 0]
    row, column = maps.shape[1] // 2, maps.shape[2] // 2 - 1
    found = rs.locate(torch.tensor([0, row, column]), (81, 81), sizes, **options)
    assert_close(torch.stack([found.x, found.y]), maps[:, row, column].float())


def test_indices_index_the_score_maps(device, examples):
    for seed in examples(5):
        case = random_case(seed)
        inputs = case.inputs(torch.float64, device)
        values, indices = case.fused(*inputs)
        assert_close(case.scores_at(inputs, indices), values)


def test_options_that_do_not_fit_the_indices():
    case = Case(options={"per_view": True})
    with pytest.raises(ValueError, match="view 7, but angles and flip give only 4"):
        rs.locate(case.fused(*case.inputs()).indices, (12, 12), [3, 3], angles=4)
