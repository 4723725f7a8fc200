"""A thin image turns on a canvas that is nearly all blank, which the CPU kernels skip."""

import random

import pytest
import torch
from op_cases import CPU_BACK_ENDS, Case, assert_matches_reference, multiplications, running_on

import rotsym_ext as rs


@pytest.mark.parametrize("cpu", CPU_BACK_ENDS[:2])
def test_skipping_blank_tiles_changes_no_winner(cpu, examples):
    """With small integers, the first of many equal scores often lies on the blank canvas or at its border."""
    for seed in examples(8):
        rng = random.Random(seed)
        size = rng.sample([rng.randint(1, 4), rng.randint(200, 260)], 2)
        options = {
            "angles": [rng.choice([0, 90, rng.uniform(0, 360)]) for _ in range(2)],
            "fill": rng.choice([0.0, 2.0]),
            "bound": rng.choice([0, 0, 1]),
            "strides": (rng.choice([1, 1, 2]), 1),
            "per_view": rng.random() < 0.5,
        }
        case = Case((17 if seed % 8 == 0 else 1, 1, *size), (2, 2), (rng.choice([2, 3]), 2), 6, options, seed)
        with running_on(cpu, winograd=seed % 2 == 1):
            assert_matches_reference(case, case.inputs(torch.float64, integers=True), exact_indices=True)


@pytest.mark.parametrize("shape", [(1, 1, 8, 32768), (1, 1, 32768, 1), (16, 1, 2, 8192)])
def test_the_work_follows_the_length_and_not_the_canvas(shape):
    case = Case(shape, (1,), (1,), 1, {"angles": [0.0, 45.0]})
    images = case.inputs()[0]
    inputs = [images, torch.ones(1, 1, 1, 1), torch.zeros(1), torch.ones(1, 1)]
    values = rs.rotate_conv_max(images, inputs[1:2], inputs[2:3], inputs[3], **case.options).values
    assert torch.equal(values, images.amax((2, 3)))
    assert multiplications(case, inputs) < 500 * shape[0] * max(shape)
