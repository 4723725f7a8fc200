import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rotsym_ext.learn.evaluation.error_rate import error_interval, held_out_weights

# From a generator and a number of groups: each group's chance of an error. Then the mean of those.
CHANCES = {
    "alike": (lambda rng, count: np.full(count, 0.2), 0.2),
    "near zero": (lambda rng, count: np.full(count, 0.005), 0.005),
    "spread": (lambda rng, count: rng.beta(1.5, 8.5, count), 0.15),
    "clustered": (lambda rng, count: rng.beta(0.15, 0.85, count), 0.15),
    "rarely all wrong": (lambda rng, count: np.where(rng.random(count) < 0.05, 1, 0.02), 0.069),
}


def coverage(kind, count, size, spread=0, copies=1, trials=500):
    (draw, truth), rng, covered = CHANCES[kind], np.random.default_rng(0), 0
    for _ in range(trials):
        groups = np.repeat(np.arange(count), np.ceil(size * rng.lognormal(0, spread, count)).astype(int))
        wrong = rng.random(len(groups)) < draw(rng, count)[groups]
        low, high = error_interval(wrong.repeat(copies), groups.repeat(copies))
        covered += low <= truth <= high
    return covered / trials


@pytest.mark.parametrize("kind", ["alike", "near zero"])
@pytest.mark.parametrize("copies", [1, 8])
def test_the_interval_covers_95_percent_for_independent_images_and_their_copies(kind, copies):
    assert 0.93 <= coverage(kind, 300, 1, copies=copies) <= 0.98


@pytest.mark.parametrize("kind", CHANCES)
@pytest.mark.parametrize(("count", "spread"), [(5, 0), (10, 1), (40, 1)])
def test_the_interval_covers_with_few_or_uneven_groups(kind, count, spread):
    assert coverage(kind, count, 20, spread) >= 0.91


def test_the_interval_is_no_wider_than_many_groups_need():
    assert 0.93 <= coverage("clustered", 100, 10) <= 0.98


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5), st.floats(0.01, 100)), min_size=1, max_size=30))
def test_the_interval_holds_the_error_and_treats_right_and_wrong_alike(rows):
    wrong, groups, weights = map(np.array, zip(*rows, strict=True))
    low, high = error_interval(wrong, groups, weights)
    assert 0 <= low <= np.average(wrong, weights=weights) <= high <= 1
    assert error_interval(~wrong, groups, 3 * weights) == pytest.approx((1 - high, 1 - low), abs=1e-6)


def test_the_copies_of_an_image_count_once():
    copies = np.r_[[0] * 8, 1:10]
    assert held_out_weights(np.zeros(17), copies, copies < 2, np.ones(9)).tolist() == [1 / 8] * 8 + [1]


def test_a_class_counts_by_its_share_of_the_set():
    labels, held = np.repeat([0, 1, 2], [90, 10, 5]), np.isin(np.arange(105), np.r_[:18, 90:95])
    weights = held_out_weights(labels, np.arange(105), held, labels[held] == 1)
    assert np.average(labels[held] == 1, weights=weights) == pytest.approx(0.1)


@pytest.mark.parametrize(("failing", "error"), [(0, 0.8), (1, 0.5)])
def test_copies_in_one_class_never_lower_the_error(failing, error):
    copies = np.r_[np.arange(10).repeat(4), 10:20]
    labels, held = copies // 10, copies % 5 == 0
    wrong = labels[held] == failing
    assert np.average(wrong, weights=held_out_weights(labels, copies, held, wrong)) == pytest.approx(error)


def test_a_plain_split_is_not_weighted():
    labels, held = np.repeat([0, 1], [33, 47]), np.isin(np.arange(80), np.r_[:7, 33:42])
    assert (held_out_weights(labels, np.arange(80), held, np.ones(16)) == 1).all()
