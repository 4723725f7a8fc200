"""The manual's Python examples run, and its links lead somewhere."""

import csv
import re
import shlex
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import pytest
import torch

from rotsym_ext.cli import main

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_in(page):
    """A block whose fence has more than the language, such as `title="needs data"`, is left out."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def save_tiny_resnet(name):
    """transformers prefers a folder to the hub's model of that name, so nothing is downloaded."""
    from transformers import ResNetConfig, ResNetForImageClassification

    ResNetForImageClassification(ResNetConfig(hidden_sizes=[16, 32], depths=[1, 1])).save_pretrained(name)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples_in(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for example in examples_in(page):
            for name in re.findall(r'from_pretrained\("(.+?)"\)', example):
                save_tiny_resnet(name)
            exec(compile(example, page.name, "exec"), names)
    assert "rs" in names or any(getattr(value, "__module__", "").startswith("rotsym_ext") for value in names.values())


def run_command(line):
    command, _, output = line.partition(" > ")
    with ExitStack() as stack, pytest.raises(SystemExit) as ended:
        if output:
            stack.enter_context(redirect_stdout(stack.enter_context(open(output, "w"))))
        main(shlex.split(command)[1:])
    assert ended.value.code == 0, line


def test_the_tutorial_goes_from_a_table_to_a_report_predictions_and_onnx(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, text = {}, TUTORIAL.read_text(encoding="utf-8")
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(block, TUTORIAL.name, "exec"), names)
        else:
            for line in block.splitlines():
                run_command(line)
    rows, predicted, truth = (
        list(csv.DictReader(Path(name).read_text().splitlines()))
        for name in ("report/images.csv", "predictions.csv", "new.csv")
    )
    doubtful = sorted(range(len(rows)), key=lambda row: -float(rows[row]["doubt"]))[:6]
    assert len(rows) == 160 and set(names["MISLABELLED"]) <= set(doubtful)
    assert sum(ours["label"] == theirs["label"] for ours, theirs in zip(predicted, truth, strict=True)) >= 36
    assert names["label"] == predicted[0]["label"]
    assert names["probabilities"].max() == pytest.approx(float(predicted[0]["probability"]), abs=2e-4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
