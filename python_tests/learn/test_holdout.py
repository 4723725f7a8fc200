import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn.base import BaseEstimator, ClassifierMixin

from rotsym_ext.data.folders import LabelledImages
from rotsym_ext.learn.calibration import fit_temperature
from rotsym_ext.learn.holdout import Evaluation, error_interval, hold_out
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


@pytest.mark.parametrize("errors", [0, 1, 17, 50])
def test_the_interval_is_wilsons_for_independent_images(errors):
    wilson = binomtest(errors, 50).proportion_ci(method="wilson")
    assert error_interval(np.arange(50) < errors, np.arange(50)) == pytest.approx(tuple(wilson), abs=1e-9)


def test_errors_that_come_by_group_count_as_few():
    wilson = binomtest(1, 5).proportion_ci(method="wilson")
    assert error_interval(np.arange(50) < 10, np.arange(50) // 10) == pytest.approx(tuple(wilson))


def test_confusion_has_the_truth_in_rows():
    truth, predicted = np.array(list("aab")), np.array(list("abb"))
    result = Evaluation.of(np.array(list("ab")), truth, predicted, np.arange(3))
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
