"""The CUDA kernels of `rotate` and `unrotate` against the reference: emulated, and on a GPU."""

import math
import random

import pytest
import torch
from cuda_cases import deterministic
from torch.testing import assert_close

from rotsym_ext.ops.backends import cuda, fallback
from rotsym_ext.ops.geometry import canvas_size
from rotsym_ext.ops.options import parse_views, view_count
from rotsym_ext.ops.unrotation.options import Unrotation


def draw(seed):
    """Views, the images' shape and dtype, and a generator."""
    rng = random.Random(seed)
    shape = torch.Size([rng.choice([0, 1, 2, 2]), rng.choice([1, 3, 6]), rng.randint(1, 9), rng.randint(1, 9)])
    fill = rng.choice([0.5, "edge", "reflect", [rng.random() for _ in range(shape[1])]])
    angles = rng.choice([1, 4, 8, 35, [45], [rng.uniform(-400, 400), 90]])
    views = parse_views(angles, rng.random() < 0.5, rng.random() < 0.5, fill, rng.choice(["nearest", "bilinear"]))
    return views, shape, rng.choice([torch.float32, torch.float64]), torch.Generator().manual_seed(seed)


def assert_same(got, expected):
    assert_close(got, expected, equal_nan=True, check_device=False, rtol=1e-5, atol=1e-4)


def test_rotate_and_its_adjoint(machine, examples):
    for seed in examples(40):
        (views, shape, dtype, generator), gpu = draw(seed), machine.gpu()
        images = torch.randn(shape, generator=generator, dtype=dtype)
        turned = fallback.rotate(images, views)
        assert_same(cuda.rotate(images.to(machine.device), views, gpu), turned)
        with deterministic(seed % 2 == 0):
            got = cuda.rotate_backward(turned.to(machine.device), shape, views, gpu)
        assert_same(got, fallback.rotate_backward(turned, shape, views))


def test_more_fills_than_one_launch_takes(machine):
    images, views = torch.ones(1, 800, 2, 2), parse_views([45], fill=torch.arange(800.0))
    assert_same(cuda.rotate(images.to(machine.device), views, machine.gpu()), fallback.rotate(images, views))


@pytest.mark.parametrize("reduce", [None, "mean", "max"])
def test_unrotate_and_its_adjoint(machine, reduce, examples):
    for seed in examples(40):
        (views, (batch, channels, *size), dtype, generator), gpu = draw(seed), machine.gpu()
        views, count = views._replace(fill=None, reflect=False, channel_fills=()), view_count(views)
        first = seed % count if seed % 3 == 0 else 0
        shape = (batch, count - first, channels, *canvas_size(*size, views))
        maps, options = torch.randn(shape, generator=generator, dtype=dtype), Unrotation(views, reduce, first)
        if not views.bilinear:  # ties, and values that must win or spread
            maps = maps.round().masked_fill(maps > 2.2, math.nan).masked_fill(maps < -2, -math.inf)
        results, winners = fallback.unrotate(maps, *size, options)
        assert_same(cuda.unrotate(maps.to(machine.device), *size, options, gpu), (results, winners))
        grad = torch.randn(results.shape, generator=generator, dtype=dtype)
        with deterministic(seed % 2 == 0):
            got = cuda.unrotate_backward(grad.to(machine.device), winners.to(machine.device), shape, options, gpu)
        assert_same(got, fallback.unrotate_backward(grad, winners, shape, options))
