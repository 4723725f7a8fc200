"""Folds, fixed test sets and the record of both."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, ClassifierMixin

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.data.folders import LabelledImages, load_labelled, load_test
from rotsym_ext.learn.evaluation import copies
from rotsym_ext.learn.labelled import cross_validate, evaluate_on, train_and_evaluate
from rotsym_ext.learn.model_file import KINDS, estimator_class, load_model, save_model
from rotsym_ext.learn.splits import NotMeasurableError


def labelled(values, labels, groups=None):
    """Images of one pixel, so equal values are copies."""
    images = np.array(values, np.float32).reshape(-1, 1, 1, 1)
    return LabelledImages(images, np.array(labels), None if groups is None else np.array(groups), None)


class BySign(ClassifierMixin, BaseEstimator):
    """Calls positive pixels its last class, and logs what each fit saw and was asked."""

    log = []  # noqa: RUF012

    def fit(self, X, y):
        self.classes_, self.seen_ = np.unique(y), set(X.ravel())
        return self

    def predict_proba(self, X):
        self.log.append((self.seen_, set(X.ravel())))
        return np.eye(len(self.classes_))[-(X.ravel() > 0).astype(int)] * 0.9 + 0.1 / len(self.classes_)


class Unfittable(BySign):
    def fit(self, X, y):
        pytest.fail("training began")


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3), st.integers(0, 12)), min_size=4, max_size=30),
    st.integers(2, 20),
)
def test_every_image_is_predicted_once_by_a_model_that_saw_no_copy_of_it_and_none_of_its_group(rows, folds):
    values, labels, groups = np.array(rows).T
    assume(len(set(groups)) > 1)
    BySign.log.clear()
    try:
        result = cross_validate(BySign(), labelled(values, labels, groups), folds)
    except NotMeasurableError:
        assume(False)
    for seen, asked in BySign.log:
        assert not set(groups[np.isin(values, list(seen))]) & set(groups[np.isin(values, list(asked))])
    answers = result.answers
    assert answers.rows.tolist() == [*range(len(rows))] and len(BySign.log) <= folds
    np.testing.assert_allclose(answers.probabilities.sum(1), 1)
    assert result.confusion.sum() == answers.counted.sum() and (answers.doubt >= 0).all() and (answers.doubt <= 1).all()
    assert result.interval[0] <= result.error <= result.interval[1]


def test_a_wrong_label_is_the_most_doubtful_and_a_class_of_one_group_is_not_measured():
    values = [*range(-10, 0), *range(1, 11), 20, 21]
    result = cross_validate(BySign(), labelled(values, list("c" + "a" * 9 + "c" * 10 + "bb"), [*range(20), 20, 20]), 4)
    assert result.method == "4-fold cross-validation" and result.error == pytest.approx(1 / 20)
    assert np.flatnonzero(result.answers.doubt > 0.5).tolist() == [0]
    assert np.isnan(result.recall[1]) and result.answers.counted.tolist() == [True] * 20 + [False] * 2


def test_there_are_no_more_folds_than_groups():
    data = labelled(range(12), [0, 1] * 6, np.arange(12) // 4)
    assert cross_validate(BySign(), data, 10**9).method == "3-fold cross-validation"


TRAINING = labelled([-1, -2, 1, 2], list("aabb"), [1, 2, 1, 2])


def test_test_images_that_training_gave_away_are_left_out_and_named():
    test = labelled([-1, 7, -8, 9, 10], list("ababa"), ["3", "2", "3", "4", "4"])
    with pytest.warns(match="1 of the test images look like copies .* and 1 of .* group, such as image 0"):
        result = train_and_evaluate(BySign(), TRAINING, test=test)
    assert result.test.answers.counted.tolist() == [False, False, True, True, True]
    assert result.test.error == pytest.approx(1 / 3) and result.held_out is None
    assert evaluate_on(result.model, test).error == pytest.approx(1 / 5)
    with pytest.warns(match="the test images have no groups"):
        evaluate_on(result.model, labelled([5], ["b"]), TRAINING)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": TRAINING}, "no test image is new"),
        ({"test": labelled([5, 6], list("ab"), [1, 1])}, "no test image is new.*group"),
        ({"test": labelled([5, 6], list("ac"), [7, 8])}, "class 'c', which the training set lacks"),
        ({"test": replace(TRAINING, images=np.zeros((4, 1, 2, 2)))}, "load_test"),
        ({"folds": 1}, "at least 2"),
        ({"folds": 2, "holdout": 0.2}, "either"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_any_fit(options, message):
    with pytest.raises(ValueError, match=message):
        train_and_evaluate(Unfittable(), TRAINING, **options)


def test_classes_that_are_one_group_each_cannot_be_cross_validated():
    with pytest.raises(NotMeasurableError, match="at least two groups"):
        cross_validate(Unfittable(), labelled(range(6), [0, 0, 1, 1, 2, 2], [0, 0, 1, 1, 2, 2]))


IMAGES = np.random.default_rng(0).random((16, 1, 16, 16), dtype=np.float32)


def quick(kind):
    return estimator_class(kind)(random_state=np.random.RandomState(0), **({"epochs": 1} if kind == "cnn" else {}))


@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_searched_for_once_and_the_model_records_its_results_but_no_folder(kind, tmp_path, monkeypatch):
    source = tmp_path / "set.npz"
    np.savez(source, images=IMAGES, labels=np.arange(16) % 2, groups=[f"patient{row // 4}" for row in range(16)])
    searches, search = [], copies._near_copies
    monkeypatch.setattr(copies, "_near_copies", lambda discs: searches.append(1) or search(discs))
    result = train_and_evaluate(quick(kind), load_labelled(source), folds=2, sources=[source])
    assert len(searches) == 1
    save_model(result.model, tmp_path / "m")
    record = load_model(tmp_path / "m", refittable=False).classifier.training_
    assert record == result.model.classifier.training_ and record.measurements == [result.held_out.summary()]
    assert (record.counts, record.groups, record.sources) == ([8, 8], 4, ["set.npz"]) and "torch" in record.versions
    assert not any(text.encode() in (tmp_path / "m").read_bytes() for text in (tmp_path.name, "patient"))
    assert result.model.classifier.fit(IMAGES[:8], np.arange(8) % 2).training_.measurements == []


def test_a_test_set_follows_a_set_that_is_shrunk_for_scattering(tmp_path):
    images = np.random.default_rng(0).random((12, 72, 72), dtype=np.float32)
    for name, rows in {"a": slice(8), "b": slice(7, 12)}.items():
        np.savez(tmp_path / name, images=images[rows], labels=(np.arange(12) % 2)[rows])
    data = load_labelled(tmp_path / "a.npz")
    with pytest.warns(match="1 of the test images look like copies"):
        result = train_and_evaluate(
            quick("scattering"), data, test=load_test(tmp_path / "b.npz", data.preprocessing, [0, 1])
        )
    again = evaluate_on(result.model, load_test(tmp_path / "b.npz", result.model.preprocessing, [0, 1]))
    np.testing.assert_allclose(again.answers.probabilities, result.test.answers.probabilities, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_embeddings_are_invariant_and_survive_saving(kind, tmp_path):
    classifier = quick(kind).set_params(flip=True)
    embeddings = classifier.fit_transform(IMAGES, np.arange(16) % 2)
    assert embeddings.dtype == np.float32 and embeddings.ndim == 2 and len(np.unique(embeddings, axis=0)) == 16
    for moved in (np.rot90(IMAGES, axes=(2, 3)), IMAGES[..., ::-1]):
        np.testing.assert_allclose(classifier.transform(moved), embeddings, atol=1e-3 * embeddings.std())
    classifier.save(tmp_path / "m")
    np.testing.assert_array_equal(type(classifier).load(tmp_path / "m").transform(IMAGES), embeddings)


def test_an_estimator_that_is_loaded_and_saved_keeps_how_it_reads_files(tmp_path):
    np.savez(tmp_path / "set.npz", images=np.uint16(4000 * IMAGES), labels=np.arange(16) % 2)
    save_model(train_and_evaluate(quick("scattering"), load_labelled(tmp_path / "set.npz")).model, tmp_path / "a")
    estimator_class("scattering").load(tmp_path / "a").save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with pytest.raises(ValueError, match="holds a ScatteringClassifier"):
        RotationInvariantClassifier.load(tmp_path / "a")
