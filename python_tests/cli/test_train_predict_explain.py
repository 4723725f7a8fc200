import csv
import io
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from rotsym_ext import RotationInvariantClassifier
from rotsym_ext.cli import main
from rotsym_ext.cli.rows import Rows
from rotsym_ext.learn.model_file import load_model
from rotsym_ext.studies.explanation import explain_file

LABELS = ("=bar", "[b]cross $^$")


def rotsym(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


def table(capsys):
    captured = capsys.readouterr()
    return list(csv.DictReader(io.StringIO(captured.out, newline=""))), captured.err


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for label in LABELS:
        (root / label).mkdir()
        for index in range(15):
            pixels = rng.integers(0, 40, (36, 48), dtype=np.uint8)
            pixels[16:20, 22:42] = 255
            if label == LABELS[1]:
                pixels[8:28, 30:34] = 255
            Image.fromarray(np.rot90(pixels, index)).save(root / label / f"slide{index // 3}_{index}.png")
    return root


@pytest.fixture(scope="module")
def model(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    assert rotsym("train", folder, "-o", path, "--size", 12, "--epochs", 30, "--holdout", 0) == 0
    return path


def test_train_reports_held_out_groups_and_scattering_shares_the_commands(folder, tmp_path, capsys):
    path = tmp_path / "m.safetensors"
    assert rotsym("train", folder, "-o", path, "--size", 16, "--model", "scattering", "--group", "^[^_]+") == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "Held-out error 0.0% (95% interval 0.0% to 79.3%): 0 of 6 images" in output
    assert f"#1 {LABELS[0]} 3 0 #2 {LABELS[1]} 0 3" in output
    assert rotsym("predict", path, folder / LABELS[1]) == 0
    assert {row["label"] for row in table(capsys)[0]} == {LABELS[1]}
    assert rotsym("explain", path, folder, "-o", tmp_path / "pictures") == 1
    assert "--model cnn" in capsys.readouterr().err


def test_train_names_an_image_under_two_labels(folder, tmp_path, capsys):
    data = shutil.copytree(folder, tmp_path / "data")
    Image.open(data / LABELS[0] / "slide0_1.png").transpose(Image.Transpose.ROTATE_90).save(data / LABELS[1] / "z.bmp")
    assert rotsym("train", data, "-o", tmp_path / "m", "--size", 16, "--model", "scattering") == 0
    assert re.search(r"rotsym: 1 image.*another label:\n.*slide0_1\.png \(=bar\) and .*z\.bmp", capsys.readouterr().err)


def test_groups_that_allow_no_fair_split_give_a_model_but_no_error_rate(folder, tmp_path, capsys):
    arguments = "--size", 16, "--model", "scattering", "--group", r"^slide0_0\.|^s"  # groups of 1 and 14
    assert rotsym("train", folder, "-o", tmp_path / "m", *arguments) == 0
    output = capsys.readouterr().out
    assert "not measured" in output and "Held-out error" not in output and (tmp_path / "m").exists()


def test_predict_labels_every_file(model, folder, capsys):
    assert rotsym("predict", model, folder) == 0
    rows, _ = table(capsys)
    assert list(rows[0]) == ["path", "label", "probability", "unfamiliar"]
    assert [row["label"] for row in rows] == ["'=bar"] * 15 + [LABELS[1]] * 15
    assert all(0.5 < float(row["probability"]) <= 1 for row in rows)


def test_predict_imports_no_slow_library_but_torch(model, folder):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from rotsym_main import main; main()"
    command = [sys.executable, "-c", script, "predict", model, folder]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "torch" in modules and not modules & {"sklearn", "scipy", "matplotlib", "tifffile", "torch._dynamo"}


def test_predict_goes_on_past_a_damaged_file_and_agrees_across_encodings(model, folder, tmp_path, capsys):
    with Image.open(folder / LABELS[1] / "slide0_0.png") as image:
        image.convert("RGB").save(tmp_path / "a.BMP")
        Image.fromarray(np.asarray(image) * np.uint16(257)).save(tmp_path / "c.tif")
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "d.png")
    (tmp_path / "b.png").write_bytes(b"cut")
    assert rotsym("predict", model, tmp_path) == 1
    rows, errors = table(capsys)
    assert len(rows) == 3 and len({(row["label"], row["probability"]) for row in rows}) == 1
    assert "b.png: damaged" in errors


def test_predict_checks_its_paths_before_printing(model, folder, tmp_path, capsys):
    for path, message in ((tmp_path / "absent", "no such file"), (tmp_path, "no images")):
        assert rotsym("predict", model, folder, path) == 1
        rows, errors = table(capsys)
        assert not rows and message in errors


def test_a_full_disk_under_the_output_is_named(model, folder, monkeypatch, capsys):
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(full))
        assert rotsym("predict", model, folder) == 1
        monkeypatch.undo()
    assert capsys.readouterr().err == "rotsym: standard output: No space left on device\n"


def test_a_set_too_large_for_memory_gets_one_line(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rotsym_ext.data.folders.gather", lambda *_: np.empty(2**60, np.uint8))
    assert rotsym("train", folder, "-o", tmp_path / "m") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in line and "EiB" in line


@pytest.mark.parametrize("cell", ["=1+1", "+a", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_formulas_stay_text(cell, capsys):
    Rows("a", "b", "c").write(cell, "-1", 'one,\r"two"')
    assert table(capsys)[0] == [{"a": f"'{cell}", "b": "-1", "c": 'one,\r"two"'}]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("cell", ["a;=1+1;.png", "a\t=1", "a\n@b", 'a;"=1"', "a; +1", "a,=1"])
def test_formulas_stay_text_under_any_separator(cell, separator, capsys):
    Rows(cell, cell, cell)
    printed = capsys.readouterr().out
    cells = [cell for row in csv.reader(io.StringIO(printed, newline=""), delimiter=separator) for cell in row]
    assert not any(cell.strip(' "').startswith(("=", "+", "@")) for cell in cells)
    assert next(csv.reader(io.StringIO(printed, newline="")))[0] == cell


def test_predict_marks_what_is_unlike_the_training_images(model, folder, tmp_path, capsys):
    with Image.open(folder / LABELS[1] / "slide0_0.png") as image:
        image.save(tmp_path / "a_usual.png")
        image.resize((96, 72)).save(tmp_path / "b_enlarged.png")
        Image.fromarray(np.tile(image, (20, 20))).save(tmp_path / "field.png")
    Image.new("L", (48, 36), 20).save(tmp_path / "empty.png")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 12), dtype=np.uint8)).save(tmp_path / "noise.png")
    assert rotsym("predict", model, tmp_path, "--device", "cpu") == 0
    rows, _ = table(capsys)
    assert [row["unfamiliar"] for row in rows] == ["", ""] + ["unfamiliar"] * 3
    assert [float(row["probability"]) <= 0.55 for row in rows] == [False, False, True, True, True]


@pytest.mark.parametrize("command", ["predict", "explain", "stability"])
def test_a_device_that_cannot_be_used_is_named(command, model, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert rotsym(command, model, folder, "--device", "gpu") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "'gpu'" in line and "available: cpu" in line


def test_explain_keeps_every_picture_and_its_output_is_never_data(model, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "data"))
    pictures = []
    for label in (*LABELS, LABELS[0]):
        assert rotsym("explain", model, f"./{label}/slide0_0.png") == 0
        pictures.append(table(capsys)[0][0]["picture"])
    assert pictures[0] == pictures[2] != pictures[1] and len(os.listdir("explanations")) == 2
    assert rotsym("stability", model, ".", "-o", f"{LABELS[0]}/plot.png", "--angles", 1, "--limit", 1) == 0
    os.mkdir("models")
    shutil.copy(model, "models")
    for _ in range(2):
        capsys.readouterr()
        assert rotsym("train", ".", "-o", "models/m", "--size", 12, "--epochs", 1, "--holdout", 0) == 0
        assert "30 images of 2 classes" in capsys.readouterr().err
    assert rotsym("predict", model, ".") == 0
    assert len(table(capsys)[0]) == 30


def test_a_picture_names_its_file(model, folder):
    path = folder / LABELS[1] / "slide0_0.png"
    texts = [text.get_text() for text in explain_file(load_model(model), path)._figure().texts]
    assert any(text.endswith(f"{LABELS[1]}/slide0_0.png") for text in texts)


def test_explain_draws_each_file_and_points_into_it(model, folder, tmp_path, capsys):
    assert rotsym("explain", model, *(folder / label / "slide0_0.png" for label in LABELS), "-o", tmp_path) == 0
    rows, _ = table(capsys)
    assert len({row["picture"] for row in rows}) == 2
    for row in rows:
        assert 20 <= float(row["x"]) <= 44 and 6 <= float(row["y"]) <= 30
        with Image.open(row["picture"]) as picture:
            red, _, blue = np.asarray(picture.convert("RGB"), dtype=int).T
        assert (red - blue > 40).sum() > 2000


def test_faults_are_reported_before_training_and_spoil_no_model(model, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(RotationInvariantClassifier, "fit", lambda *_, **__: pytest.fail("training began"))
    old, damaged = shutil.copy(model, tmp_path), shutil.copytree(folder, tmp_path / "damaged")
    (damaged / LABELS[1] / "z.jpg").touch()
    image = damaged / LABELS[0] / "slide0_0.png"
    for arguments, message in [
        ((folder, "-o", tmp_path / "absent" / "m"), "m: No such file"),
        ((folder, "-o", tmp_path), "Is a directory"),
        ((old, "-o", old), "expected a folder"),
        ((damaged, "-o", image), "overwrite"),
        ((damaged, "-o", old), "z.jpg"),
        ((folder, "-o", old, "--group", "slide"), "at least two groups"),
        ((folder, "-o", old, "--size", 2), "size"),
        ((folder, "-o", old, "--device", "cuda:99"), "'cuda:99'"),
    ]:
        assert rotsym("train", *arguments) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / model.name).read_bytes() == model.read_bytes()
