import copy
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from wrapper_cases import block, pictures, plain, ready

import rotsym_ext as rs
from rotsym_ext.nn import RotateConvMax


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_forward_is_the_op_with_the_layers_weights(device):
    options = {"angles": [0, 30], "flip": True, "fill": "edge", "bound": 1, "strides": [1, 2], "groups": 2}
    layer = RotateConvMax(3, [4, 5], [3, 2], heads=3, per_view=True, generator=seeded(), device=device, **options)
    images = torch.rand(2, 3, 9, 12, generator=seeded()).to(device)
    expected = rs.rotate_conv_max(
        images, list(layer.weights), list(layer.biases), layer.readout, per_view=True, **options
    )
    assert layer(images).shape == (2, 4, 6)
    assert torch.equal(layer(images), expected.values)
    assert torch.equal(layer.max(images)[1], expected.indices)


def test_score_maps_hold_the_maximum_at_the_indices(device):
    layer = RotateConvMax(1, [3, 3], 3, heads=2, groups=2, bound=2, bias=True, generator=seeded(), device=device)
    layer.offset.data += torch.arange(4, device=device)
    images = torch.rand(3, 1, 10, 10, generator=seeded()).to(device)
    values, indices = layer.max(images)
    maps = layer.score_maps(images)
    torch.testing.assert_close(maps[..., 2:-2, 2:-2].amax((1, 3, 4)), values)
    view, row, column = indices[1, 3]
    torch.testing.assert_close(maps[1, view, 3, row, column], values[1, 3])


def test_locate_finds_a_planted_pair_and_its_angle(device):
    layer = RotateConvMax(1, 1, 3, angles=4, device=device)
    with torch.no_grad():
        layer.weights[0].copy_(torch.tensor([[0, 1, 0], [0, 2, 0], [0, 0, 0]]))
        layer.biases[0].zero_()
        layer.readout.fill_(1)
    images = torch.zeros(1, 1, 12, 16, device=device)
    images[0, 0, 3, 10:12] = torch.tensor([2, 1])  # the dimmer pixel is on the right, so on top after 90°
    found = layer.locate(layer.max(images)[1], images.shape[-2:])
    assert [float(part) for part in found] == pytest.approx([10, 3, 90, 0], abs=1e-4)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(1, 3),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=8),
    st.integers(1, 3),
    st.floats(0, 1),
    st.integers(0, 1000),
)
def test_every_unit_starts_active_on_any_plain_grey(in_channels, layers, groups, grey, seed):
    layer = RotateConvMax(in_channels, *zip(*layers, strict=True), groups=groups, generator=seeded(seed))
    maps = torch.full((1, in_channels, 33, 33), grey)
    for depth, (weight, bias) in enumerate(zip(layer.weights, layer.biases, strict=True)):
        maps = nn.functional.conv2d(maps, weight, bias, groups=groups if depth else 1).relu()
        assert maps.min() > 0.05


def test_the_signal_neither_dies_nor_explodes_in_a_deep_stack():
    layer = RotateConvMax(1, 4, [3] * 200, angles=1, expand=False, generator=seeded())
    values = layer(torch.rand(16, 1, 8, 8, generator=seeded()))
    assert 1e-2 < values.std() < 1e2


def test_one_seed_gives_one_model_in_every_dtype_and_spares_the_global_generator():
    state = torch.get_rng_state()
    single, double = (RotateConvMax(1, 3, [3, 3], generator=seeded(), dtype=d) for d in (torch.float32, torch.float64))
    assert all(torch.equal(a.double(), b) for a, b in zip(single.parameters(), double.parameters(), strict=True))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0, 2, 3), {}, "in_channels"),
        ((1, [2, 2], [3]), {}, "kernel_sizes must have one entry for each of the 2 layers"),
        ((1, [], []), {}, "number of layers"),
        ((1, [2.5], [3]), {}, "channels must be a whole number"),
        ((1, 2, 3, 0), {}, "heads"),
        ((1, 2, 3), {"bound": -1}, "bound"),
        ((1, 2, 3), {"angles": 0}, "angles"),
        ((1, 2, 3), {"angles": [0, float("nan")]}, "angles must be finite"),
        ((1, 2, 3), {"fill": "white"}, "fill must be a number"),
        ((1, 2, 3), {"strides": [0]}, "strides"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RotateConvMax(*arguments, **options)


def test_a_checkpoint_holds_only_weights_and_loads_in_a_new_process(tmp_path):
    layer = RotateConvMax(1, [2, 2], 3, angles=64, generator=seeded())
    images = torch.rand(2, 1, 16, 16, generator=seeded())
    keys, size = list(layer.state_dict()), len(pickle.dumps(layer))
    values = layer(images)
    assert sorted(keys) == ["biases.0", "biases.1", "readout", "weights.0", "weights.1"]
    assert list(layer.eval().state_dict()) == keys
    assert len(pickle.dumps(layer)) == size  # nothing grows with the angles or the images seen
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert torch.equal(twin(images), values)
    torch.save((layer.state_dict(), images, values.detach()), tmp_path / "saved.pt")
    script = (
        "import sys, torch, rotsym_ext as rs; state, images, values = torch.load(sys.argv[1]);"
        "layer = rs.nn.RotateConvMax(1, [2, 2], 3, angles=64); layer.load_state_dict(state);"
        "assert torch.equal(layer(images), values)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved.pt"], check=True)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("readout", [[], [nn.Conv2d(5, 2, 1)], [nn.Conv2d(5, 2, 1, bias=False)]])
def test_from_sequential_computes_what_the_stack_does(device, readout):
    relu = nn.ReLU(inplace=True)
    block = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1, bias=False), relu)
    stack = nn.Sequential(block, nn.Identity(), nn.Conv2d(4, 5, 4, padding="same"), relu, *readout)
    stack = copy.deepcopy(stack).to(device, torch.float64)
    images = torch.rand(2, 3, 11, 11, generator=seeded()).to(device, torch.float64)
    layer = RotateConvMax.from_sequential(stack, angles=4, expand=False)
    expected = torch.stack([stack(images.rot90(turns, (2, 3))) for turns in range(4)]).amax((0, 3, 4))
    torch.testing.assert_close(layer(images), expected)
    expected.sum().backward()
    layer(images).sum().backward()
    torch.testing.assert_close(layer.weights[0].grad, stack[0][0].weight.grad)
    assert layer.biases[0].grad is None
    assert layer.weights[0].data_ptr() != stack[0][0].weight.data_ptr()


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 5), nn.Conv2d(4, 2, 3)

    def forward(self, images):
        return self.second(nn.functional.max_pool2d(self.first(images), 2).relu())


@pytest.mark.parametrize(
    "stack",
    [
        nn.Sequential(block(3, 4), nn.Dropout(), block(4, 5), nn.AdaptiveMaxPool2d(1), nn.Flatten()),
        nn.Sequential(nn.Conv2d(3, 2, 1), nn.LeakyReLU(0.1), nn.AvgPool2d(2), nn.Conv2d(2, 2, 3, padding=1)),
        nn.Sequential(block(3, 4), nn.Conv2d(4, 2, 1, bias=False), nn.BatchNorm2d(2)),
        Functional(),
    ],
)
def test_from_sequential_takes_whatever_the_wrappers_fuse(stack):
    stack, images = ready(stack), pictures(2, 3, 14, 14)
    views = {"angles": 6, "expand": False, "fill": "reflect", "interpolation": "bilinear"}
    expected = plain(rs.nn.Invariant(stack, reduce="max", **views), stack, images)
    found = RotateConvMax.from_sequential(stack, **views)(images)
    torch.testing.assert_close(found, expected.reshape(*found.shape, -1).amax(2))


class Scaled(nn.Conv2d):
    def forward(self, images):
        return 2 * super().forward(images)


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        ([nn.MaxPool2d(3)], "module 2, MaxPool2d.*2×2"),
        ([nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)], "module 3, BatchNorm2d.*training mode"),
        ([nn.Sequential(nn.Conv2d(2, 2, 1), nn.GELU())], "module 2.1, GELU"),
        ([Scaled(2, 2, 1), nn.ReLU()], "module 2, Scaled"),
        ([nn.Conv2d(2, 2, 3, stride=2), nn.ReLU()], "module 2, Conv2d.*must pad"),
        ([nn.Conv2d(2, 2, 2, padding=1), nn.ReLU()], "must pad"),
        ([nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), nn.ReLU()], "with zeros"),
        ([nn.Conv2d(2, 2, 3, padding="same", dilation=2), nn.ReLU()], "dilation"),
        ([nn.Conv2d(2, 2, (1, 3), padding="same"), nn.ReLU()], "square"),
        ([nn.Conv2d(3, 2, 1), nn.ReLU()], "gives 2 channels"),
        ([nn.BatchNorm2d(2).eval()], "module 2, .*straight after a convolution"),
        ([nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(2, 2)], "module 4, Linear"),
    ],
)
def test_from_sequential_names_what_it_cannot_take(tail, message):
    with pytest.raises(ValueError, match=message):
        RotateConvMax.from_sequential(nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), *tail))
