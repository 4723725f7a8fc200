import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from tiny_backbones import save_tiny

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.learn.backbone import fit
from rotsym_ext.learn.evaluation.votes import choose_rows
from rotsym_ext.learn.model_file import _checksum, load_model, save_model
from rotsym_ext.nn import Invariant


def spots(count, seed, channels=1):
    """Noise, with a bright spot in the last channel of every other image."""
    rng = np.random.default_rng(seed)
    images, labels = rng.uniform(0.1, 0.3, (count, channels, 24, 24)), np.arange(count) % 2
    centres = rng.integers(6, 18, (count, 2))
    for image, label, (row, column) in zip(images, labels, centres, strict=True):
        image[-1, row - 2 : row + 3, column - 2 : column + 3] += 0.6 * label
    return images, labels, centres


def quick(backbone, **options):
    defaults = {"epochs": 1, "crop": 1, "random_state": 0, "device": "cpu"}
    return RotationInvariantClassifier(backbone=backbone, **defaults | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny("dinov2", path := tmp_path_factory.mktemp("tiny"))
    return path


@pytest.fixture(scope="module")
def trained(folder):
    return quick(folder, flip=True).fit(*spots(40, 0)[:2])


def test_it_rescues_an_untrained_network(trained):
    images, labels, _ = spots(40, 1)
    assert trained.score(images, labels) == 1 and trained.backbone_.share > 0.5
    assert np.median(trained.predict_proba(images).max(1)) > 0.8


@pytest.mark.parametrize("kind", ["vit", "resnet"])
@pytest.mark.parametrize("flip", [False, True])
def test_turns_and_with_flip_mirrors_change_nothing(kind, flip, tmp_path, device):
    save_tiny(kind, tmp_path)
    images, labels, _ = spots(12, 0)
    model = quick(tmp_path, flip=flip, crop=0.7, device=device).fit(images[..., :21], labels)
    frames = torch.rand(3, *model.input_shape(), generator=torch.Generator().manual_seed(0))
    logits, probabilities = model.backbone_(frames), model.predict_proba(images[:3, ..., :21])
    torch.testing.assert_close(model.backbone_(frames.rot90(1, (2, 3))), logits, atol=1e-3, rtol=1e-4)
    features = [model.backbone_.invariant(model.backbone_.pictures(each)) for each in (frames, frames.flip(3))]
    assert torch.allclose(*features, atol=1e-4) == flip
    assert model.predict_proba(np.rot90(images[:3, ..., :21], axes=(2, 3))) == pytest.approx(probabilities, abs=1e-4)


@settings(max_examples=4)
@given(st.integers(1, 13), st.sampled_from([("uint8", 255), ("uint16", 4095), ("float32", 1e-3), ("float64", 1e6)]))
def test_any_channels_and_scale_reach_the_backbone(folder, channels, scale):
    images, labels, _ = spots(70, 0, channels)
    images = (images * scale[1]).astype(scale[0])
    backbone = quick(folder).fit(images[:40], labels[:40]).backbone_
    assert np.mean(backbone(torch.from_numpy(images[40:].astype("f"))).argmax(1).numpy() == labels[40:]) >= 0.8


def test_a_file_a_pickle_and_a_clone_answer_the_same(folder, tmp_path):
    images, labels, _ = spots(12, 0)
    model = quick(shutil.copytree(folder, tmp_path / "private/tiny")).fit(images, labels)
    copies = [clone(model).fit(images, labels)]
    save_model(model, tmp_path / "m")
    shutil.rmtree(tmp_path / "private")
    copies += [load_model(tmp_path / "m", refittable=each, device="cpu").classifier for each in (False, True)]
    for copy in (*copies, pickle.loads(pickle.dumps(model))):
        assert np.array_equal(copy.predict_proba(images), model.predict_proba(images))
    assert copies[-1].backbone == "tiny" and b"private" not in (tmp_path / "m").read_bytes()
    assert model.set_params(backbone=None).fit(images, labels).backbone_ is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model_type": "timm_backbone"}, "is not one of these"), ({"hidden_size": 30_000}, "far more memory")],
)
def test_a_files_settings_are_not_trusted(trained, changes, message, tmp_path):
    save_model(trained, tmp_path / "m")
    with safetensors.safe_open(tmp_path / "m", "pt") as file:
        header = json.loads(file.metadata()["rotsym"])
    tensors = safetensors.torch.load_file(tmp_path / "m")
    del header["checksum"]
    header["classifier"]["backbone"]["config"].update(changes)
    header["checksum"] = _checksum(header, tensors)
    safetensors.torch.save_file(tensors, tmp_path / "changed", {"rotsym": json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path / "changed")


def test_a_missing_extra_stops_a_fit_at_once_and_is_no_damage_to_a_file(trained, tmp_path, monkeypatch):
    save_model(trained, tmp_path / "m")
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr("rotsym_ext.learn.cnn.estimator.fit_network", None)
    with pytest.raises(ValueError, match="pip install"):
        clone(trained).fit(*spots(4, 0)[:2])
    with pytest.raises(ValueError, match="m: a backbone needs the extra"):
        load_model(tmp_path / "m")


def test_features_are_computed_once_for_each_image_and_model(tmp_path, monkeypatch):
    views, forward = [], Invariant.forward

    def counted(self, x):  # here and not in the backbone, which the wrapper also tries on noise
        views.append(len(x) * self.angles * (1 + self.flip))
        return forward(self, x)

    monkeypatch.setattr(Invariant, "forward", counted)
    images, labels, _ = spots(16, 5)
    for seed in (1, 2):
        save_tiny("vit", tmp_path, seed)
        for count in (12, 16):
            quick(tmp_path, flip=True).fit(images[:count], labels[:count])
        assert sum(views) == seed * 16 * 4


def test_a_large_set_keeps_its_small_classes_for_the_head(folder, monkeypatch):
    monkeypatch.setattr(fit, "_MAX_IMAGES", 16)
    rows = choose_rows(np.repeat([0, 1], [97, 3]), np.array([5, 6]), 16, np.random.default_rng(0))
    assert len(rows) == 16 and {5, 6, 97, 98, 99} <= set(rows)
    assert quick(folder).fit(*spots(40, 0)[:2]).score(*spots(20, 1)[:2]) > 0.9


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([0, 1], {}),
        ([0, 0, 0, 1, 1, 1], {"groups": [1] * 6}),
        ([0, 0, 0, 1, 1, 1], {"groups": [0, 0, 0, 1, 1, 1]}),
        ([0, 0, 1, 1, 2, 2], {"sample_weight": [1, 1e-6, 1e6, 1, 0, 0]}),
    ],
)
@pytest.mark.parametrize("contrast", [0, 1])
def test_sets_with_nothing_to_hold_out_are_fitted(folder, labels, options, contrast):
    images = contrast * spots(len(labels), 0)[0]
    assert quick(folder).fit(images, labels, **options).predict_proba(images).sum(1) == pytest.approx(1)


def test_evidence_lies_on_the_spot_and_turns_with_it(trained):
    images, _, centres = (each[1::2] for each in spots(8, 2))
    found = trained.explain(images)
    assert np.abs([(each.y, each.x) for each in found] - centres).max() <= 3
    (turned,) = trained.explain(np.rot90(images[:1], axes=(2, 3)))
    assert turned.heat == pytest.approx(np.rot90(found[0].heat), abs=0.01 * float(found[0].heat.max()))


def test_unfamiliar_images_are_marked_and_lose_their_confidence(trained):
    odd = np.random.default_rng(0).random((4, 1, 24, 24))
    assert trained.is_unfamiliar(odd).all() and trained.predict_proba(odd).max() <= 0.55 + 1e-9
    assert trained.is_unfamiliar(spots(40, 1)[0]).mean() <= 0.1
