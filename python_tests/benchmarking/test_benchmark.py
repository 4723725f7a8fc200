"""`rs.benchmark` and `rotsym bench`. Most tests share one process, which takes two seconds to start."""

import copy
import importlib.util
import json
import os
import re
import shlex
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import rotsym_ext as rs
from rotsym_ext.benchmarking import BenchmarkReport, Measurement
from rotsym_ext.benchmarking.settings import EAGER, Settings
from rotsym_ext.benchmarking.timing import time_in_turns
from rotsym_ext.benchmarking.worker import Worker
from rotsym_ext.benchmarking.workload import Workload
from rotsym_ext.cli import main
from rotsym_ext.nn.chunks.randomness import seeded
from rotsym_ext.outputs import is_output

IMAGES = torch.randn(3, 1, 12, 12, generator=torch.Generator().manual_seed(0))
QUICK = Settings(seconds=1e-3)


@pytest.fixture(autouse=True)
def seed():
    with seeded(torch.device("cpu"), 0):
        yield


@pytest.fixture(scope="module")
def worker():
    with Worker(threads=1, memory_limit=2**30) as worker:
        yield worker


def layer():
    return rs.nn.RotateConvMax(1, 2, 3)


def after_layer(function):
    """A class that no other process can import, as in a notebook. `function` also hears whether this is a baseline."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer()

        def forward(self, images):
            return function(self.layer(images), type(self.layer) is not rs.nn.RotateConvMax, self.layer)

    return Model()


def test_a_module_in_training_and_its_process_are_left_as_they_were():
    convolution = nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 2, 3))
    module = nn.Sequential(convolution, nn.BatchNorm2d(2), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module(IMAGES).sum().backward()

    def state():
        tensors = [*module.state_dict().values(), *(each.grad for each in module.parameters()), torch.get_rng_state()]
        return [each.tolist() for each in tensors], module.training, dict(os.environ), torch.get_num_threads()

    before = copy.deepcopy(state())
    report = rs.benchmark(module, IMAGES, seconds=1e-3, threads=1)
    assert state() == before
    assert report.subject["module"] == "Invariant(Sequential)" and report.machine["threads"] == 1
    for results in (report.inference, report.training):
        assert list(results) == ["rotsym", *EAGER]
        assert all(each.seconds > 0 and each.peak_bytes >= 0 for each in results.values())
    assert report.inference["eager"].output_difference < 1e-4
    assert "agreement was checked in inference only" in str(report)


def test_a_frozen_module_with_maps_is_equivariant_and_has_no_training_step(worker):
    report = worker.measure(nn.Conv2d(1, 2, 3, padding=1).requires_grad_(False), IMAGES, QUICK)
    assert report.subject["module"] == "Equivariant(Conv2d)"
    assert report.speedup() > 0 and report.speedup("training") is None
    assert "nothing needs a gradient" in str(report)


@pytest.mark.filterwarnings("ignore:`torch.jit.save:DeprecationWarning")
@pytest.mark.parametrize("build", [lambda: nn.LazyConv2d(2, 3), lambda: torch.jit.script(nn.Conv2d(1, 2, 3))])
def test_lazy_and_scripted_modules_are_measured(worker, build):
    assert worker.measure(build(), IMAGES, QUICK).speedup("training") > 0


def test_a_report_warns_of_wall_times_from_a_busy_machine(worker):
    report = worker.measure(layer(), IMAGES, QUICK)
    assert report.machine["clock"] == "processor time" and report.machine["waiting_share"] >= 0
    report.machine["waiting_share"] = 0.5
    assert "Unreliable" not in str(report)
    report.machine["clock"] = "wall time"
    assert "waited for a core 50%" in str(report)


def test_the_peak_is_that_of_one_step(worker):
    def allocate(values, is_baseline, _):
        for _ in range(3):
            torch.ones(5_000_000 * is_baseline)
        return values

    report = worker.measure(after_layer(allocate), IMAGES, Settings(seconds=0, memory=True))
    assert report.training["rotsym"].peak_bytes < 3e6
    assert report.training["eager"].peak_bytes == pytest.approx(20e6, abs=3e6)
    assert report.training["eager"].gradient_difference < 1e-4


def test_the_peak_counts_scratch_memory_that_the_kernels_keep(worker):
    workload = Workload((1, 256, 8, 8), (512,), (5,), 1, {"angles": 1})  # 13 MB of weights, which they pack
    report = worker.measure(*workload.build("cpu"), Settings((), ("inference",), seconds=0, memory=True))
    assert report.inference["rotsym"].peak_bytes > 10e6


@pytest.mark.parametrize(
    ("function", "failure"),
    [
        (lambda values, is_baseline, _: values + is_baseline, "disagrees with rotsym"),
        (lambda values, is_baseline, _: values + torch.zeros(1 + 2**29 * is_baseline)[0], "does not fit in memory"),
    ],
)
def test_a_baseline_that_disagrees_or_does_not_fit_is_reported_and_not_timed(worker, function, failure):
    report = worker.measure(after_layer(function), IMAGES, QUICK)
    assert report.inference["rotsym"].seconds > 0 and report.speedup() is None
    assert all(each.seconds is None and failure in each.failure for each in map(report.training.get, EAGER))
    assert f"eager, inference: {failure}" in str(report)


def test_the_other_baselines_outlive_one_that_ends_the_process(worker):
    def die(values, is_baseline, layer):
        if is_baseline and layer.channels_last and values.requires_grad:
            os.kill(os.getpid(), signal.SIGKILL)
        return values

    report = worker.measure(after_layer(die), IMAGES, QUICK)
    assert "killed" in report.training["channels-last"].failure and report.fastest("training") == "eager"
    assert report.inference["channels-last"].seconds > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rs.nn.RotateConvMax(3, 2, 3), r"shape \(3, 1, 12, 12\).*expects 3 input channels"),
        (lambda: after_layer(lambda values, *_: values / 0), "not finite"),
        (lambda: after_layer(lambda values, *_: values + torch.rand(())), "random numbers in eval mode"),
        (lambda: after_layer(lambda values, *_: rs.rotate(values[..., None, None])), "calls rotsym_ext::rotate itself"),
        (lambda: after_layer(lambda values, *_, lock=threading.Lock(): values), "cannot be pickled"),  # noqa: B008
    ],
)
def test_a_module_that_cannot_be_measured_is_refused(worker, build, message):
    with pytest.raises(ValueError, match=message):
        worker.measure(build(), IMAGES, QUICK)


def test_the_engines_agree_with_their_telemetry_off(worker):
    def check(values, *_):
        if values.requires_grad:  # training follows the engines
            assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and sys.modules.get("openvino.tools.ovc") is None
        return values

    engines = ("onnxruntime", *["openvino"] * bool(importlib.util.find_spec("openvino")))
    report = worker.measure(after_layer(check), IMAGES, Settings(engines, seconds=1e-3))
    assert all(report.inference[name].output_difference < 1e-4 for name in engines)
    assert report.fastest() in engines and list(report.training) == ["rotsym"]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((torch.relu, IMAGES), {}, TypeError, "torch.nn.Module"),
        ((nn.ModuleDict({"_orig_mod": nn.ReLU()}), IMAGES), {}, ValueError, "before torch.compile"),
        ((nn.ReLU(), IMAGES.numpy()), {}, TypeError, "must be a tensor"),
        ((nn.ReLU(), IMAGES[:, 0]), {}, ValueError, r"\(N, C, H, W\)"),
        ((nn.ReLU(), IMAGES[:0]), {}, ValueError, "no image"),
        ((nn.ReLU(), IMAGES.long()), {}, TypeError, "floating point"),
        ((nn.ReLU(), IMAGES.to("meta")), {}, ValueError, "CPU or a CUDA GPU"),
        ((nn.ReLU(), IMAGES), {"baselines": "tensorrt"}, ValueError, "compiled, openvino, onnxruntime; got 'tensorrt'"),
        ((nn.ReLU(), IMAGES.double()), {"baselines": ["openvino"]}, ValueError, "float32 on the CPU"),
        ((nn.ReLU(), IMAGES), {"baselines": ["openvino"]}, ValueError, "pip install openvino$"),
        ((nn.ReLU(), IMAGES), {"seconds": float("nan")}, ValueError, "seconds"),
        ((nn.ReLU(), IMAGES), {"threads": 0}, ValueError, "threads"),
        ((nn.ReLU(), IMAGES), {"cuda_graphs": True}, ValueError, "on a GPU"),
    ],
)
def test_bad_arguments_are_refused(monkeypatch, arguments, options, error, message):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(error, match=message):
        rs.benchmark(*arguments, **options)


def test_steps_take_turns():
    calls = []
    assert set(time_in_turns({name: lambda name=name: calls.append(name) for name in "ab"}, "cpu", 1e-6)) == {"a", "b"}
    assert re.fullmatch("(a+b+){3}", "".join(calls))


def test_a_report_names_the_fastest_baseline_and_replaces_only_its_own_kind(tmp_path):
    times = {"rotsym": 1.0, "eager": 5.0, "compiled": 3.0, "channels-last": None}
    report = BenchmarkReport({}, {}, {name: Measurement(seconds) for name, seconds in times.items()}, {})
    for _ in range(2):
        report.save(tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text())["speedup"]["inference"] == {"ratio": 3, "baseline": "compiled"}
    assert is_output(tmp_path / "a.json")
    (tmp_path / "mine.json").write_text('{\n  "mine": 1}')
    with pytest.raises(ValueError, match="will not overwrite"):
        report.save(tmp_path / "mine.json")


def rotsym(line):
    with pytest.raises(SystemExit) as ended:
        main(shlex.split(line)[1:])
    return ended.value.code


def test_the_manuals_command_prints_a_table_and_saves_json(tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs/benchmarking.md").read_text(encoding="utf-8")
    (line,) = re.findall(r"^    (rotsym bench .*--json.*)", manual, re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    assert rotsym(f"{line} --images 2x3x16x16 --seconds 0.001 --device cpu") == 0
    figures = json.loads(Path(line.split()[-1]).read_text())
    assert figures["subject"]["images"] == [2, 3, 16, 16]
    assert f"Training: {figures['speedup']['training']['ratio']:.2f}× the speed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--images 3x64x64", "--images must be four whole numbers"),
        ("--images 0x3x64x64", "--images must be four whole numbers"),
        ("--images 1x1x40000x40000", "at most 32768 pixels"),
        ("--images 1000000x3x4096x4096", "do not fit in memory"),
        ("--channels 4,,4", "--channels must be whole numbers"),
        ("--kernels 3,3,3", "one for each of the 2 layers; got 3"),
        ("--kernels 999", "past the limits"),
        ("--pools min", "none, max or avg"),
        ("--slopes 2", "from 0 (ReLU) to 1"),
        ("--fill 1,2", "fill has 2 numbers"),
        ("--bound 40", "bound=40 leaves no position"),
        ("--baselines eager,tvm", "the baselines that can be added"),
        ("--device cuda:99", "'cuda:99'"),
        ("--json mine.json", "will not overwrite"),
        ("--json figures.csv", "name the file *.json"),
        ("--json missing/figures.json", "No such file"),
    ],
)
def test_the_command_refuses_in_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("mine.json").write_text("[1]")
    assert rotsym(f"rotsym bench --images 2x3x16x16 --channels 4,4 {arguments}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1]"]
