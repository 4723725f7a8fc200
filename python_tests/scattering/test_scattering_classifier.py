import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from rotsym_ext.cli import main
from rotsym_ext.learn import scattering_svm
from rotsym_ext.learn.model_file import load_model, save_model
from rotsym_ext.learn.scattering_features import ScatteringTransformer
from rotsym_ext.learn.scattering_svm import ScatteringClassifier
from rotsym_ext.studies.stability import stability_report
from rotsym_ext.studies.stability_plot import stability_figure

LABELS = np.array(["bar", "cross", "ring"])


def shapes(count, size=(16, 16), seed=0, most_degrees=360):
    """Noisy bars, crosses and rings at random angles."""
    random = np.random.default_rng(seed)
    rows, columns = np.meshgrid(*(np.arange(side) - (side - 1) / 2 for side in size), indexing="ij")
    points = (columns + 1j * rows) * np.exp(1j * np.radians(random.uniform(0, most_degrees, (count, 1, 1))))
    kinds = np.arange(count) % 3
    distances = [abs(points.imag), np.minimum(abs(points.imag), abs(points.real)), abs(abs(points) - 4)]
    images = np.exp(-(np.choose(kinds[:, None, None], distances) ** 2) / 2 - (abs(points) / 6) ** 6)
    return (images + random.normal(0, 0.05, images.shape)).astype(np.float32), LABELS[kinds]


@pytest.fixture(scope="module")
def fitted():
    return ScatteringClassifier(random_state=0).fit(*shapes(30))


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def test_it_recognises_angles_that_it_never_saw():
    classifier = ScatteringClassifier(random_state=0).fit(*shapes(18, most_degrees=0))
    images, labels = shapes(60, seed=1)
    probabilities = classifier.predict_proba(images)
    assert classifier.score(images, labels) == 1
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert probabilities.max(1).mean() > 0.7


def test_noise_gets_no_confident_answer():
    images = np.random.default_rng(0).normal(size=(150, 8, 8))
    classifier = ScatteringClassifier(random_state=0).fit(images[:100], np.arange(100) % 2)
    assert classifier.predict_proba(images[100:]).max(1).mean() < 0.65


@pytest.mark.parametrize("size", [(16, 16), (15, 15), (6, 8)])
def test_quarter_turns_and_mirrors_give_the_same_probabilities(size):
    classifier = ScatteringClassifier(flip=True, random_state=0).fit(*shapes(12, size))
    images = shapes(3, size, seed=1)[0] * np.linspace(0.5, 1, size[1])
    for moved in (np.rot90(images, 1, (1, 2)), np.rot90(images, 2, (1, 2)), images[..., ::-1]):
        np.testing.assert_allclose(classifier.predict_proba(moved), classifier.predict_proba(images), atol=1e-4)


@pytest.mark.parametrize(
    "encode",
    [
        lambda grey: grey * 1e-20,
        lambda grey: grey * 6e4 + 500,
        lambda grey: np.stack([grey, grey, grey], 1),
        lambda grey: np.stack([grey, np.full_like(grey, 0.3)], 1),
    ],
)
def test_units_and_redundant_channels_change_nothing(encode, fitted):
    (images, labels), (tests, _) = shapes(30), shapes(6, seed=1)
    other = clone(fitted).fit(encode(images), labels)
    np.testing.assert_allclose(other.predict_proba(encode(tests)), fitted.predict_proba(tests), atol=5e-3)


@pytest.mark.parametrize("value", [65535, -9999])
def test_a_hot_pixel_changes_little(value, fitted):
    (images, labels), (tests, truth) = shapes(30), shapes(30, seed=1)
    images[4, 3, 3] = value
    other = clone(fitted).fit(images, labels)
    np.testing.assert_allclose(other.features_.whitening_, fitted.features_.whitening_, rtol=0.02)
    np.testing.assert_allclose(other.predict_proba(tests), fitted.predict_proba(tests), atol=0.05)
    tests[:, 2, 12] = value
    assert other.score(tests, truth) == 1


@pytest.mark.parametrize("by", ["copies", "groups"])
def test_images_that_are_not_independent_do_not_inflate_the_confidence(by):
    rng = np.random.default_rng(0)
    images, labels = gaussian_filter(rng.normal(size=(90, 16, 16)), 1, axes=(1, 2)), np.tile(np.arange(40) % 2, 2)
    twins = np.rot90(images[:40], axes=(1, 2)) if by == "copies" else images[:40] + rng.normal(0, 0.1, (40, 16, 16))
    groups = np.tile(np.arange(40), 2) if by == "groups" else None
    classifier = ScatteringClassifier(random_state=0).fit(np.concatenate([images[:40], twins]), labels, groups=groups)
    assert classifier.predict_proba(images[40:]).max(1).mean() < 0.65


def test_the_transformer_works_in_a_search():
    pipeline = make_pipeline(ScatteringTransformer(), SVC(C=30))
    search = GridSearchCV(pipeline, {"scatteringtransformer__invariant": [False, True]}, cv=2).fit(*shapes(12))
    assert search.cv_results_["mean_test_score"][1] == 1


def test_features_are_a_mean_squared_distance_of_one_apart():
    images, _ = shapes(12)
    transformer = ScatteringTransformer()
    rows = transformer.fit_transform(images)
    assert np.square(rows[:, None] - rows).sum(2).mean() == pytest.approx(1, rel=1e-4)
    np.testing.assert_allclose(transformer.transform(images[:1]), rows[:1], atol=1e-5)
    assert len(transformer.get_feature_names_out()) == rows.shape[1]


def test_a_large_set_gets_the_same_machines(fitted, monkeypatch):
    monkeypatch.setattr(scattering_svm, "_MAX_KERNEL_ROWS", 20)
    large = clone(fitted).fit(*shapes(30))
    np.testing.assert_allclose(large.coefficients_, fitted.coefficients_, atol=1e-2)


def test_weights_decide_between_contradicting_labels():
    images = np.concatenate([shapes(12)[0]] * 2)
    for weights in ([1, 0.001], [0.001, 1]):
        classifier = ScatteringClassifier(random_state=0).fit(images, np.repeat([0, 1], 12), np.repeat(weights, 12))
        assert (classifier.predict(images) == np.argmax(weights)).all()


def test_one_image_of_each_class_is_enough():
    images, labels = shapes(2)
    assert ScatteringClassifier().fit(images, labels).predict(images).tolist() == labels.tolist()


def test_copies_answer_alike(fitted):
    images, _ = shapes(3, seed=1)
    tensors, metadata = fitted.export()
    restored = ScatteringClassifier.restore(tensors, json.loads(json.dumps(metadata)), fitted.classes_)
    for twin in (restored, pickle.loads(pickle.dumps(fitted)), clone(fitted).fit(*shapes(30))):
        np.testing.assert_array_equal(twin.predict_proba(images), fitted.predict_proba(images))
    with pytest.raises(ValueError, match="labels"):
        ScatteringClassifier.restore(tensors, metadata, LABELS[:2])


def test_a_model_file_records_the_wavelet(fitted, tmp_path):
    (images, labels), (tests, truth) = shapes(30), shapes(6, seed=1)
    classifier = ScatteringClassifier(features=ScatteringTransformer(wavelet="gabor"), random_state=0)
    save_model(classifier.fit(images, labels), tmp_path / "m")
    loaded = load_model(tmp_path / "m").classifier
    assert loaded.score(tests, truth) == 1
    np.testing.assert_array_equal(loaded.predict_proba(tests), classifier.predict_proba(tests))
    assert not np.allclose(loaded.predict_proba(tests), fitted.predict_proba(tests), atol=1e-4)


def test_a_version_1_file_keeps_its_sectors_whatever_the_default(monkeypatch):
    monkeypatch.setitem(ScatteringTransformer.__init__.__kwdefaults__, "wavelet", "gabor")
    model = load_model(Path(__file__).parents[1] / "learn" / "version_1_scattering.safetensors")
    assert model.classifier.features_.wavelet == "sector"


def test_bad_input_is_refused(fitted):
    images, labels = shapes(6)
    with pytest.raises(NotFittedError):
        ScatteringClassifier().predict(images)
    with pytest.raises(ValueError, match="fitted on"):
        fitted.predict(images[:, 1:])
    with pytest.raises(ValueError, match="blank"):
        ScatteringClassifier().fit(images * 0 + 0.3, labels)
    with pytest.raises(ValueError, match="gamma"):
        ScatteringClassifier(gamma=0).fit(images, labels)
    with pytest.raises(ValueError, match="the largest scale is 3"):
        ScatteringTransformer(scales=4).fit(images)
    with pytest.raises(ValueError, match="even number"):
        ScatteringTransformer(orientations=5).fit(images)


def test_a_scattering_model_stays_under_its_bounds(fitted):
    report = stability_report(fitted, shapes(4, seed=1)[0], angles=8)
    assert [movement.amount for movement in report.rotations] == list(range(0, 361, 45))
    assert max(movement.largest for movement in report.rotations[::2]) < 1e-4
    distance, lipschitz, sobolev, bandlimited = report.bounds
    assert ((distance < lipschitz) & (lipschitz < sobolev) & (sobolev < bandlimited)).all()
    assert len(distance) == len(report.deformations) > 2
    assert (distance.diff() > 0).all()
    assert len(stability_figure(report).axes) == 3


def test_the_report_finds_a_model_that_depends_on_the_angle():
    class TopOrBottom:
        def predict_proba(self, images):
            return np.stack([images[:, :8].sum((1, 2)), images[:, 8:].sum((1, 2))], 1) / images.sum()

    image = np.zeros((1, 16, 16))
    image[0, 2:5, 11:14] = 1  # top right: still on top after a counter-clockwise quarter turn
    report = stability_report(TopOrBottom(), image, angles=4)
    assert [movement.mean for movement in report.rotations] == pytest.approx([0, 0, 1, 1, 0], abs=1e-6)
    assert [movement.relabelled for movement in report.rotations] == [0, 0, 1, 1, 0]
    assert report.bounds is None
    assert len(stability_figure(report).axes) == 2


def test_from_a_folder_to_a_stability_figure(tmp_path, capsys):
    folder, model, figure = tmp_path / "images", tmp_path / "model.safetensors", tmp_path / "figure.png"
    for index, (image, label) in enumerate(zip(*shapes(18), strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image.clip(0, 1) * 255).astype(np.uint8)).save(folder / label / f"{index}.png")
    assert run("train", folder, "-o", model, "--model", "scattering") == 0
    assert run("predict", model, folder / "ring" / "2.png") == 0
    assert ",ring," in capsys.readouterr().out

    assert run("stability", model, folder, "-o", figure, "--angles", 4, "--limit", 5) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("360", "Sobolev", "5 of 18 images"))
    assert Image.open(figure).format == "PNG"

    before, victim = figure.read_bytes(), folder / "ring" / "2.png"
    (tmp_path / "cut.png").write_bytes(victim.read_bytes()[:60])
    for arguments, message in [
        ((tmp_path / "cut.png", "-o", figure), "cut.png"),
        ((folder, "-o", victim), "will not overwrite"),
        ((folder, "-o", model), "must end in"),
    ]:
        assert run("stability", model, *arguments) == 1
        assert message in capsys.readouterr().err
    assert figure.read_bytes() == before
