import csv
import io
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from rotsym_ext.cli import main
from rotsym_ext.data.folders import load_labelled
from rotsym_ext.learn.labelled import train_model
from rotsym_ext.learn.model_file import load_model, save_model
from rotsym_ext.learn.scattering_svm import ScatteringClassifier

SIZES = {"10": 24, "2": 12, "=1": 17}
OBJECTS = [(f"f{i % 5}.png", list(SIZES)[i % 3], 20.5 + 30 * (i // 5), 19.25) for i in range(30)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Discs whose class is their size, which their crops share."""
    root, rng = tmp_path_factory.mktemp("fields"), np.random.default_rng(0)
    fields, (rows, columns) = {name: rng.integers(0, 30, (40, 200)) for name, *_ in OBJECTS}, np.indices((40, 200))
    for name, label, x, y in OBJECTS:
        fields[name][np.hypot(rows - y, columns - x) < 0.35 * SIZES[label]] += 200
    for name, field in fields.items():
        Image.fromarray(field.astype(np.uint8)).save(root / name)
    lines = (f"{name},{label},{x},{y},{SIZES[label]}\n" for name, label, x, y in OBJECTS)
    (root / "t.csv").write_text("path,label,x,y,size\n" + "".join(lines))
    save_model(train_model(ScatteringClassifier(random_state=0), load_labelled(root / "t.csv")), root / "m")
    return root


def predict(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["predict", *map(str, arguments)])
    captured = capsys.readouterr()
    return ended.value.code, list(csv.DictReader(io.StringIO(captured.out))), captured.err


def test_each_object_gets_a_row_in_the_tables_order(folder, capsys):
    code, rows, errors = predict(capsys, folder / "m", folder / "t.csv", "--all")
    assert (code, errors) == (0, "")
    assert list(rows[0]) == ["path", "label", "probability", "unfamiliar", "x", "y", "size", "p_2", "p_10", "p_=1"]
    for row, (name, label, x, y) in zip(rows, OBJECTS, strict=True):
        assert (row["path"], row["label"].lstrip("'")) == (str(folder / name), label)
        assert (row["x"], row["y"], row["size"], row[f"p_{label}"]) == (
            str(x),
            str(y),
            str(SIZES[label]),
            row["probability"],
        )
        assert sum(float(row[f"p_{name}"]) for name in SIZES) == pytest.approx(1, abs=1e-3)


def test_python_gives_what_the_classifier_does_for_the_loaded_images(folder):
    model = load_model(folder / "m")
    assert model.preprocessing == load_labelled(folder / "t.csv").preprocessing
    found = list(model.predict(folder / "t.csv"))
    expected = model.classifier.predict_proba(model.preprocessing.load([folder / "t.csv"]))
    np.testing.assert_allclose([each.probabilities for each in found], expected, atol=1e-6)
    assert [each.place[:2] for each in found] == [row[2:] for row in OBJECTS]


def test_sources_mix_and_a_bad_row_or_table_costs_only_itself(folder, tmp_path, capsys):
    np.savez(tmp_path / "a.npz", images=np.asarray(Image.open(folder / "f0.png"))[None, 8:32, 9:33])
    (tmp_path / "notes.txt").write_text("Tuesday")
    (tmp_path / "t.tsv").write_text(f"path\tx\ty\nabsent.png\t1\t1\n{folder}/f0.png\t900\t1\n{folder}/f2.png\t20\t19\n")
    code, rows, errors = predict(capsys, folder / "m", *sorted(tmp_path.iterdir()))
    assert [(row["path"], row["label"], row["x"]) for row in rows] == [
        (f"{tmp_path}/a.npz[0]", "10", ""),
        (f"{folder}/f2.png", "'=1", "20"),
    ]
    assert code == 1 and all(cause in errors for cause in ("notes.txt: found no header", "row 2: ", "row 3: "))


def test_a_terminal_gets_progress_and_counts_while_the_rows_go_to_their_file(folder, tmp_path):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "rotsym_ext.cli", "predict", folder / "m", *[folder / "t.csv"] * 10]  # two batches
    with open(tmp_path / "out.csv", "w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=terminal, env={**os.environ, "TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(reader, "rb", buffering=0) as screen:  # it ends in an error once the process has gone
        while block := screen.read(4096):
            shown += block
    assert process.wait() == 0 and len((tmp_path / "out.csv").read_text().splitlines()) == 301
    assert b"Predicting" in shown and b"f0.png" not in shown
    assert " ".join(shown.decode().split()).endswith("100 33.3% 2 100 33.3% 10 100 33.3% =1")
    with pytest.raises(ValueError, match="rotsym wrote it"):
        load_labelled(tmp_path / "out.csv")
