import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.data.warp import turn
from rotsym_ext.learn.cnn.muon import orthogonalise

SHAPES = {"ell": ["#...", "#...", "#...", "###."], "tee": ["###.", ".#..", ".#..", ".#.."]}


def marks(count, seed, shape=(16, 16)):
    """Dark marks on a bright, noisy ground, anywhere and at any quarter turn: images, labels, centres, turns."""
    rng = np.random.default_rng(seed)
    images, labels = rng.normal(0.9, 0.03, (count, *shape)), np.resize(list(SHAPES), count)
    corners, turns = rng.integers(1, np.subtract(shape, 4), (count, 2)), rng.integers(4, size=count)
    for image, label, (row, column), quarters in zip(images, labels, corners, turns, strict=True):
        image[row : row + 4, column : column + 4] -= 0.7 * np.rot90(
            np.array([*map(list, SHAPES[label])]) == "#", quarters
        )
    return images, labels, corners + 1.5, turns


def quick(**options):
    return RotationInvariantClassifier(**{"epochs": 1, "random_state": 0, "device": "cpu", **options})


def noise(*shape):
    return np.random.default_rng(0).random(shape)


@pytest.fixture(scope="module")
def trained():
    return quick(epochs=60).fit(*marks(96, 0)[:2])


def test_it_learns_marks_on_a_bright_ground_and_knows_how_well(trained):
    images, labels, *_ = marks(200, 1)
    assert trained.classes_.tolist() == ["ell", "tee"]
    assert trained.score(images, labels) >= 0.97
    assert trained.predict_proba(images).max(1).mean() > 0.9


def test_it_is_not_confident_about_labels_that_it_could_only_memorise():
    images = noise(300, 12, 12)
    model = quick(epochs=15).fit(images[:100], np.arange(100) % 2)
    assert model.predict_proba(images[100:]).max(1).mean() < 0.7


def test_evidence_lies_on_the_mark_and_turns_with_the_image(trained):
    images, _, centres, _ = marks(10, 2)
    found = trained.explain(images)
    assert np.median(np.linalg.norm([(each.y, each.x) for each in found] - centres, axis=1)) < 2.5
    (turned,) = trained.explain(np.rot90(images[:1], 1, (1, 2)))
    assert (turned.x, turned.y) == (found[0].y, 15 - found[0].x)
    np.testing.assert_allclose(turned.heat, np.rot90(found[0].heat), atol=0.03 * found[0].heat.max())


def test_evidence_is_the_same_on_every_device(trained, device):
    images = marks(2, 2)[0]
    moved = pickle.loads(pickle.dumps(trained)).set_params(device=device)
    for found, expected in zip(moved.explain(images), trained.explain(images), strict=True):
        np.testing.assert_allclose(found.heat, expected.heat, atol=0.05 * expected.heat.max())


def test_evidence_is_given_in_the_pixels_of_a_larger_rectangle():
    images, labels, *_ = marks(8, 0, (20, 48))
    (found,) = quick(max_size=16).fit(images, labels).explain(images[:1])
    assert found.heat.shape == (20, 48) and 0 <= found.x <= 47 and 0 <= found.y <= 19


@settings(max_examples=12)
@given(st.integers(1, 5), st.integers(5, 41), st.integers(5, 41), st.booleans(), st.none() | st.floats(0.2, 1))
def test_quarter_turns_and_mirrors_change_nothing(channels, height, width, flip, crop):
    images = noise(6, channels, height, width) + 0.2 * (np.arange(6) % 3)[:, None, None, None]
    model = quick(flip=flip, crop=crop).fit(images, np.arange(6) % 3)
    probabilities = model.predict_proba(images)
    assert np.ptp(probabilities, axis=0).max() > 1e-4
    for quarters in (1, 2, 3):
        np.testing.assert_allclose(model.predict_proba(np.rot90(images, quarters, (2, 3))), probabilities, atol=1e-5)
    assert np.allclose(model.predict_proba(images[..., ::-1]), probabilities, atol=1e-5) == flip


def test_one_seed_gives_one_model_and_leaves_global_state_alone(device):
    images, labels, *_ = marks(40, 0)
    state = torch.get_rng_state()
    first, second, other = (quick(random_state=s, epochs=6, device=device).fit(images, labels) for s in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    probabilities = first.predict_proba(images)
    np.testing.assert_array_equal(probabilities, second.predict_proba(images))
    assert not np.allclose(probabilities, other.predict_proba(images))
    copy = pickle.loads(pickle.dumps(first)).set_params(device="cpu")
    np.testing.assert_allclose(copy.predict_proba(images), probabilities, atol=1e-3)


def test_an_image_gets_the_same_answers_alone_as_in_a_batch():
    images, labels, *_ = marks(24, 0)
    model = quick().fit(images, labels)
    for method, tolerance in ((model.predict_proba, 2e-6), (model.transform, 2e-5)):
        alone = np.concatenate([method(image[None]) for image in images])
        np.testing.assert_allclose(alone, method(images), atol=tolerance, rtol=tolerance)


def test_the_units_of_the_pixels_do_not_matter():
    images, labels, *_ = marks(16, 0)
    first, second = (quick().fit(x, labels).predict_proba(x) for x in (images, images * 2.0**-40))
    np.testing.assert_allclose(first, second, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_large_images_are_shrunk_without_a_copy_of_them_all(dtype):
    images = (255 * noise(24, 400, 400)).astype(dtype)
    quick(max_size=12).fit(images[:, :12, :12], np.arange(24) % 2)  # the op's buffers, which it keeps for reuse
    tracemalloc.start()
    quick(max_size=12).fit(images, np.arange(24) % 2).predict(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.size


def test_samples_of_weight_zero_are_not_there():
    images, labels, *_ = marks(24, 0)
    kept, groups = np.arange(24) < 16, np.arange(24) // 4
    weighted = quick().fit(images, labels, kept, groups)
    fewer = quick().fit(images[kept], labels[kept], groups=groups[kept])
    np.testing.assert_array_equal(weighted.predict_proba(images), fewer.predict_proba(images))


def test_weights_move_the_probabilities():
    images, labels = noise(140, 12, 12), np.arange(40) % 2
    by_sample = quick(epochs=8).fit(images[:40], labels, 1 + 9 * labels).predict_proba(images[40:])
    by_class = quick(epochs=8, class_weight={0: 1, 1: 10}).fit(images[:40], labels).predict_proba(images[40:])
    np.testing.assert_array_equal(by_sample, by_class)
    assert by_sample[:, 1].mean() > 0.65


def test_balanced_classes_get_equal_totals_with_sample_weights_too():
    images, labels, weights = noise(12, 12, 12), np.arange(12) < 4, np.repeat([7.0, 1, 2], 4)
    balanced = quick(class_weight="balanced").fit(images, labels, weights)
    by_hand = quick().fit(images, labels, weights / np.where(labels, 28, 12))
    np.testing.assert_allclose(balanced.predict_proba(images), by_hand.predict_proba(images), atol=1e-4)


@pytest.mark.parametrize("missing", [np.nan, -np.finfo(np.float32).max, np.ma.masked])
def test_missing_pixels_are_filled(trained, missing):
    images, labels, *_ = marks(20, 3)
    holed = np.ma.array(images, copy=True) if missing is np.ma.masked else images.copy()
    holed[:, 0, :5] = 1e4
    holed[:, 0, :5] = missing
    np.testing.assert_allclose(trained.predict_proba(holed), trained.predict_proba(images), atol=0.05)
    assert quick().fit(holed, labels).value_range_.high < 1.1


def test_the_network_exports_to_onnx_with_a_dynamic_batch(trained):
    import onnxruntime

    images = torch.from_numpy(marks(5, 4)[0][:, None]).float()
    program = torch.onnx.export(trained.network_, (images[:2],), dynamic_shapes=[{0: "batch"}], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for batch in (images, images[:1]):
        (logits,) = session.run(None, {"images": batch.numpy()})
        np.testing.assert_allclose(logits, trained.network_(batch).detach(), atol=1e-3)


@pytest.mark.parametrize("images", [np.ones((4, 9, 9)), noise(2, 1, 1), noise(4, 2, 9, 9) * [[[0]], [[1e30]]]])
def test_degenerate_images_give_probabilities(images):
    probabilities = quick().fit(images, np.arange(len(images)) % 2).predict_proba(images)
    np.testing.assert_allclose(probabilities.sum(1), 1)


def test_pipelines_and_searches():
    images, labels, *_ = marks(12, 0)
    pipeline = make_pipeline(FunctionTransformer(np.abs), quick())
    assert np.isfinite(cross_val_score(pipeline, images, labels, cv=2, error_score="raise")).all()
    search = GridSearchCV(quick(), {"flip": [False, True]}, cv=2, scoring="neg_log_loss", error_score="raise")
    assert set(search.fit(images, labels).predict(images)) <= set(SHAPES)


@pytest.mark.parametrize(
    ("options", "images", "labels", "message"),
    [
        ({}, noise(4, 64), [0, 1, 0, 1], r"expected X as \(n, H, W\)"),
        ({}, noise(4, 16, 16, 3), [0, 1, 0, 1], "channels last"),
        ({}, noise(4, 64, 64, 13), [0, 1, 0, 1], "channels last"),
        ({}, noise(4, 24, 32, 5), [0, 1, 0, 1], "channels last"),
        ({}, noise(4, 16, 16, 40), [0, 1, 0, 1], "channels last"),
        ({"device": "gpu"}, noise(2, 8, 8), [0, 1], "'gpu'"),
        ({}, noise(4, 8, 8) * np.nan, [0, 1, 0, 1], "NaN"),
        ({}, noise(4, 8, 8) * 1e60, [0, 1, 0, 1], "finite in float32"),
        ({}, noise(4, 8, 8), [1, 1, 1, 1], "one class"),
        ({}, noise(4, 8, 8), [0, 1], "inconsistent"),
        ({"crop": 30}, noise(2, 8, 8), [0, 1], "crop is a share"),
        ({"crop": np.nan}, noise(2, 8, 8), [0, 1], "crop is a share"),
        ({"epochs": 0}, noise(2, 8, 8), [0, 1], "epochs"),
        ({"class_weight": {0: 0, 1: 0}}, noise(2, 8, 8), [0, 1], "weight"),
    ],
)
def test_bad_input_is_named(options, images, labels, message):
    model = quick(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(images, labels)
    with pytest.raises(NotFittedError):
        model.predict(images)


def test_other_shapes_are_refused_in_prediction(trained):
    with pytest.raises(ValueError, match=r"\(3, 16, 16\).*\(1, 16, 16\)"):
        trained.predict(noise(2, 3, 16, 16))


def test_turns_are_counter_clockwise():
    images = torch.from_numpy(noise(1, 1, 6, 6))
    torch.testing.assert_close(turn(images, 90), images.rot90(1, (2, 3)))


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (30, 6)])
def test_updates_are_nearly_orthogonal(shape):
    values = torch.linalg.svdvals(orthogonalise(torch.from_numpy(noise(*shape))).flatten(1))
    assert values.min() > 0.6 and values.max() < 1.25


class OnRows(RotationInvariantClassifier):
    """scikit-learn's checks bring only tables, so this takes each row as one pixel with that many channels."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(self.pixels(X), y, sample_weight)

    def predict_proba(self, X):
        return super().predict_proba(self.pixels(X))

    def transform(self, X):
        # The checks' tolerance is relative, but an embedding near 0 has the float32 rounding of one near 1.
        return np.abs(super().transform(self.pixels(X))) + np.float32(0.1)

    @staticmethod
    def pixels(X):
        if not hasattr(X, "toarray") and np.asarray(X).ndim == 2:
            return np.asarray(X)[..., None, None]
        return X

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        tags.input_tags.allow_nan = False  # a lone pixel has no neighbours to be filled from
        return tags


INAPPLICABLE = {
    "check_methods_subset_invariance": "its tolerance is below float32's rounding, which differs between batch sizes",
    "check_sample_weight_equivalence_on_dense_data": "repeating a sample changes the random batches",
    "check_n_features_in_after_fitting": "the message speaks of image shapes",
    "check_estimators_empty_data_messages": "the message speaks of image shapes",
    "check_fit2d_predict1d": "the message speaks of image shapes",
}


@parametrize_with_checks([OnRows(epochs=2, random_state=0)], expected_failed_checks=lambda _: INAPPLICABLE)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
