import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn.base import BaseEstimator, ClassifierMixin

from rotsym_ext.data.folders import LabelledImages
from rotsym_ext.learn.evaluation.calibration import fit_temperature
from rotsym_ext.learn.evaluation.error_rate import error_interval
from rotsym_ext.learn.evaluation.holdout import folds, hold_out, inseparable
from rotsym_ext.learn.evaluation.results import Answers, Evaluation
from rotsym_ext.learn.labelled import evaluate


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=60), st.integers(0, 9))
def test_groups_stay_whole_and_no_class_is_emptied(pairs, seed):
    labels, groups = np.array(pairs).T
    held = hold_out(labels, groups, 0.2, np.random.default_rng(seed))
    assert not set(groups[held]) & set(groups[~held])
    assert set(labels[~held]) == set(labels)


def test_each_class_gives_its_share():
    labels = np.repeat([0, 1, 2, 3], [100, 20, 2, 1])
    held = hold_out(labels, np.arange(len(labels)), 0.2, np.random.default_rng(0))
    assert np.bincount(labels[held], minlength=4).tolist() == [20, 4, 1, 0]


def nested(*classes):
    """Labels and groups, from the sizes of each class's groups."""
    sizes = np.concatenate(classes)
    return np.repeat(np.arange(len(classes)), list(map(sum, classes))), np.repeat(np.arange(len(sizes)), sizes)


@pytest.mark.parametrize(
    ("sizes", "given"),
    [
        ([190, 10], 0),
        ([170, 30], 30),
        ([110, 90], 90),
        ([95, 95, 10], 95),
        ([150] + [1] * 50, 40),
        ([78] + [1] * 122, 40),
        ([200], 0),
    ],
)
def test_a_class_of_uneven_groups_gives_the_nearest_share_or_nothing(sizes, given):
    labels, groups = nested(sizes, [10] * 20)
    for seed in range(10):
        held = hold_out(labels, groups, 0.2, np.random.default_rng(seed))
        assert np.bincount(labels[held]).tolist() == [given, 40]


@given(
    st.lists(st.lists(st.integers(1, 200), min_size=1, max_size=8), min_size=1, max_size=4),
    st.sampled_from([0.05, 0.2, 0.3]),
    st.integers(0, 9),
)
def test_a_class_gives_near_its_share_whenever_a_group_allows_it(classes, share, seed):
    labels, groups = nested(*classes, [1] * 20)
    held = hold_out(labels, groups, share, np.random.default_rng(seed))
    for label, sizes in enumerate(classes):
        given = held[labels == label].mean()
        possible = any(share / 2 * sum(sizes) <= size <= sum(sizes) / 2 for size in sizes)
        assert share / 2 <= given <= 0.5 or (given == 0 and not possible)


def test_small_groups_are_held_out_no_more_often_than_large_ones():
    (labels, groups), rng = nested([8] * 100 + [1] * 20), np.random.default_rng(0)
    assert np.mean([hold_out(labels, groups, 0.2, rng)[-20:] for _ in range(100)]) == pytest.approx(0.2, abs=0.03)


def test_groups_that_span_classes_give_each_its_share():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), rng.integers(5, 100, 40))
    labels = rng.choice(3, len(groups), p=[0.7, 0.25, 0.05])
    for _ in range(10):
        held = hold_out(labels, groups, 0.2, rng)
        np.testing.assert_allclose(np.bincount(labels, held) / np.bincount(labels), 0.2, atol=0.06)


@pytest.mark.parametrize(("most", "given"), [(60, 100), (95, 0)])
def test_one_of_two_patients_is_held_out_unless_that_takes_nearly_a_whole_class(most, given):
    labels, groups = np.repeat([0, 1, 0, 1], [most, 100 - most, 100 - most, most]), np.arange(200) // 100
    assert hold_out(labels, groups, 0.2, np.random.default_rng(0)).sum() == given


def test_splits_need_no_table_of_groups_by_classes():
    labels, groups, rng = np.arange(10_000) // 5, np.arange(10_000), np.random.default_rng(0)
    tracemalloc.start()
    held, fold = hold_out(labels, groups, 0.2, rng), folds(labels, groups, 5, rng)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6 and (np.bincount(labels, held) == 1).all() and (np.bincount(labels, fold) == 10).all()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=60), st.integers(2, 6))
def test_folds_keep_groups_whole_and_none_is_empty(pairs, count):
    labels, groups = np.array(pairs).T
    fold = folds(labels, groups, count, np.random.default_rng(0))
    assert len(set(zip(groups, fold, strict=True))) == len(set(groups))
    assert set(fold) == set(range(min(count, len(set(groups)))))


def test_folds_share_each_class_out_evenly():
    labels, groups = nested([20, 10, 10] + [2] * 30, [1] * 7, [9])
    fold = folds(labels, groups, 5, np.random.default_rng(0))
    counts = [sorted(np.bincount(fold[labels == label], minlength=5)) for label in range(3)]
    assert counts == [[20] * 5, [1, 1, 1, 2, 2], [0, 0, 0, 0, 9]]


def test_a_copy_ties_two_groups_together():
    images = np.random.default_rng(0).random((5, 1, 6, 6))
    images[2] = np.rot90(images[1], axes=(1, 2))
    assert inseparable(images, np.array(list("aabbc"))).tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("errors", [0, 1, 17, 50])
def test_the_interval_is_wilsons_for_independent_images(errors):
    wilson = binomtest(errors, 50).proportion_ci(method="wilson")
    assert error_interval(np.arange(50) < errors, np.arange(50)) == pytest.approx(tuple(wilson), abs=1e-9)


def test_errors_that_come_by_group_count_as_few():
    wilson = binomtest(1, 5).proportion_ci(method="wilson")
    assert error_interval(np.arange(50) < 10, np.arange(50) // 10) == pytest.approx(tuple(wilson))


def test_confusion_has_the_truth_in_rows():
    answers = Answers(np.arange(3), np.array([0, 0, 1]), np.eye(2)[[0, 1, 1]], np.arange(3), np.ones(3, bool))
    result = Evaluation.of("held-out", np.array(list("ab")), answers)
    assert result.precision.tolist() == [1, 0.5] and result.recall.tolist() == [0.5, 1]
    assert result.confusion.tolist() == [[1, 1], [0, 1]] and result.error == pytest.approx(1 / 3)


class Memoriser(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_, self.seen_ = np.unique(y), dict(zip(X.ravel(), y, strict=True))
        return self

    def predict(self, X):
        return np.array([self.seen_.get(value, 0) for value in X.ravel()])


@pytest.mark.parametrize("grouped", [False, True])
def test_copies_of_an_image_do_not_leak_across_the_split(grouped):
    values = np.tile(np.arange(20), 4)
    data = LabelledImages(values.reshape(-1, 1, 1, 1), values % 2, np.arange(80) // 2 if grouped else None, None)
    assert evaluate(Memoriser(), data).error == 0.5


def test_temperature_recovers_the_scale_of_true_logits():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5000, 3))
    targets = rng.multinomial(1, softmax(logits, axis=1)).argmax(1)
    assert fit_temperature(7 * logits, targets, np.ones(5000)) == pytest.approx(7, rel=0.05)


def test_a_short_flawless_record_is_not_certainty():
    logits = np.tile([3.0, 0.0], (9, 1))
    assert softmax(logits[0] / fit_temperature(logits, np.zeros(9), np.ones(9)))[0] == pytest.approx(0.95, abs=1e-3)
