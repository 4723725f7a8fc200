import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from rotsym_ext.learn.backbone.colours import as_colours, value_ranges
from rotsym_ext.learn.backbone.head import _ridge_path, fit_head
from rotsym_ext.learn.evaluation.votes import class_priors, fit_votes

SEEDS = st.integers(0, 2**16)


def head_of(features, targets, folds, layout=10):
    weights = np.ones(len(targets))
    priors = class_priors(targets, weights, targets.max() + 1)
    return fit_head(torch.tensor(features, dtype=torch.float32), layout, targets, weights, priors, folds)


def probabilities(head, features):
    return ((torch.from_numpy(features).float() - head.mean) @ head.weight + head.bias).softmax(1).numpy()


@settings(max_examples=20)
@given(SEEDS, st.integers(4, 30), st.integers(1, 40))
def test_the_residuals_are_those_of_a_fit_without_the_fold(seed, count, columns):
    rng = np.random.default_rng(seed)
    rows, wanted, folds = rng.normal(size=(count, columns)), rng.normal(size=(count, 3)), np.arange(count) % 3
    ((_, residuals),) = _ridge_path(torch.from_numpy(rows @ rows.T), torch.from_numpy(wanted), (0.5,), folds)
    seen = rows[folds > 0]
    weight = np.linalg.solve(seen.T @ seen + 0.5 * np.eye(columns), seen.T @ wanted[folds > 0])
    assert residuals.numpy()[folds == 0] == pytest.approx((wanted - rows @ weight)[folds == 0], abs=1e-8)


@pytest.mark.parametrize("column", [0, -1])
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.9, 0.1)])
def test_the_head_finds_the_class_in_either_part_and_knows_how_well(column, shares):
    rng = np.random.default_rng(0)
    targets, features = rng.choice(2, 3000, p=shares), rng.normal(size=(3000, 30))
    features[:, column] += 2.5 * targets
    found = probabilities(head_of(features[:300], targets[:300], np.arange(300) % 10), features[300:])
    accuracy = np.mean(found.argmax(1) == targets[300:])
    assert accuracy > max(shares[0], 0.85) and found.max(1).mean() == pytest.approx(accuracy, abs=0.04)


def test_features_that_only_know_the_group_earn_no_confidence():
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    features = rng.normal(size=(40, 200))[groups] + 0.1 * rng.normal(size=(200, 200))
    head = head_of(features, groups % 2, groups // 4)
    assert probabilities(head, features).max(1).mean() < 0.7


@settings(max_examples=20)
@given(SEEDS, st.booleans())
def test_an_expert_that_knows_nothing_hardly_moves_the_other(seed, first):
    rng = np.random.default_rng(seed)
    good, noise = rng.normal(size=(2, 1080, 4)) * [[[4]], [[1]]]
    targets = (softmax(good, 1).cumsum(1) < rng.random((1080, 1))).sum(1)
    logits = np.stack([good, noise] if first else [noise, good])
    votes = fit_votes(logits[0, :80], logits[1, :400], np.arange(80), targets[:400], np.ones(400), np.zeros(4))
    assert votes[int(first)] < 0.35 and 0.7 < votes[int(not first)] < 1.3
    errors = [np.mean(each.argmax(1)[80:] != targets[80:]) for each in (np.tensordot(votes, logits, 1), good)]
    assert errors[0] < errors[1] + 0.025


@settings(max_examples=30)
@given(SEEDS, st.integers(1, 20), st.floats(-20, 20), st.floats(-100, 100))
def test_colours_fill_their_range_whatever_the_scale_and_a_hot_pixel(seed, channels, exponent, offset):
    images = np.random.default_rng(seed).random((8, channels, 32, 32))
    images[0, 0, 0, 0] = 1e6
    images = ((images + offset) * 2**exponent).astype("f")
    colours = as_colours(torch.from_numpy(images), value_ranges(images))
    assert colours.shape == (8, 3, 32, 32) and colours.min() >= -0.5 and colours.max() <= 1.5
    assert 0.2 < colours.mean() < 0.8 and colours[1:].std() > 0.04


def test_a_photograph_keeps_its_colours():
    images = np.random.default_rng(0).uniform([0.2, 0.1, 0.4], [0.9, 0.6, 0.8], (4, 16, 16, 3)).transpose(0, 3, 1, 2)
    assert as_colours(torch.from_numpy(images), value_ranges(images)).numpy() == pytest.approx(images)
