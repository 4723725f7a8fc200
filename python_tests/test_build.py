"""What the Makefile installs and what CMake builds, on made-up machines and with package indexes in local folders."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import rotsym_ext as rs

ROOT = Path(__file__).parents[1]
VERSION = re.search(r"torch==([\d.]+)", (ROOT / "Makefile").read_text())[1]
CPU_BUILD = f"{VERSION}+cpu"


@pytest.fixture
def make(tmp_path):
    """Runs make in an empty clone, whose .venv counts as made, and gives what it printed."""
    if not shutil.which("make"):
        pytest.skip("needs make")
    for name in ("Makefile", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv/stamps").mkdir(parents=True)
    (tmp_path / ".venv/stamps/venv").touch()

    def run(*arguments, system="Linux", gpu=False):
        for name, body in {"uname": f"echo {system}", "nvidia-smi": "echo GPU 0" if gpu else "exit 127"}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PIP_CONFIG_FILE": os.devnull}
        return subprocess.check_output(["make", *arguments], cwd=tmp_path, env=environment, text=True)

    return run


def torch_index(folder, versions):
    """The address of a package index that holds empty wheels of torch."""
    (folder / "torch").mkdir(parents=True)
    links = []
    for version in versions:
        name, info = f"torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
        with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        links.append(f'<a href="{name}">{name}</a>')
    (folder / "torch/index.html").write_text(f"<!DOCTYPE html>{''.join(links)}")
    return folder.as_uri()


@pytest.mark.parametrize(
    ("machine", "arguments", "in_default_index", "in_cpu_index", "expected"),
    [
        ({}, [], [VERSION], [CPU_BUILD], CPU_BUILD),
        ({}, [], [VERSION, CPU_BUILD], [VERSION], CPU_BUILD),
        ({}, [], [VERSION], [], VERSION),
        ({"gpu": True}, [], [VERSION], [CPU_BUILD], VERSION),
        ({"system": "Darwin"}, [], [VERSION], [CPU_BUILD], VERSION),
        ({}, ["TORCH=torch<2.12"], ["2.11.0", VERSION], [CPU_BUILD], "2.11.0"),
    ],
    ids=["no-gpu", "pip-finds-it-already", "no-cpu-build", "gpu", "macos", "named"],
)
def test_the_build_of_torch_suits_the_machine(
    make, tmp_path, machine, arguments, in_default_index, in_cpu_index, expected
):
    pytest.importorskip("pip")
    default, cpu = torch_index(tmp_path / "default", in_default_index), torch_index(tmp_path / "cpu", in_cpu_index)
    install = f"{sys.executable} -m pip install --disable-pip-version-check --target site --index-url {default}"
    make(".venv/stamps/torch", f"INSTALL={install}", f"TORCH_CPU_INDEX={cpu}", *arguments, **machine)
    assert [path.name for path in tmp_path.glob("site/*.dist-info")] == [f"torch-{expected}.dist-info"]


@pytest.mark.parametrize(
    ("target", "extras", "native"),
    [("demo", [], ["ON"]), ("test", ["test"], ["OFF"]), ("lint", ["lint"], []), ("bench", ["bench"], ["OFF"])],
)
def test_each_target_installs_and_builds_only_what_it_needs(make, target, extras, native):
    commands = make("--dry-run", target)
    assert re.findall(r"--editable '\.\[(.+)\]'", commands) == extras
    assert re.findall(r"-DROTSYM_NATIVE=(\w+)", commands) == native


def test_the_demo_leaves_a_complete_build_complete(make, tmp_path):
    (tmp_path / ".venv/build").mkdir()
    (tmp_path / ".venv/build/CMakeCache.txt").touch()
    commands = make("--dry-run", "demo")
    assert "cmake --build" in commands
    assert "ROTSYM_NATIVE" not in commands


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_native_build_holds_the_best_instruction_set_and_a_later_one_holds_all(tmp_path):
    def configure(native):
        options = [f"-DROTSYM_NATIVE={native}", "-DROTSYM_CUDA=off", f"-DPython_EXECUTABLE={sys.executable}"]
        messages = subprocess.check_output(["cmake", "-S", ROOT, "-B", tmp_path, *options], text=True)
        return re.search("Building CPU kernels for (.+)", messages)[1].split()

    runnable = [name.replace("neon", "baseline") for name in reversed(rs.build_info()["cpu_targets"])]
    assert configure("ON") == runnable[-1:]
    # This fails too if the tests run on a native build, which would leave the other instruction sets untested.
    assert configure("OFF")[: len(runnable)] == runnable
