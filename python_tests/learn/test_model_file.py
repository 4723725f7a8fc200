import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.data.preprocessing import Preprocessing
from rotsym_ext.learn.image_model import ImageModel
from rotsym_ext.learn.model_file import KINDS, estimator_class, load_model, save_model

# Two-channel layers, trained to tell a bar from a cross. It must load, and answer the same, in every later release.
VERSION_1 = Path(__file__).with_name("version_1.safetensors")
IMAGES = np.random.default_rng(0).random((12, 3, 16, 16), dtype=np.float32)


@pytest.mark.parametrize("labels", [["é", "=b"], [-1, 7], [False, True]])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_comes_back_the_same(kind, labels, tmp_path):
    classifier = estimator_class(kind)(flip=True, random_state=0, **({"epochs": 1} if kind == "cnn" else {}))
    model = ImageModel(classifier.fit(IMAGES, labels * 6), Preprocessing(16, 3, "fractions"))
    save_model(model, tmp_path / "m")
    loaded = load_model(tmp_path / "m")
    assert loaded.preprocessing == model.preprocessing and loaded.classifier.flip
    assert repr(loaded.classifier.classes_.tolist()) == repr(sorted(labels))
    np.testing.assert_array_equal(loaded.classifier.predict_proba(IMAGES), classifier.predict_proba(IMAGES))
    light = load_model(tmp_path / "m", refittable=False).classifier
    np.testing.assert_array_equal(light.predict_proba(IMAGES), classifier.predict_proba(IMAGES))


def test_a_version_1_file_still_answers_the_same():
    images = np.zeros((2, 12, 12))
    images[:, 5:7, 2:10] = images[1, 2:10, 5:7] = 1
    classifier = load_model(VERSION_1).classifier
    assert isinstance(classifier, RotationInvariantClassifier)
    assert classifier.predict(images).tolist() == ["bar", "cross"]
    np.testing.assert_allclose(classifier.predict_proba(images)[:, 0], [0.92877, 0.14078], atol=1e-4)


def rewrite(**changes):
    def write(path):
        with safetensors.safe_open(VERSION_1, "pt") as file:
            header = json.loads(file.metadata()["rotsym"]) | changes
        safetensors.torch.save_file(safetensors.torch.load_file(VERSION_1), path, {"rotsym": json.dumps(header)})

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.touch(), "not a rotsym model"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-4] + b"oops"), "checksum"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not a rotsym model"),
        (lambda path: safetensors.torch.save_file({"weight": torch.ones(1)}, path), "not a rotsym model"),
        (lambda path: safetensors.torch.save_file({}, path, {"rotsym": "[]"}), "damaged"),
        (rewrite(version=2), "newer"),
        (rewrite(labels=["cross", "bar"]), "checksum"),
    ],
)
def test_other_files_are_refused_by_name(write, message, tmp_path):
    write(tmp_path / "odd.safetensors")
    with pytest.raises(ValueError, match=rf"odd\.safetensors: .*{message}"):
        load_model(tmp_path / "odd.safetensors")


def test_an_interrupted_save_leaves_the_old_model(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "m").write_bytes(b"the old model")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_model(load_model(VERSION_1), tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the old model"]
