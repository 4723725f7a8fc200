import json
import pickle
import sys

import pytest
import safetensors.torch
import torch
from tiny_backbones import save_tiny, transformers

from rotsym_ext.learn.backbone.checkpoint import MODEL_TYPES
from rotsym_ext.learn.backbone.features import TokenStatistics
from rotsym_ext.learn.backbone.pretrained import load_backbone


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", [*MODEL_TYPES, "clip"])
def test_each_type_computes_what_was_saved(kind, tmp_path):
    saved = save_tiny(kind, tmp_path)
    loaded = pickle.loads(pickle.dumps(load_backbone(tmp_path)))
    images = torch.rand(2, 3, loaded.side, loaded.side)
    saved = transformers.CLIPVisionModel.from_pretrained(tmp_path) if kind == "clip" else saved
    expected = saved((images - loaded.mean) / loaded.std, **loaded.call_options).hidden_states
    torch.testing.assert_close(loaded(images), expected)
    statistics = TokenStatistics(loaded)
    assert statistics(images).shape == (2, statistics.columns) and statistics(images).isfinite().all()
    assert not any("text_model" in key for key in loaded.checkpoint.tensors)


def test_shards_half_precision_and_the_processors_statistics_are_read(tmp_path):
    model = save_tiny("dinov2", tmp_path / "whole").bfloat16()
    model.save_pretrained(tmp_path / "parts", max_shard_size="10KB")
    (tmp_path / "parts/preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": 0.25}')
    loaded, images = load_backbone(tmp_path / "parts"), torch.rand(1, 3, 112, 112)
    expected = model.float()((images - 0.5) / 0.25, output_hidden_states=True).hidden_states
    torch.testing.assert_close(loaded(images), expected)
    assert loaded.checkpoint.name == "parts"


def test_timms_resnet_is_read_under_its_own_names(tmp_path):
    def layer(convolution, norm, *shape):
        values = {f"{norm}.{name}": torch.rand(shape[0]) for name in ("weight", "bias", "running_mean", "running_var")}
        weight = torch.rand(shape) / (shape[1] * shape[2] * shape[3])  # so that activations stay finite
        return {f"{convolution}.weight": weight, f"{norm}.num_batches_tracked": torch.tensor(1), **values}

    tensors, inputs = layer("conv1", "bn1", 64, 3, 7, 7) | {"fc.bias": torch.zeros(1000)}, 64
    for index, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        block = f"layer{index // 2 + 1}.{index % 2}"
        tensors |= layer(f"{block}.conv1", f"{block}.bn1", width, inputs, 3, 3)
        tensors |= layer(f"{block}.conv2", f"{block}.bn2", width, width, 3, 3)
        if width != inputs:
            tensors |= layer(f"{block}.downsample.0", f"{block}.downsample.1", width, inputs, 1, 1)
        inputs = width
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
    block = load_backbone(tmp_path).model.encoder.stages[3].layers[1]
    assert torch.equal(block.layer[1].convolution.weight, tensors["layer4.1.conv2.weight"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "config.json cannot be read"),
        (lambda folder: (folder / "config.json").write_text("[1]"), "config.json cannot be read"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "weights are damaged"),
        (lambda folder: configure(folder, model_type="bert"), "its type, bert, is not one of these: .*dinov2"),
        (lambda folder: (folder / "preprocessor_config.json").write_text('{"image_std": [0, 0, 0]}'), "not finite"),
        (lambda folder: (folder / "preprocessor_config.json").write_text('{"image_std": [1, 1]}'), "cannot be built"),
        (lambda folder: configure(folder, num_hidden_layers=3), "weights are missing"),
        (lambda folder: configure(folder, hidden_size=32), "cannot be built"),
        (lambda folder: configure(folder, num_channels=4), "cannot be built"),
        (lambda folder: configure(folder, num_hidden_layers=10**9), "num_hidden_layers is too large"),
        (lambda folder: configure(folder, hidden_size=30_000), "far more memory"),
        (lambda folder: configure(folder, image_size=30_000, patch_size=1), "far more memory"),
    ],
)
def test_a_bad_folder_is_named_with_its_fault(spoil, message, tmp_path):
    save_tiny("dinov2", tmp_path)
    spoil(tmp_path)
    with pytest.raises(ValueError, match=f"cannot use the backbone '{tmp_path}': .*{message}"):
        load_backbone(tmp_path)


def test_settings_that_name_code_or_downloads_are_ignored(tmp_path):
    save_tiny("dinov2", tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    foreign = {
        "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"},
        "attn_implementation": str(tmp_path),
        "_attn_implementation_internal": str(tmp_path),
        "quantization_config": {"quant_method": "bitsandbytes"},
        "transformers_weights": "custom.py",
    }
    configure(tmp_path, num_labels=10**10, **foreign)
    assert not foreign.keys() & load_backbone(tmp_path).model.config.to_dict().keys()
    assert not (tmp_path / "ran").exists()


def test_names_are_downloaded_without_pickles_or_code(tmp_path, monkeypatch):
    save_tiny("dinov2", tmp_path)
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, allow_patterns: asked.extend(allow_patterns) or tmp_path
    )
    assert load_backbone("owner/model").checkpoint.name == "owner/model"
    assert {pattern.rpartition(".")[2] for pattern in asked} == {"json", "safetensors"}


def test_a_wrong_name_a_failed_download_and_a_missing_extra_are_explained(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    for name in (tmp_path / "absent", ""):
        with pytest.raises(ValueError, match="neither a folder nor a model's name"):
            load_backbone(name)
    with pytest.raises(ValueError, match="give the folder"):
        load_backbone(__file__)
    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(ValueError, match=r"'owner/model'.*download from the Hugging Face Hub failed.*no route"):
        load_backbone("owner/model")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"the extra 'backbone' .*: pip install transformers"):
        load_backbone("owner/model")
