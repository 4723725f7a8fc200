import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rotsym_ext
from rotsym_ext.cli import main
from rotsym_ext.data.images import from_array
from rotsym_ext.data.preprocessing import Preprocessing
from rotsym_ext.data.value_range import Encoding, ValueRange
from rotsym_ext.learn.export import export_onnx, onnx_file
from rotsym_ext.learn.export.metadata import describe_preprocessing
from rotsym_ext.learn.model_file import load_model

PAGE = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")
(SCRIPT,) = re.findall(r'^```python title="classify.py"\n(.*?)^```', PAGE, re.MULTILINE | re.DOTALL)


def rotsym(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("export"), np.random.default_rng(0)
    for index in range(24):
        pixels = rng.integers(0, 60, (30, 38, 3), dtype=np.uint8)
        pixels[12:18, 10:28, index % 3] = 250
        (folder := root / "data" / ("é", "10", "2")[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    Image.new("L", (50, 20), 200).save(root / "blank.png")
    options = "--size", 12, "--crop", 0.5, "--flip", "--epochs", 3, "--holdout", 0
    assert rotsym("train", root / "data", "-o", root / "m", *options) == 0
    assert rotsym("export", root / "m", "-o", root / "data/m.onnx", "--check", root / "data") == 0
    return root


def test_size_and_crop_set_the_network_and_the_frames(root):
    model = load_model(root / "m")
    assert (model.classifier.crop_, model.classifier.size_, model.preprocessing.side) == (0.5, 12, 24)


def test_a_stranger_gets_the_answers_of_predict_without_this_package_or_torch(root):
    files = [*sorted(root.glob("data/*/*")), root / "blank.png"]
    script = f"import sys; sys.modules.update(torch=None, rotsym_ext=None, onnx=None)\n{SCRIPT}"
    command = [sys.executable, "-X", "utf8", "-c", script, root / "data/m.onnx", *files]
    lines = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.splitlines()
    expected = list(load_model(root / "m").predict(files))
    assert expected[-1].unfamiliar and not expected[0].unfamiliar
    for line, answer in zip(lines, expected, strict=True):
        _, label, probability = line.rsplit(",", 2)
        assert label == answer.label and float(probability) == pytest.approx(answer.probability, abs=2e-4)


def test_a_backbone_is_trained_described_and_exported_with_the_cnn(root, tmp_path, capsys):
    from tiny_backbones import save_tiny

    save_tiny("dinov2", tmp_path / "tiny")
    options = "--size", 12, "--crop", 1, "--epochs", 1, "--holdout", 0, "--backbone", tmp_path / "tiny"
    assert rotsym("train", root / "data", "-o", tmp_path / "m", *options) == 0
    assert re.search(r"whole frame, at 12 px\nBackbone: tiny, with \d+% of the vote", capsys.readouterr().out)
    model = load_model(tmp_path / "m")
    model.classifier.backbone_.votes.fill_(1)
    assert export_onnx(model, tmp_path / "m.onnx", model.preprocessing.load(root / "data")) < 1e-4
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in tmp_path.glob("m*"))


@given(
    st.tuples(st.integers(4, 60), st.integers(4, 60), st.sampled_from([1, 3])),
    st.sampled_from([1, 3]),
    st.integers(8, 50),
    st.sampled_from([(None, 0.0), (40, 1.0), (55, 0.6)]),
    st.sampled_from([np.uint8, np.uint16]),
)
def test_the_documented_preprocessing_is_the_models(shape, channels, side, sizes, dtype):
    full, names = np.iinfo(dtype).max, {}
    exec(SCRIPT.partition("\nmodel, ")[0], names)
    values = ValueRange(Encoding.of_file(full, None), 0, 1, 0.5, 0.9)
    preprocessing = Preprocessing(side, channels, values, full_size=sizes[0], size_power=sizes[1])
    pixels = np.random.default_rng(0).integers(full, size=shape, dtype=dtype)
    found = names["prepare"](pixels, json.loads(json.dumps(describe_preprocessing(preprocessing))))
    np.testing.assert_allclose(found, preprocessing.prepare(from_array(pixels, "a"), "a").pixels, atol=1e-4)


def test_the_file_is_valid_whole_and_names_no_folder(root):
    path = root / "data/m.onnx"
    onnx.checker.check_model(path, full_check=True)
    assert [each.name for each in root.glob("data/m*")] == ["m.onnx"]
    folders = root, Path(rotsym_ext.__file__).parent, Path(torch.__file__).parent
    assert not any(str(folder).encode() in path.read_bytes() for folder in folders)
    session = onnxruntime.InferenceSession(path)
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [
        ["batch", 3, 24, 24],
        ["batch", 3],
    ]


def test_a_file_that_disagrees_with_the_model_is_not_saved(root, tmp_path, monkeypatch):
    content, model = (root / "data/m.onnx").read_bytes(), load_model(root / "m")
    monkeypatch.setattr(onnx_file, "_convert", lambda *_: content)
    for _ in range(2):  # the second replaces the first
        assert export_onnx(model.classifier, tmp_path / "a.onnx") < 1e-5
    model.classifier.network_.linear.weight.mul_(0.8)
    with pytest.raises(ValueError, match="not saved"):
        export_onnx(model, tmp_path / "b.onnx")
    assert not (tmp_path / "b.onnx").exists()


def test_onnx_runtime_is_imported_only_once_its_telemetry_is_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    seen = {}
    with monkeypatch.context() as patch:
        patch.setattr("importlib.import_module", lambda name: seen.update({name: os.getenv("ORT_DISABLE_TELEMETRY")}))
        onnx_file._check_libraries()
    assert seen["onnxruntime"] == "1"


def test_what_cannot_be_exported_says_so_and_replaces_nothing(root, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    theirs = onnx.helper.make_model(onnx.GraphProto(), producer_name="pytorch").SerializeToString()
    (tmp_path / "theirs.onnx").write_bytes(theirs)
    for model, name, message in [
        (Path(__file__).with_name("version_1_scattering.safetensors"), "a.onnx", "scattering model cannot be exported"),
        (root / "m", "theirs.onnx", "will not overwrite"),
        (root / "m", "a.safetensors", "*.onnx"),
        (root / "m", "absent/a.onnx", "No such file"),
        (root / "m", "a.onnx", "pip install onnx onnxruntime onnxscript"),
    ]:
        assert rotsym("export", model, "-o", tmp_path / name) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [theirs]
