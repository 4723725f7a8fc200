"""The baselines compute what the layer and the wrappers do, under every option."""

import random

import pytest
import torch
from torch import nn

import rotsym_ext as rs
from rotsym_ext.benchmarking.contenders import gradient_difference, make_step, output_difference
from rotsym_ext.benchmarking.plain_modules import plain_copy
from rotsym_ext.benchmarking.workload import Workload
from rotsym_ext.nn.chunks.randomness import seeded


def random_views(rng, channels):
    return {
        "angles": rng.choice([1, 2, 4, 3, 8, (10.0, 200.0)]),
        "flip": rng.random() < 0.3,
        "expand": rng.random() < 0.5,
        "fill": rng.choice([0.0, 0.5, "edge", "reflect", tuple(rng.random() for _ in range(channels))]),
        "interpolation": rng.choice(["nearest", "bilinear"]),
    }


def random_shape(rng):
    side = rng.randint(12, 17)
    return rng.randint(1, 3), rng.randint(1, 3), side, rng.choice([side, rng.randint(12, 17)])


def check_twins(module, images):
    module, images = module.double(), images.detach().double()
    expected = make_step(module, images, list(module.parameters()))()
    for channels_last in (False, True):
        twin = plain_copy(module, channels_last)
        assert output_difference(make_step(twin, images)().outputs, expected.outputs) < 1e-6
        found = make_step(twin, images, list(twin.parameters()))()
        assert output_difference(found.outputs, expected.outputs) < 1e-6
        assert gradient_difference(found.gradients, expected.gradients) < 1e-6


def test_a_plain_layer_has_the_values_and_gradients_of_the_op(examples):
    for seed in examples(40):
        rng = random.Random(seed)
        shape = random_shape(rng)
        options = random_views(rng, shape[1]) | {
            "strides": (1, rng.randint(1, 2)),
            "slopes": (rng.choice([0.0, 0.1, 1.0]), rng.choice([0.1, 1.0])),
            "pools": (rng.choice([None, "max", "avg"]), None),
            "groups": rng.randint(1, 2),
            "bound": rng.randint(0, 1),
            "per_view": rng.random() < 0.3,
        }
        kernels = rng.randint(2, 5), rng.randint(1, 3)
        check_twins(*Workload(shape, (3, 2), kernels, 2, options, dense=rng.random() < 0.3).build("cpu"))


class ScoresAndMaps(nn.Module):
    def __init__(self, channels, stride):
        super().__init__()
        self.convolution = nn.Conv2d(channels, 2, 3, stride, 1)

    def forward(self, images):
        maps = self.convolution(images).tanh()
        return {"maps": maps, "scores": maps.mean((2, 3))}


def test_a_plain_wrapper_has_the_values_and_gradients_of_the_wrapper(examples):
    for seed in examples(40):
        rng = random.Random(seed)
        shape, wrapper = random_shape(rng), rng.choice([rs.nn.Invariant, rs.nn.Equivariant])
        options = random_views(rng, shape[1]) | {"reduce": rng.choice(["mean", "max", "logmeanexp"])}
        with seeded(torch.device("cpu"), seed):
            check_twins(wrapper(ScoresAndMaps(shape[1], rng.randint(1, 2)), **options), torch.randn(shape))


class Located(rs.nn.RotateConvMax):
    def forward(self, images):
        values, indices = self.max(images)
        return 2 * super().forward(images), values + indices.sum(-1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: rs.nn.DenseHeadCNN((2, 2), 3, 1, 3),
        lambda: rs.nn.MaxHeadCNN((2, 2), 3, 1, 2),
        lambda: rs.nn.QuarterTurnCNN((2, 2), 3, 1, 2),
        lambda: rs.nn.MultiAngleCNN((2, 2), 3, 1),
        lambda: nn.Sequential(nn.Conv2d(1, 2, 3), rs.nn.RotateConvMax(2, 3, 3, 4, bias=True), nn.Linear(4, 2)),
        lambda: Located(1, 2, 3, angles=3),
    ],
)
def test_layers_are_replaced_wherever_they_are_and_the_original_is_kept(build):
    with seeded(torch.device("cpu"), 0):
        module, images = build(), torch.randn(2, 1, 12, 12)
    kinds = [type(part) for part in module.modules()]
    check_twins(module, images)
    assert [type(part) for part in module.modules()] == kinds


def test_a_difference_is_relative_and_keeps_a_nan():
    expected = [torch.tensor([100.0, 0.0]), torch.tensor([1.0]), torch.tensor([3])]
    assert output_difference([torch.tensor([100.0, 1.0]), expected[1], torch.tensor([7])], expected) == pytest.approx(
        0.01
    )
    assert not output_difference([expected[0], torch.tensor([torch.nan]), expected[2]], expected) <= 1
