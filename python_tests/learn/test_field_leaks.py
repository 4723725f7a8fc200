"""The objects of one field stay on one side, however the tables that list them differ."""

import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier

from rotsym_ext.data.folders import load_labelled, load_test
from rotsym_ext.learn.labelled import train_and_evaluate
from rotsym_ext.studies.report import write_report

pytestmark = pytest.mark.filterwarnings("error")

PLAIN, GROUPED = {"path": "{}.npy"}, {"path": "{}.npy", "group": "Donor {}"}
CHANNELS = {"path_a": "{}.npy", "path_b": "b{}.npy"}


@pytest.fixture(autouse=True)
def fields(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for number in range(7):
        for prefix in ("", "b"):
            np.save(f"{prefix}{number}.npy", rng.random((16, 32)))
        os.symlink(f"{number}.npy", f"link{number}.npy")


def table(name, columns, numbers, y):
    """Two objects in each of the fields `numbers`."""
    lines = [",".join([*columns, "label,x,y,size"])]
    for number in numbers:
        for label in (0, 1):
            lines.append(",".join([*columns.values(), f"{label},{8 + 16 * label},{y},8"]).replace("{}", str(number)))
    Path(name).write_text("\n".join(lines))
    return name


def train(training, test, numbers=range(5), pattern=None):
    data = load_labelled(table("train.csv", training, numbers, 4))
    test = load_test(table("test.csv", test, [0, 5, 6], 12), data.preprocessing, data.labels, pattern)
    return train_and_evaluate(DummyClassifier(), data, folds=2, test=test)


@pytest.mark.parametrize(
    ("training", "test", "incomparable"),
    [
        (PLAIN, PLAIN, False),
        (PLAIN, GROUPED, False),
        (GROUPED, PLAIN, True),
        (GROUPED, {"path": "b{}.npy", "group": "DONOR_{}"}, False),
        ({**PLAIN, "group": "{}"}, {"path": "b{}.npy", "group": "{}.0"}, False),
        (PLAIN, {"path": "link{}.npy"}, False),
        (CHANNELS, dict(reversed(CHANNELS.items())), False),
    ],
)
def test_test_objects_in_a_training_field_or_group_are_left_out(training, test, incomparable):
    with pytest.warns(UserWarning) as caught:
        result = train(training, test)
    assert result.test.answers.counted.tolist() == [False] * 2 + [True] * 4
    assert any("have no groups" in str(each.message) for each in caught) == incomparable


def test_groups_may_part_a_mosaic_and_a_pattern_yields_to_the_test_sets_own():
    assert train(GROUPED, {**PLAIN, "group": "region {}"}, pattern=".").test.answers.counted.all()


def test_a_report_says_where_too_few_fields_lie_on_both_sides():
    with pytest.warns(UserWarning, match="only 2 field|2 of the test objects lie in a training field"):
        result = train(PLAIN, PLAIN, range(2))
    page = write_report(result, "report").read_text(encoding="utf-8")
    assert "Objects of one field lie in several folds" in page and "2 of the test objects lie in a training" in page
    assert "rests on 3 group(s)" in page


@pytest.mark.parametrize(
    ("first", "second"),
    [(GROUPED, PLAIN), (PLAIN, {"path": "link{}.npy"}), (CHANNELS, dict(reversed(CHANNELS.items())))],
)
def test_a_field_that_two_tables_list_is_one_group(first, second):
    groups = load_labelled([table("a.csv", first, range(5), 4), table("b.csv", second, range(5), 12)]).groups
    assert groups[:10].tolist() == groups[10:].tolist() and len(set(groups)) == 5
