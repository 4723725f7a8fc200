import re

import numpy as np
import pytest
from PIL import Image

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.cli import main
from rotsym_ext.data.folders import load_labelled
from rotsym_ext.learn.labelled import train_model
from rotsym_ext.learn.model_file import load_model
from rotsym_ext.studies.explanation import explain_file

SIDE = 64
PLANE = np.add.outer(1j * np.arange(SIDE), np.arange(SIDE)) - (SIDE - 1) / 2 * (1 + 1j)


def blob(rng, centre, elongation):
    z = (PLANE - centre) * np.exp(2j * np.pi * rng.random())
    return np.exp(-((z.real / 2.5) ** 2 / elongation + (z.imag / 2.5) ** 2 * elongation))


def scenes(labels, seed):
    """Among others of both shapes, the central blob is long in class 1 and else round. Class 2 has a dark one too."""
    rng, images = np.random.default_rng(seed), []
    for label in labels:
        places = rng.uniform(22, 30, 7) * np.exp(2j * np.pi * rng.random(7))
        image = blob(rng, 0, 1.6 if label == 1 else 1) + rng.normal(0, 0.08, PLANE.shape)
        image += sum(rng.uniform(0.5, 2) * blob(rng, place, rng.uniform(1, 3)) for place in places[1:])
        images.append(image - 3 * (label == 2) * blob(rng, 29 * places[0] / abs(places[0]), 1))
    return np.float32(images)


def quick(**options):
    return RotationInvariantClassifier(**{"epochs": 1, "random_state": 0, "device": "cpu", **options})


def save(images, labels, root):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.float32(image)).save(root / str(label) / f"{index}.tif")
    return root


def test_train_finds_a_small_central_object_says_so_and_explains_on_the_whole_file(tmp_path, capsys):
    labels = np.arange(60) % 2
    root = save(scenes(labels, 0), labels, tmp_path / "data")
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(root), "-o", str(tmp_path / "m"), "--epochs", "1", "--holdout", "0"])
    model, printed = load_model(tmp_path / "m"), re.search(r"central (\d+)% .* at (\d+) px", capsys.readouterr().out)
    crop = model.classifier.crop_
    assert crop < 0.7 and tuple(map(int, printed.groups())) == (round(100 * crop), round(crop * SIDE))
    assert model.classifier.score(scenes(labels, 1), labels.astype(str)) >= 0.95
    found = explain_file(model, root / "1/1.tif")
    assert found.size == found.evidence.heat.shape == (SIDE, SIDE)
    assert np.hypot(found.x - SIDE / 2, found.y - SIDE / 2) < 6


@pytest.mark.parametrize("count", [30, 6, 1])
def test_a_class_near_the_border_is_not_cropped_away_however_rare(count):
    labels = np.r_[np.arange(60) % 2, [2] * count]
    model = quick().fit(scenes(labels, 0), labels)
    assert model.crop_ == 1
    if count > 1:
        assert model.score(scenes([2] * 20, 1), [2] * 20) >= 0.9


def test_labels_that_mean_nothing_leave_the_whole_frame():
    assert quick().fit(scenes([0] * 40, 0), np.arange(40) % 2).crop_ == 1


@pytest.mark.parametrize(
    ("options", "chosen"),
    [({"crop": 1}, (1, 64)), ({"crop": 0.75}, (0.75, 48)), ({"crop": 0.75, "max_size": 20}, (0.75, 20))],
)
def test_a_given_crop_and_size_are_kept(options, chosen):
    labels = np.arange(24) % 2
    model = quick(**options).fit(scenes(labels, 0), labels)
    assert (model.crop_, model.size_) == chosen


def test_the_size_of_an_object_in_pixels_is_evidence(tmp_path):
    """Each file is cut closely around its disc, so the classes would look alike if each filled the frame."""
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    ramps = [np.linspace(-1, 1, side) for side in rng.integers(24, 30, 60) + 14 * labels]
    discs = [np.exp(-((np.hypot(ramp, ramp[:, None]) / 0.7) ** 4)) * rng.uniform(0.5, 1) for ramp in ramps]
    model = train_model(quick(), load_labelled(save(discs[:40], labels[:40], tmp_path / "old")))
    answers = list(model.predict([save(discs[40:], labels[40:], tmp_path / "new")]))
    assert [each.label for each in answers] == ["0"] * 10 + ["1"] * 10
