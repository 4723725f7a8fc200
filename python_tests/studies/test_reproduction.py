import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image

from rotsym_ext.cli import main
from rotsym_ext.data import RotatedDigits
from rotsym_ext.learn import Recipe
from rotsym_ext.studies import candidates, measure_rate, reproduce_squares, tables, theorem_architecture
from rotsym_ext.studies.paper import published
from rotsym_ext.studies.sources import Digits, Squares

SMALL = "--resolution 14 --samples 20 --models f4,f1 --epochs 1 --test-images 200 --runs 2"


def rotsym(command, *paths):
    with pytest.raises(SystemExit) as ended:
        main([*command.split(), *map(str, paths)])
    return ended.value.code


def saved_runs(folder):
    records = {path.name: json.loads(path.read_text()) for path in folder.glob("runs/*.json")}
    return {name: {**record, "seconds": None} for name, record in records.items()}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    assert rotsym(f"reproduce squares {SMALL} --jobs 1 -o", folder) == 0
    return folder


def test_the_candidates_are_the_papers():
    assert [len(candidates(model)) for model in ("f1", "f2", "f3", "f4")] == [16, 16, 16, 8]
    small, large = (candidates("f3")[index].build().features for index in (0, -1))
    assert (small.channels, small.kernel_sizes, small.bound, small.groups) == ((2, 2), (3, 3), 3, 1)
    assert (large.channels, large.kernel_sizes, large.bound, large.groups) == ((4,) * 6, (3, 3, 3, 3, 5, 5), 6, 2)
    assert published("squares", 32, 400, "f4") == {"median": 0.0357, "iqr": 0.0301}


def test_a_study_writes_results_table_and_plot(study):
    cells = json.loads((study / "results.json").read_text())["cells"]
    assert [(cell["model"], cell["runs"], cell["paper"]) for cell in cells] == [("f1", 2, None), ("f4", 2, None)]
    for cell in cells:
        low, high = sorted(cell["errors"])
        assert (cell["median"], cell["iqr"]) == pytest.approx(((low + high) / 2, (high - low) / 2))
        assert f"{cell['median']:.4f} ({cell['iqr']:.4f})" in (study / "table.md").read_text()
    assert Image.open(study / "boxplot.png").width > 400


def test_a_killed_study_leaves_no_worker_and_resumes_to_the_same_results(study, tmp_path):
    command = [sys.executable, "-m", "rotsym_ext.cli", "reproduce", "squares", *SMALL.split(), "-o", tmp_path]
    with subprocess.Popen([*command, "--runs", "500", "--jobs", "2"], stdout=subprocess.PIPE) as process:
        while not saved_runs(tmp_path) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
        process.communicate(timeout=60)  # the pipe stays open for as long as any worker lives
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*.json")}
    assert stamps and not (tmp_path / "results.json").exists()
    assert rotsym(f"reproduce squares {SMALL} --jobs 1 -o", tmp_path) == 0
    assert saved_runs(study).items() <= saved_runs(tmp_path).items()
    assert (tmp_path / "results.json").read_text() == (study / "results.json").read_text()
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}


def test_a_dask_cluster_gives_the_same_results(study, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        assert rotsym(f"reproduce squares {SMALL} --scheduler {cluster.scheduler_address} -o", tmp_path) == 0
        assert sum(worker.state.executed_count for worker in cluster.workers.values()) >= 4
    assert saved_runs(tmp_path) == saved_runs(study)


@pytest.mark.parametrize("change", ["--seed 1", "--epochs 2", "--samples 30", "--models f3", "--test-images 9"])
def test_resuming_with_other_settings_is_refused(study, change, capsys):
    before = {path: path.read_bytes() for path in study.rglob("*.json")}
    assert rotsym(f"reproduce squares {SMALL} {change} -o", study) == 1
    assert f"holds a study with {change.split()[0][2:].replace('-', '_')}" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in study.rglob("*.json")}


def test_runs_go_round_the_cells_and_are_never_repeated(tmp_path, monkeypatch):
    calls = []

    def run_once(source, cell, run, seed, recipe):
        calls.append((run, cell.model))
        return {"error": run / 10}

    def study(runs):
        return reproduce_squares(tmp_path, resolutions=[32], samples=[400], models=["F4", "f3"], runs=runs, jobs=1)

    monkeypatch.setattr(tables, "run_once", run_once)
    study(2)
    assert study(3)["cells"][1]["errors"] == [0, 0.1, 0.2]
    assert calls == [(run, model) for run in range(3) for model in ("f3", "f4")]
    assert "0.1000 (0.1000) | 0.0357 (0.0301)" in (tmp_path / "table.md").read_text()
    for damage in ('{"err', "[1]", "{}"):
        (tmp_path / "runs" / "32px-n400-f3-run1.json").write_text(damage)
        with pytest.raises(ValueError, match=r"f3-run1\.json .* delete it"):
            study(3)


def test_somebody_elses_results_are_not_overwritten(tmp_path, capsys):
    (tmp_path / "results.json").write_text("mine")
    assert rotsym(f"reproduce squares {SMALL} -o", tmp_path) == 1
    assert "use another folder" in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("squares --resolution 12", "resolution must be at least 13"),
        ("squares --resolution 100000", "pixels in all"),
        ("squares --samples many", "--samples takes whole numbers"),
        ("squares --models f5", "unknown model 'f5'"),
        ("squares --learning-rate -1", "learning_rate"),
        ("mnist-rot nowhere", "nowhere: No such file"),
        ("rate --samples 100", "two different sample sizes"),
        ("rate --level 3 --resolution 8", "at least 13"),
    ],
)
def test_bad_options_get_one_line_and_leave_no_folder(tmp_path, capsys, command, message):
    assert rotsym(f"reproduce {command} -o", tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_a_run_never_tests_on_its_training_images():
    sample = Squares(50).draw(32, 50, seed=0)
    assert len(torch.cat([sample.train_images, sample.test_images]).unique(dim=0)) == 100


def test_digits_are_drawn_half_and_half_in_random_order():
    labels = (torch.arange(300) >= 100).long()
    source = Digits(RotatedDigits(torch.arange(300), labels, torch.arange(2), torch.arange(2), rebuilt=True))
    rows, drawn, _, _ = source.draw(28, 100, seed=0)
    assert torch.equal(drawn, labels[rows]) and drawn.sum() == 50 and len(rows.unique()) == 100
    assert 0 < drawn[80:].sum() < 20
    assert "rebuilt" in source.description
    with pytest.raises(ValueError, match="at most 200"):
        source.check(28, 202)


def test_mnist_rot_from_the_original_files(tmp_path, capsys):
    for part in ("train_valid", "test"):
        np.savetxt(tmp_path / f"{part}.amat", np.c_[np.random.default_rng(0).random((12, 784)), [4, 9, 1] * 4], "%.2f")
    options = "--samples 8 --models f4 --runs 1 --epochs 1"
    assert rotsym(f"reproduce mnist-rot {options} -o", tmp_path / "out", tmp_path) == 0
    assert "on MNIST-rot 4/9\n" in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "results.json").read_text())["settings"]["test_images"] == 8


def test_theorem_ones_architecture():
    network = theorem_architecture(1000, 3, 13, scaling=3, extra_channels=2)  # 1000^(1/3) + 1 = 11 layers a block
    assert network.kernel_sizes == (3,) * (64 + 16) * 11 + (5,) * 4 * 11 + (7,) * 11
    assert (network.channels, network.bound, network.branches, network.slope) == (82, 6, 9, -1 / 6)
    assert theorem_architecture(27, 1, 3).kernel_sizes == (3,) * 5 * 4
    for options in ({"smoothness": 0.5}, {"scaling": 1}, {"depth_constant": 1e9}):
        with pytest.raises(ValueError, match=r"expected|limit"):
            theorem_architecture(100, 1, 8, **options)


@pytest.mark.parametrize("level", [1, 2])
def test_theorem_ones_network_builds_and_runs(level, device):
    generator = torch.Generator().manual_seed(0)
    model = theorem_architecture(100, level, 7).build(generator).to(device)
    outputs = model(torch.rand(2, 1, 7, 7, generator=generator).to(device))
    outputs.sum().backward()
    assert outputs[0] != outputs[1]
    assert all(0 < parameter.grad.abs().max() < 1e4 for parameter in model.parameters())


def test_the_excess_risk_falls_with_more_images(tmp_path):
    recipe = Recipe(8, 16, 5e-3, schedule="one-cycle")
    results = measure_rate(tmp_path, resolutions=[4], samples=[16, 640], runs=1, recipe=recipe, test_images=500, jobs=1)
    few, many = (cell["median"] for cell in results["cells"])
    assert many < 0.75 * few
    assert results["slopes"] == [{"resolution": 4, "slope": pytest.approx(np.log(many / few) / np.log(40))}]
    assert "Theorem 1's bound: -0.17" in (tmp_path / "table.md").read_text()
    assert Image.open(tmp_path / "rate.png").width > 400
