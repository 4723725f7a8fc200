import io
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from rotsym_ext.cli import main
from rotsym_ext.data.listing import find_images
from rotsym_ext.outputs import FIGURE_SUFFIXES, check_figure_path
from rotsym_ext.studies.figures import save_figure

TESTS = Path(__file__).parent
MODEL = TESTS / "learn/version_1.safetensors"
STUDY = "reproduce squares --resolution 32 --samples 10 --models f4 --epochs 1 --test-images 10 -j 1"


def rotsym(command):
    with pytest.raises(SystemExit) as ended:
        main(command.split())
    return ended.value.code


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODEL, "model")
    for index, image in enumerate(np.random.default_rng(0).integers(256, size=(4, 12, 12), dtype=np.uint8)):
        Path("data", str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"data/{index % 2}/{index}.png")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train data", "test.npz"),
        ("train data", "thesis.docx"),
        ("train data", "notes"),
        ("train data", "weights.safetensors"),
        ("stability model data", "photo.png"),
        ("stability model data", "paper.pdf"),
        ("demo", "photo.jpg"),
        ("demo", "drawing.svg"),
        ("explain model data", "notes"),
        (STUDY, "notes"),
    ],
)
@pytest.mark.parametrize("linked", [False, True])
def test_no_command_replaces_a_file_of_the_users(command, name, linked, capsys):
    Path("real" if linked else name).write_text("years of work")
    if linked:
        Path(name).symlink_to("real")
    assert rotsym(f"{command} -o {name}") == 1
    assert name in capsys.readouterr().err and Path(name).read_text() == "years of work"


@pytest.mark.parametrize("name", ["x.onnx", "x.PT", "x.npz", "x.png", "x.csv"])
def test_a_model_is_not_saved_under_another_formats_name(name, capsys):
    assert rotsym(f"train data -o {name}") == 1
    assert "*.safetensors" in capsys.readouterr().err and not Path(name).exists()


def test_a_model_is_replaced_unless_it_is_read_only(capsys):
    Path("model").chmod(0o444)
    assert rotsym("train data -o model --epochs 1 --holdout 0") == 1
    assert "model: The file is read-only" in capsys.readouterr().err
    assert Path("model").read_bytes() == MODEL.read_bytes()
    Path("model").chmod(0o644)
    assert rotsym("train data -o model --epochs 1 --holdout 0") == 0
    assert Path("model").read_bytes() != MODEL.read_bytes()


@pytest.mark.parametrize("suffix", FIGURE_SUFFIXES)
def test_a_figure_is_valid_and_is_ours_until_it_is_edited(suffix):
    path = Path(f"data/0/figure{suffix}")
    for width in (1, 2):
        save_figure(Figure((width, 1)), path, dpi=10)
    content = path.read_bytes()
    if suffix == ".svg":
        assert ElementTree.fromstring(content).get("width") == "144pt"
    elif suffix != ".pdf":
        Image.open(io.BytesIO(content)).verify()
        assert np.asarray(Image.open(io.BytesIO(content))).shape[:2] == (10, 20)
    assert len(list(find_images(["data"]))) == 4
    path.write_bytes(content[:50] + b" " + content[50:])
    with pytest.raises(ValueError, match="not a figure as rotsym drew it"):
        check_figure_path(path)


def test_a_released_study_is_resumed_and_is_not_a_class(capsys):
    study = shutil.copytree(TESTS / "studies/released_study", Path("data/study"))
    (first,) = (study / "runs").iterdir()
    record = first.read_bytes()
    (study / "table.md").chmod(0o444)
    assert rotsym(f"{STUDY} -o {study} --runs 2") == 1
    assert "table.md: The file is read-only" in capsys.readouterr().err and len(list(first.parent.iterdir())) == 1
    (study / "table.md").chmod(0o644)
    assert rotsym("train data -o model --epochs 1 --holdout 0") == 0
    assert "4 images of 2 classes" in capsys.readouterr().err
    assert rotsym(f"{STUDY} -o {study} --runs 2") == 0
    assert first.read_bytes() == record and "|    2 |" in (study / "table.md").read_text()
