import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from PIL import Image

from rotsym_ext.learn.image_model import ImageModel
from rotsym_ext.learn.model_file import KINDS, _checksum, estimator_class, load_model, save_model

# Two-channel layers, trained to tell a bar from a cross. It must load, and answer the same, in every later release.
VERSION_1 = Path(__file__).with_name("version_1.safetensors")
IMAGES = np.random.default_rng(0).random((12, 3, 16, 16), dtype=np.float32)


@pytest.mark.parametrize("labels", [["é", "=b"], [-1, 7], [False, True]])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_comes_back_the_same(kind, labels, tmp_path):
    classifier = estimator_class(kind)(flip=True, random_state=0, **({"epochs": 1} if kind == "cnn" else {}))
    model = ImageModel.of(classifier.fit(IMAGES, labels * 6))
    save_model(model, tmp_path / "m")
    loaded = load_model(tmp_path / "m")
    assert loaded.preprocessing == model.preprocessing and loaded.classifier.flip
    assert repr(loaded.classifier.classes_.tolist()) == repr(sorted(labels))
    np.testing.assert_array_equal(loaded.classifier.predict_proba(IMAGES), classifier.predict_proba(IMAGES))
    light = load_model(tmp_path / "m", refittable=False).classifier
    np.testing.assert_array_equal(light.predict_proba(IMAGES), classifier.predict_proba(IMAGES))


@pytest.mark.parametrize(
    ("name", "expected"), [("version_1", [0.92877, 0.14078]), ("version_1_scattering", [0.93287, 0.06961])]
)
def test_a_version_1_file_still_answers_the_same(name, expected, tmp_path):
    images = np.zeros((2, 12, 12))
    images[:, 5:7, 2:10] = images[1, 2:10, 5:7] = 1
    for index, image in enumerate(images):
        Image.fromarray(np.uint8(255 * image)).save(tmp_path / f"{index}.png")
    model = load_model(VERSION_1.with_stem(name))
    save_model(model, tmp_path / "again")
    for each in (model, load_model(tmp_path / "again")):
        assert isinstance(each.classifier, estimator_class(each.classifier.KIND))
        np.testing.assert_allclose(each.classifier.predict_proba(images)[:, 0], expected, atol=1e-4)
        _, labels, probabilities = zip(*each.predict([tmp_path]), strict=True)
        assert labels == ("bar", "cross")
        np.testing.assert_allclose(probabilities, [expected[0], 1 - expected[1]], atol=1e-4)
    with pytest.raises(ValueError, match="train it again"):
        model.classifier.is_unfamiliar(images)
    Image.fromarray(np.float32(255 * images[0])).save(tmp_path / "counts.tif")
    with pytest.raises(ValueError, match=r"0 to 255, but .* 0 to 1"):
        model.preprocessing.read(tmp_path / "counts.tif")


@pytest.mark.parametrize("shape", [(16, 16), (12, 20), (80, 80)])
@pytest.mark.parametrize("kind", KINDS)
def test_an_estimator_fitted_on_arrays_is_saved_and_then_reads_files(kind, shape, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(8, *shape), dtype=np.uint8)
    classifier = estimator_class(kind)(random_state=0, **({"epochs": 1} if kind == "cnn" else {}))
    with pytest.raises(ValueError, match="not been fitted"):
        save_model(classifier, tmp_path / "m")
    save_model(classifier.fit(images, np.arange(8) % 2), tmp_path / "m")
    for index, image in enumerate(images):
        Image.fromarray(np.rot90(image, index)).save(tmp_path / f"{index}.png")
    found = [each.probability for each in load_model(tmp_path / "m").predict([tmp_path])]
    np.testing.assert_allclose(found, classifier.predict_proba(images).max(1), atol=1e-3)


def test_the_documented_modules_need_no_import_of_their_own():
    names = "data.images data.folders learn.labelled learn.model_file studies.explanation ops.reference"
    script = (
        f"import operator, rotsym_ext as rs; operator.attrgetter(*{names.split()})(rs); print(hasattr(rs.data, 'x'))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("name", "part", "change"),
    [
        ("version_1", "architecture", {"side": 16_384, "strides": [4096, 1]}),
        ("version_1_scattering", None, {"image_shape": [1, 16_384, 16_384]}),
    ],
)
def test_a_file_that_claims_huge_images_is_refused(name, part, change, tmp_path):
    with safetensors.safe_open(VERSION_1.with_stem(name), "pt") as file:
        header = json.loads(file.metadata()["rotsym"])
    tensors = safetensors.torch.load_file(VERSION_1.with_stem(name))
    del header["checksum"]
    header["classifier"].get(part, header["classifier"]).update(change)
    header["checksum"] = _checksum(header, tensors)
    safetensors.torch.save_file(tensors, tmp_path / "m", {"rotsym": json.dumps(header)})
    with pytest.raises(ValueError, match="16384 are past a model file's limit"):
        load_model(tmp_path / "m")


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
        (rewrite(version=3), "newer"),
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

    (tmp_path / "m").write_bytes(VERSION_1.read_bytes())
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_model(load_model(VERSION_1), tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [VERSION_1.read_bytes()]
