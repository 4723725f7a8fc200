import base64
import csv
import io
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.dummy import DummyClassifier

from rotsym_ext.cli import main
from rotsym_ext.data.folders import load_labelled
from rotsym_ext.learn.labelled import train_and_evaluate
from rotsym_ext.learn.scattering_svm import ScatteringClassifier
from rotsym_ext.studies.report import write_report
from rotsym_ext.studies.report.thumbnails import thumbnail
from rotsym_ext.text import printable

CLASSES = ("=1+1 $\\frac{$ {{7*7}}", "<img src=x onerror=alert(1)>\x1b[2J & 細胞")
NAME = '"><script>alert(1)<!--;@a\u202e'
TRAIN = "train", "data", "-o", "m.safetensors", "--model", "scattering", "--folds", 3


def rotsym(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


def draw(root, count, seed):
    """Bars and crosses. The first cross lies among the bars."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        pixels = rng.integers(0, 60, (16, 16), dtype=np.uint8)
        pixels[7:9, 2:14] = 255
        pixels[2:14, 7:9] |= np.uint8(255 * (index % 2))
        folder = root / CLASSES[index % 2 if index != 1 else 0]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{NAME}{index}.png")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def rows_of(path):
    with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
        return list(csv.DictReader(file))


def svg_texts(path):
    return ["".join(text.itertext()) for text in ElementTree.parse(path).iterfind(".//{*}text")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    draw(root / "data", 30, 0)
    draw(root / "test", 8, 1)
    Image.open(root / "data" / CLASSES[0] / f"{NAME}0.png").rotate(90).save(root / "test" / CLASSES[0] / "copy.bmp")
    arguments = "-o", root / "m.safetensors", "--test", root / "test", "--report", root / "report"
    assert rotsym("train", root / "data", *TRAIN[4:], *arguments) == 0
    return root


@pytest.fixture
def place(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "place"))


def test_the_table_has_a_row_for_each_image_and_the_wrong_label_is_the_most_doubtful(finished):
    rows = rows_of(finished / "report/images.csv")
    assert list(rows[0]) == ["path", "label", "predicted", "probability", "doubt"]
    assert sorted(row["path"] for row in rows) == sorted(map(str, finished.glob("data/*/*")))
    worst = max(rows, key=lambda row: float(row["doubt"]))
    assert worst["path"].endswith(f"{NAME}1.png") and (worst["label"], worst["predicted"]) == (
        f"'{CLASSES[0]}",
        CLASSES[1],
    )
    assert len(rows_of(finished / "report/test_images.csv")) == 9


def test_the_page_needs_no_other_file_names_no_folder_and_keeps_names_as_text(finished):
    page = Page(finished / "report/report.html")
    links = [value for name, value in page.attributes if name in ("src", "href")]
    assert all(link.startswith(("data:image/", "#")) for link in links) and finished.name not in page.text
    assert "script" not in page.tags and not any(name.startswith("on") for name, _ in page.attributes)
    assert all(printable(name) in page.text for name in CLASSES) and printable(NAME)[-20:] in page.text
    assert re.search(
        r"3-fold cross-validation error\s+3\.3%\s+95% interval 0\.6% to 16\.7%\s+1 of 30 images", page.text
    )
    for text in ("1 of the test images look like copies", "1 of 8 images", "precision", "scikit-learn", "gamma=1.0"):
        assert text in page.text
    shown = {base64.b64decode(link.partition(",")[2]) for link in links if link.startswith("data:image/svg")}
    assert shown == {path.read_bytes() for path in finished.glob("report/*.svg")} and len(shown) == 5
    assert svg_texts(finished / "report/confusion.svg").count(CLASSES[0]) == 2


def test_info_tells_how_a_model_was_trained_and_how_well_it_did(finished, capsys):
    assert rotsym("info", finished / "m.safetensors") == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "30 images, from data" in output and "\x1b" not in output
    assert "3-fold cross-validation error 3.3% (95% interval 0.6% to 16.7%): 1 of 30 images test set error" in output
    assert f"{CLASSES[0]} 16 100.0% 93.8% 100.0% 80.0%" in output


def test_class_names_are_printed_in_an_ascii_locale_too(finished, monkeypatch):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert rotsym("info", finished / "m.safetensors") == 0
    assert "細胞".encode() in stream.buffer.getvalue()


@pytest.mark.parametrize("name", ["version_1", "version_1_scattering"])
def test_info_tells_what_is_known_of_a_version_1_file(name, capsys):
    assert rotsym("info", Path(__file__).parents[1] / f"learn/{name}.safetensors") == 0
    assert re.search(r"input +1×12×12\n.*not recorded.*bar.*cross", capsys.readouterr().out, re.DOTALL)


@pytest.mark.usefixtures("place")
def test_a_report_replaces_the_last_one_and_is_never_data(capsys):
    Path("report/notes.txt").write_text("mine")
    shutil.move("report", "data")
    assert rotsym(*TRAIN[:-2], "--report", "data/report") == 0
    output = capsys.readouterr()
    assert "30 images of 2 classes" in output.err and "5-fold cross-validation" in output.out
    expected = "calibration.svg confusion.svg images.csv notes.txt report.html stability.svg"
    assert sorted(os.listdir("data/report")) == expected.split()


@pytest.mark.usefixtures("place")
@pytest.mark.parametrize("name", ["images.csv", "test_images.csv", "report.html", "confusion.svg"])
def test_a_file_that_the_user_has_edited_is_kept_and_named_before_any_fit(name, monkeypatch, capsys):
    monkeypatch.setattr(ScatteringClassifier, "fit", lambda *_, **__: pytest.fail("training began"))
    edited = b" " + Path("report", name).read_bytes()
    Path("report", name).write_bytes(edited)
    assert rotsym(*TRAIN, "--report", "report") == 1
    assert f"{name}: exists and is not" in capsys.readouterr().err and Path("report", name).read_bytes() == edited


@pytest.mark.usefixtures("place")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--report", "report/images.csv/inner"], "images.csv: exists and is not a folder"),
        (["-o", "new", "--report", "new"], "both"),
        (["--holdout", 0.3], "--holdout"),
        (["--crop", 0.5], "only to --model cnn"),
        (["--test", "absent", "--report", "new"], "absent"),
        (["--test", "data", "--report", "new"], "no test image is new"),
    ],
)
def test_faults_are_named_before_any_fit_and_leave_nothing(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(ScatteringClassifier, "fit", lambda *_, **__: pytest.fail("training began"))
    assert rotsym(*TRAIN, *arguments) == 1
    assert message in capsys.readouterr().err and not Path("new").exists()


@pytest.mark.usefixtures("place")
def test_a_file_name_that_is_not_unicode_keeps_its_bytes_in_the_table():
    name = os.fsdecode(b"caf\xe9.png")
    os.rename(f"data/{CLASSES[0]}/{NAME}1.png", f"data/{CLASSES[0]}/{name}")
    assert rotsym(*TRAIN, "--report", "a/b") == 0
    assert all(Path(row["path"]).exists() for row in rows_of("a/b/images.csv"))
    assert "caf\\udce9.png" in Page("a/b/report.html").text


@pytest.mark.usefixtures("place")
def test_the_model_may_go_into_the_reports_new_folder():
    assert rotsym(*TRAIN, "-o", "new/model", "--report", "new") == 0
    assert {"model", "report.html"} <= set(os.listdir("new"))


def test_the_page_stays_small_with_many_images_and_classes_which_sort_as_numbers(tmp_path):
    rng = np.random.default_rng(0)
    labels = [f"c{index % 100}" for index in range(10_000)]
    np.savez(tmp_path / "set.npz", images=rng.random((10_000, 8, 8), dtype=np.float32), labels=labels)
    data = load_labelled(tmp_path / "set.npz")
    data = type(data)(data.images[..., :2, :2], data.labels, None, data.preprocessing)  # spares the search for copies
    page = write_report(
        train_and_evaluate(DummyClassifier(strategy="stratified", random_state=0), data, folds=2), tmp_path
    )
    assert page.stat().st_size < 400_000 and len(rows_of(tmp_path / "images.csv")) == 10_000
    assert svg_texts(tmp_path / "confusion.svg")[:100] == labels[:100]
    with pytest.raises(ValueError, match="folds"):
        write_report(train_and_evaluate(DummyClassifier(), data, holdout=0.2), tmp_path)


@given(st.integers(1, 5), st.sampled_from([8, 41, 300]), st.floats(1e-6, 1e6), st.floats(0.01, 1))
def test_a_thumbnail_shows_a_speck_on_any_scale(channels, side, scale, crop):
    image = np.full((channels, side, side), -scale, np.float32)
    image[:, side // 2 - 1 : side // 2 + 2, side // 2 - 1 : side // 2 + 2] = 0
    picture = Image.open(io.BytesIO(thumbnail(image, None, crop)[1]))
    assert max(picture.size) <= 128 and (np.ptp(picture) > 100 or max(picture.size) <= 3)


@given(st.text(st.characters()), st.integers(1, 30))
def test_any_name_can_be_written_into_xml(name, length):
    element = ElementTree.Element("text")
    element.text = printable(name, length)
    assert (
        len(element.text) <= length
        and (ElementTree.fromstring(ElementTree.tostring(element)).text or "") == element.text
    )
