import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter, rotate

from rotsym_ext.data import make_squares
from rotsym_ext.learn.familiarity import Familiarity, texture
from rotsym_ext.learn.model_file import KINDS, estimator_class, load_model, save_model


def cells(count, seed):
    """Round and long blobs of varying size on a noisy ground."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    points = (np.add.outer(1j * np.arange(32), np.arange(32)) - 15.5 - 15.5j) * np.exp(
        2j * np.pi * rng.random((count, 1, 1))
    )
    radii = np.hypot(points.real / (1 + labels[:, None, None]), points.imag) / rng.uniform(3, 5, (count, 1, 1))
    return 0.2 + rng.uniform(0.4, 0.6, (count, 1, 1)) * np.exp(-(radii**4)) + rng.normal(0, 0.03, radii.shape), labels


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    options = {"epochs": 6} if request.param == "cnn" else {}
    return estimator_class(request.param)(random_state=0, device="cpu", **options).fit(*cells(100, 0))


def test_ordinary_images_are_familiar_and_keep_their_confidence(model):
    images, _ = cells(200, 1)
    assert model.is_unfamiliar(images).mean() <= 0.05
    assert np.median(model.predict_proba(images).max(1)) > 0.8


@pytest.mark.parametrize("order", [0, 1, 3])
def test_turning_an_image_does_not_make_it_unfamiliar(model, order):
    images = rotate(cells(100, 1)[0], 33, axes=(1, 2), reshape=False, order=order, mode="reflect")
    assert model.is_unfamiliar(images).mean() <= 0.05


ODD = {
    "blank": lambda rng: np.linspace(0, 1, 20)[:, None, None] * np.ones((32, 32)),
    "ground": lambda rng: rng.normal(0.2, 0.03, (20, 32, 32)),
    "noise": lambda rng: rng.random((20, 32, 32)),
    "clouds": lambda rng: gaussian_filter(rng.normal(0.35, 0.7, (20, 32, 32)), 2, axes=(1, 2)),
    "squares": lambda rng: make_squares(20, 32)[0].numpy(),
    "inverted": lambda rng: 1 - cells(20, 2)[0],
    "field": lambda rng: cells(80, 2)[0][:, ::2, ::2].reshape(20, 2, 2, 16, 16).swapaxes(2, 3).reshape(20, 32, 32),
}


@pytest.mark.parametrize("name", ODD)
def test_other_images_are_marked_and_get_no_confident_probability(model, name):
    images = ODD[name](np.random.default_rng(0))
    probabilities = model.predict_proba(images)
    assert model.is_unfamiliar(images).all() and probabilities.max() <= 0.55
    np.testing.assert_allclose(probabilities.sum(1), 1)


def test_the_marks_survive_a_model_file(model, tmp_path):
    images = np.concatenate([cells(4, 3)[0], np.zeros((1, 32, 32))])
    save_model(model, tmp_path / "m")
    assert load_model(tmp_path / "m", refittable=False).classifier.is_unfamiliar(images).tolist() == [0, 0, 0, 0, 1]


@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 30), st.integers(1, 30))
def test_textures_ignore_quarter_turns_and_mirrors(channels, height, width):
    images = torch.randn(2, channels, height, width, generator=torch.Generator().manual_seed(0))
    for moved in (images.rot90(1, (2, 3)), images.flip(-1)):
        torch.testing.assert_close(texture(moved), texture(images))


@settings(max_examples=15)
@given(st.integers(30, 300), st.integers(4, 600), st.integers(1, 4), st.integers(0, 2))
def test_the_limit_holds_for_few_rows_copies_and_junk(count, columns, copies, junk):
    rows = torch.randn(count + 400, columns, generator=torch.Generator().manual_seed(count)) / torch.arange(
        1, columns + 1
    )
    train, test = rows[:count].clone(), rows[count:]
    train[:junk] *= 8
    train, folds = train.repeat(copies, 1), np.tile(np.arange(count) % 5, copies)
    familiarity = Familiarity.fit(train, train, folds, count)
    assert familiarity(test, test).float().mean() <= 0.05
    assert familiarity(test + 10, test).all() and familiarity(test, test + 10).all()
