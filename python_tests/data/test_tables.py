import re
import threading
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.dummy import DummyClassifier
from threadpoolctl import threadpool_info

from rotsym_ext.data import readers, sheets
from rotsym_ext.data.entries import Place
from rotsym_ext.data.folders import load_labelled, load_test
from rotsym_ext.data.labels import class_order
from rotsym_ext.data.objects import cut
from rotsym_ext.data.picture import Picture
from rotsym_ext.data.sources import find_entries
from rotsym_ext.data.table_numbers import Numbers
from rotsym_ext.learn.labelled import train_model

pytestmark = pytest.mark.filterwarnings("error")

FIELDS = np.random.default_rng(0).integers(0, 256, (5, 60, 1300), dtype=np.uint8)
HEADER = ["path", "label", "x", "y", "size"]
ROWS = [[f"fields/é{i % 5}.png", "ab"[i % 2], 1200.25 - 100 * i, 20 + i, 16] for i in range(10)]
CROPS = np.array([FIELDS[i % 5, None, 12 + i : 28 + i, 1193 - 100 * i : 1209 - 100 * i] for i in range(10)]) / 255


def text(rows=(HEADER, *ROWS), delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def write(folder, content, name="t.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def workbook(folder, **tables):
    book = openpyxl.Workbook()
    for title, rows in tables.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(folder / "t.xlsx")
    return folder / "t.xlsx"


def relabelled(labels):
    return text([HEADER, *([row[0], labels[i % len(labels)], *row[2:]] for i, row in enumerate(ROWS))])


def assert_is_the_table(data):
    np.testing.assert_allclose(data.images, CROPS, atol=1e-6)
    assert data.labels.tolist() == list("ab") * 5
    assert data.places.tolist() == [row[2:] for row in ROWS]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "fields").mkdir()
    for index, field in enumerate(FIELDS):
        Image.fromarray(field).save(tmp_path / "fields" / f"é{index}.png", compress_level=0)
    return tmp_path


def test_objects_are_cut_in_the_rows_order_and_each_field_is_decoded_once(folder, monkeypatch):
    decoded, read = [], readers.read_image
    monkeypatch.setattr(readers, "read_image", lambda path: decoded.append(path) or read(path))
    data = load_labelled(write(folder, text()))
    assert_is_the_table(data)
    assert len(decoded) == 5
    assert data.names == [str(folder / row[0]) for row in ROWS]
    assert np.unique(data.groups, return_inverse=True)[1].tolist() == [0, 1, 2, 3, 4] * 2
    assert data.describe(1) == f"{folder}/fields/é1.png at x 1100.25, y 21"
    np.testing.assert_array_equal(data.preprocessing.load(folder / "t.csv"), data.images)


SAVED_AS = {
    "semicolons and decimal commas": text(delimiter=";").replace(".25", ",25"),
    "thousands": text(delimiter=";").replace(".25", ",25").replace("1200", "1.200").replace("1100", "1 100"),
    "quoted thousands": text().replace("1200.25", '"1,200.25"'),
    "tabs": text(delimiter="\t"),
    "mark and CRLF": "\ufeff" + text().replace("\n", "\r\n"),
    "CR": text().replace("\n", "\r"),
    "title": 'sep=,\n"Path; label, 5 µm\npath\n,,,,\n' + text(),
    "title in another encoding": "5 µm\n".encode("cp1252") + text().encode(),
    "empty rows": text().replace("\n", "\n,,,,\n\n"),
    "case": text([[name.upper() for name in HEADER], *([row[0].upper(), *row[1:]] for row in ROWS)]),
    "backslashes": text().replace("fields/", ".\\fields\\"),
    "parted accents": text().replace("é", "e\u0301"),
    "spaces": text(delimiter=" , "),
    "a measurement": text([[*HEADER, "Path_Length"], *([*row, 2.5] for row in ROWS)]),
    "catalogue": "# from a survey\n# " + text(),
    "joined": text([HEADER, *ROWS[:4]]) + "\ufeff" + text([HEADER, *ROWS[4:]]),
    "other columns": text(
        [["", "group", *row[::-1], row[1]] if row is HEADER else [1, "", *row[::-1], row[1]] for row in [HEADER, *ROWS]]
    ),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_table_as_people_save_it(name, folder):
    assert_is_the_table(load_labelled(write(folder, SAVED_AS[name])))


def test_a_workbook_is_read_from_its_one_visible_table(folder):
    rows = [["Cells"], [], *([None, *row] for row in [HEADER, *ROWS])]
    assert_is_the_table(load_labelled(workbook(folder, notes=[["x", "y"]], hidden=[HEADER], cells=rows)))
    with pytest.raises(ValueError, match="sheets 'one', 'two' each have a path column"):
        load_labelled(workbook(folder, one=rows, two=rows))


def test_merged_cells_give_each_row_their_value(folder):
    book = openpyxl.load_workbook(workbook(folder, cells=[["Cells"], HEADER, *ROWS]))
    for cells in ("A1:E1", "E3:E9", "E10:E12"):
        book["cells"].merge_cells(cells)
    book.save(folder / "t.xlsx")
    assert_is_the_table(load_labelled(folder / "t.xlsx"))


def test_a_workbook_that_is_damaged_or_past_the_limit_is_named(folder, monkeypatch):
    with pytest.raises(ValueError, match=r"t\.xlsx: not an xlsx workbook"):
        load_labelled(write(folder, text(), "t.xlsx"))
    monkeypatch.setattr(sheets, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(ValueError, match=r"t\.xlsx: the table is past the limit"):
        load_labelled(workbook(folder, cells=[HEADER, *ROWS]))


@pytest.mark.parametrize(
    ("result", "pending", "outcome"),
    [("", "1", None), ("", "0", None), ("0", "1", None), ("0", "0", 0), ("29", "1", 29), ("29", "0", 29)],
)
def test_a_formula_needs_its_result_and_not_a_placeholder(result, pending, outcome, folder):
    path = workbook(folder, cells=[HEADER, *ROWS[:9], [ROWS[9][0], '=LOWER("B")', ROWS[9][2], "=30-1", 16]])
    with zipfile.ZipFile(path) as bare, zipfile.ZipFile(folder / "saved.xlsx", "w") as saved:
        for name in bare.namelist():
            content = bare.read(name).decode().replace('<c r="B11">', '<c r="B11" t="str">')
            for value in ("b", result):
                content = re.sub("<v ?/>|<v></v>", f"<v>{value}</v>", content, count=1)
            saved.writestr(name, content.replace('fullCalcOnLoad="1"', f'fullCalcOnLoad="{pending}"'))
    if outcome is None:
        with pytest.raises(ValueError, match="row 11: y is a formula with no saved result"):
            load_labelled(folder / "saved.xlsx")
    else:
        data = load_labelled(folder / "saved.xlsx")
        assert (data.labels[9], data.places[9, 1]) == ("b", outcome)


@pytest.mark.parametrize("suffix", [".xls", ".ods", ".ecsv", ".vot", ".cat", ".parquet"])
@pytest.mark.parametrize("read", [load_labelled, find_entries])
def test_another_kind_of_table_is_called_one(suffix, read, tmp_path):
    with pytest.raises(ValueError, match="tables are not supported; save it as xlsx or CSV"):
        read(write(tmp_path, text(delimiter=" "), f"t{suffix}"))


@pytest.mark.parametrize("read", [load_labelled, find_entries])
def test_objects_whose_centres_have_other_names_are_not_taken_for_whole_fields(read, folder):
    """As CellProfiler lists the cells of wells, each of which had one treatment."""
    rows = ([f"fields/é{i % 2}.png", "ab"[i % 2], 20 * i, 20] for i in range(6))
    with pytest.raises(ValueError, match=r"6 rows list only 2 file.*name the columns of their centres x and y"):
        read(write(folder, text([["path", "label", "Location_Center_X", "Location_Center_Y"], *rows])))


REFUSED = {
    "no header": (text(ROWS), "no header with a column named path"),
    "UTF-16": (text().encode("utf-16"), "save it as UTF-8"),
    "cp1252": (text().encode("cp1252"), "row 2: path is not UTF-8"),
    "no rows": (text([HEADER]), "no rows"),
    "no label": (text().replace("label", "kind"), "no column named label, only path, kind"),
    "no y": (text().replace(",y,", ",row,"), "both x and y"),
    "bare decimal commas": (text().replace("1100.25", "1100,25"), "row 3: has 6 cells under a header of 5"),
    "either mark": (text(delimiter=";").replace(".25", "").replace("1100", "1.100"), "row 3: x is 1.100, which may"),
    "thousands between tabs": (text(delimiter="\t").replace(".25", "").replace("1100", "1.100"), "row 3: x is 1.100"),
    "label's full stop": (relabelled(["cell", "dust", "cell."]), "row 4: .*'cell.' differs from 'cell'"),
    "not a number": (text().replace("900.25", "nan"), "row 5: x is 'nan'"),
    "no x": (text().replace("900.25", ""), "row 5: x is empty"),
    "no size": (text().replace("23,16", "23,0"), "row 5: size is 0"),
    "an area": (text().replace("23,16", "23,9000"), "row 5: .*not an area"),
    "outside": (text().replace("900.25,23", "23,900.25"), "row 5: .*y 900.25 lies outside this 1300×60"),
    "no file": (text().replace("é3", "é7"), "row 5: .*é7.png: no such file"),
    "no path": (text().replace("fields/é3.png", ""), "row 5: path is empty"),
    "error": (relabelled(["a", "#N/A"]), "row 3: label holds the spreadsheet error"),
    "open quote": (relabelled(["a", "b", *"a" * 7, '"b']), "row 11: a quote"),
    "two columns": (text([[*HEADER, "Label"], *([*row, "a"] for row in ROWS)]), "row 3: label stands in 2 columns"),
    "label's case": (relabelled(["cell", "dust", "Cell"]), "row 4: .*'Cell' differs from 'cell' .*row 2"),
    "label's zeros": (relabelled(["007", "8", "7"]), "row 4: .*'7' differs from '007'"),
    "one class": (relabelled(["1", "1.0"]), "two classes"),
    "no group": (text([[*HEADER, "group"], [*ROWS[0], "p"], *ROWS[1:]]), "row 3: group is empty"),
    "other names": (text([["path", "label", "cx", "cy", "size"], *ROWS, *ROWS]), "name the columns of their centres"),
    "predictions": (text([["path", "label", "probability", "unfamiliar"], *ROWS]), "rotsym wrote it"),
    "report": (text([["path", "label", "predicted", "probability", "doubt"], *ROWS]), "rotsym wrote it"),
    "too long": (text() + "\n" * sheets.MAX_ROWS, "limit of 1,048,576 rows"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_table_that_cannot_be_used_names_the_cause_and_the_row(name, folder):
    content, cause = REFUSED[name]
    with pytest.raises((ValueError, FileNotFoundError), match=rf"t\.csv.*{cause}"):
        load_labelled(write(folder, content))


@given(st.lists(st.integers(0, 10**8), min_size=1, max_size=5), st.integers(0, 4), st.sampled_from([",.", ".,"]))
def test_numbers_are_read_rightly_or_refused(values, decimals, marks):
    for grouping in ("", ","):
        texts = [f"{value / 100:{grouping}.{decimals}f}" for value in [*values, 50]]
        spelled = [text.translate(str.maketrans(",.", marks)) for text in texts]
        numbers = Numbers([spelled], ";")
        for text, cell in zip(texts, spelled, strict=True):
            if grouping and not decimals and "," in text:
                with pytest.raises(ValueError):
                    numbers.read(cell)
            else:
                assert numbers.read(cell) == float(text.replace(",", ""))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [(["1.0", "2", "1"], ["1", "2"]), (["007", "0.50"], ["0.50", "007"]), (["'+", "'-"], ["+", "-"])],
)
def test_labels_stay_text(labels, classes, folder):
    assert np.unique(load_labelled(write(folder, relabelled(labels))).labels).tolist() == classes


def test_rows_without_a_label_are_counted_and_na_is_a_class(folder):
    with pytest.warns(UserWarning) as caught:
        data = load_labelled(write(folder, relabelled(["a", "", "NA"])))
    assert data.labels.tolist() == ["a", "NA", "a", "NA", "a", "NA", "a"]
    assert "3 row(s) with no label, such as row 3" in str(caught[0].message) and "'NA'" in str(caught[1].message)


@given(st.lists(st.integers(-500, 500), unique=True), st.sampled_from(["{}", "{}.5", "grade {}", "z{}_b"]))
def test_numbered_classes_sort_as_numbers(numbers, form):
    numbers = numbers if form[0] == "{" else list({abs(number) for number in numbers})
    assert [numbers[i] for i in class_order(np.array([form.format(n) for n in numbers]))] == sorted(numbers)


def test_groups_come_from_the_column_or_a_pattern_and_few_fields_are_named(folder):
    grouped = write(
        folder,
        text([[*HEADER, "group"], *([*row, g] for row, g in zip(ROWS, ["P1", "p1", 2, 2.0, 3] * 2, strict=True))]),
    )
    assert load_labelled(grouped).groups.tolist() == ["P1", "P1", "2", "2", "3"] * 2
    with pytest.raises(ValueError, match="gives its own groups"):
        load_labelled(grouped, group_pattern=".")
    assert load_labelled(write(folder, text()), group_pattern=r"^é(\d)").groups.tolist() == list("01234") * 2
    with pytest.warns(UserWarning, match="only 2 field"):
        assert load_labelled(write(folder, text([HEADER, *ROWS[:2], *ROWS[5:7]]))).groups is None


def test_a_model_cuts_its_usual_size_where_a_table_has_none(folder):
    preprocessing = load_labelled(write(folder, text())).preprocessing
    bare = write(folder, text(row[:4] for row in [HEADER, *ROWS]))
    np.testing.assert_allclose(preprocessing.load(bare), CROPS, atol=1e-6)
    with pytest.warns(UserWarning, match="no size column, 16 pixels"):
        np.testing.assert_allclose(load_labelled(bare, side=16).images, CROPS, atol=1e-6)


@given(st.floats(-1.4, 30.4), st.floats(-1.4, 20.4), st.integers(8, 70))
def test_an_object_at_the_border_stays_centred_and_turns_with_its_field(x, y, size):
    x, y = (round(value, 1) + 0.03 for value in (x, y))  # no tie between two windows
    field = np.random.default_rng(0).uniform(100, 110, (2, 20, 30)).astype(np.float32)
    square = cut(Picture(field, None), Place(x, y), size).samples
    assert square.shape == (2, size, size) and 100 <= square.min() <= square.max() <= 110
    top, left = round(y - (size - 1) / 2), round(x - (size - 1) / 2)
    shown = field[:, max(top, 0) : top + size, max(left, 0) : left + size]
    np.testing.assert_allclose(square[:, max(-top, 0) : 20 - top, max(-left, 0) : 30 - left], shown, rtol=1e-6)
    turned = cut(Picture(np.rot90(field, 1, (1, 2)), None), Place(y, 29 - x), size).samples
    np.testing.assert_allclose(turned, np.rot90(square, 1, (1, 2)), rtol=1e-6)


def test_channels_in_separate_files_go_by_their_columns_names(folder):
    def table(*columns):
        rows = (
            [*(f"fields/é{(i + 'abcd'.index(c)) % 5}.png" for c in columns), *row[1:]] for i, row in enumerate(ROWS)
        )
        return write(folder, text([[*(f"Path_{c}" for c in columns), *HEADER[1:]], *rows]))

    data = load_labelled(table(*"abc"))
    np.testing.assert_allclose(data.images[0], FIELDS[:3, 12:28, 1193:1209] / 255, atol=1e-6)
    np.testing.assert_array_equal(data.preprocessing.load(table(*"cab")), data.images)
    with pytest.raises(ValueError, match=r"has the channels path_a, path_d, but .* path_a, path_b, path_c"):
        data.preprocessing.load(table(*"ad"))
    with pytest.raises(ValueError, match="has 1 channel"):
        data.preprocessing.load(table("a"))
    Image.fromarray(FIELDS[0, :50]).save(folder / "fields" / "é1.png")
    with pytest.raises(ValueError, match=r"row 2: .*é1.png: is 1300×50, but .* 1300×60"):
        load_labelled(table(*"ab"))


def test_an_empty_or_bright_object_takes_its_fields_scale(tmp_path):
    field = np.random.default_rng(0).uniform(0, 20, (16, 160))
    field[5:11, 5:128] += 1000 * (np.arange(5, 128) % 16 < 11)
    field[5:11, 117:123] *= 50
    rows = [["f.npy", i % 2, 16 * i + 8, 8, 16] for i in range(10)]
    np.save(tmp_path / "f.npy", field)
    with pytest.warns(UserWarning, match="only 1 field"):
        preprocessing = load_labelled(write(tmp_path, text([HEADER, *rows[:7]]))).preprocessing
    table = write(tmp_path, text([HEADER, *rows]))
    np.testing.assert_allclose(np.hstack(preprocessing.load(table)[:, 0]), field, rtol=1e-6)
    np.save(tmp_path / "f.npy", field / 1000)
    with pytest.raises(ValueError, match="one scale"):
        preprocessing.load(table)


def test_several_sources_share_their_classes_and_use_each_file_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(["one/1/a.png", "one/10/a.png", "two/2/a.png"]):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(FIELDS[index, :16, :16]).save(name)
    np.savez("more.npz", X=FIELDS[3:, :16, :16], y=[1, 2])
    inside = write(tmp_path / "one" / "1", "path,label,group\n../1/a.png,1,p\n")
    own = write(tmp_path, "path,label,probability,unfamiliar\none/1/a.png,2,0.9,\n")
    with pytest.warns(UserWarning) as caught:
        data = load_labelled(["one", "two", "more.npz", inside, own])
    assert "rotsym wrote it" in str(caught[0].message) and "1 image(s) are listed again" in str(caught[1].message)
    np.testing.assert_allclose(data.images[:, 0], FIELDS[:, :16, :16] / 255, atol=1e-6)
    assert data.labels.tolist() == ["1", "10", "2", "1", "2"] and data.names[3] == "more.npz[0]"
    assert data.groups[0] == "p" and len(set(data.groups)) == 5 and data.places is None
    assert load_test("more.npz", data.preprocessing, np.unique(data.labels)).labels.tolist() == ["1", "2"]
    test = load_test("two", data.preprocessing, [1, 2])
    assert test.labels.tolist() == [2] and test.oversized.tolist() == [False]
    np.testing.assert_array_equal(test.images, data.images[2:3])
    with pytest.raises(ValueError, match=r"10/a.png: the label '10' is not among the training classes \(1, 2\)"):
        load_test("one", data.preprocessing, [1, 2])


def test_only_a_few_fields_are_held(tmp_path):
    for index in range(30):
        np.save(tmp_path / f"{index}.npy", np.full((1000, 1000), index, np.uint8))
    table = write(tmp_path, text([HEADER, *([f"{i % 30}.npy", i % 2, 9 + i, 9, 8] for i in range(90))]))
    tracemalloc.start()
    load_labelled(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 1000 * 1000


@pytest.mark.parametrize("broken", ["fields/é9.png", "fields/colours.npy"])
def test_a_failure_leaves_no_reader_behind(broken, folder):
    np.save(folder / "fields/colours.npy", FIELDS[:2])
    model = train_model(DummyClassifier(), load_labelled(write(folder, text())))
    table, before = write(folder, text().replace("fields/é1.png", broken)), (threading.enumerate(), threadpool_info())
    for read in (load_labelled, model.preprocessing.load, lambda table: list(model.predict(table))):
        with pytest.raises((ValueError, FileNotFoundError), match="row 3") as kept:  # as a notebook keeps its last
            read(table)
        assert kept.tb and (threading.enumerate(), threadpool_info()) == before
