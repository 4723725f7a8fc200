"""What the build decides, given made-up toolkits and GPUs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from torch.utils import cpp_extension

CMAKE = shutil.which("cmake")
SCRIPT = Path(__file__).parents[2] / "csrc/cuda/toolchain.cmake"
TOOLKITS = {
    "11.8": [35, 50, 60, 70, 75, 80, 86, 90],
    "12.0": [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90],
    "13.0": [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121],
}
PORTABLE = "sm_75 sm_80 sm_90 compute_90"

pytestmark = pytest.mark.skipif(not CMAKE, reason="needs CMake")


@pytest.fixture
def configure(tmp_path):
    """Gives the codes that would be built ("" for a CPU build, None for a failed install), and the messages."""

    def program(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(toolkit="13.0", gpus=(), compiles="true", options=(), **variables):
        codes = " ".join(f"sm_{number}" for number in TOOLKITS[toolkit])
        answers = f'--version) echo "release {toolkit},";; --list-gpu-code) echo {codes};; *) {compiles};;'
        program("nvcc", f"case $1 in {answers} esac")
        program("nvidia-smi", "\n".join(f"echo {gpu}" for gpu in gpus) or "echo No driver 580.1 is loaded; exit 9")
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}
        command = [CMAKE, *options, "-P", SCRIPT]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        built = done.stdout.partition("Building CUDA kernels for ")[2].strip()
        return None if done.returncode else built, " ".join((done.stdout + done.stderr).split())

    return run


@pytest.mark.parametrize(
    ("toolkit", "gpus", "expected"),
    [
        ("12.0", [], PORTABLE),
        ("13.0", [], PORTABLE),
        ("13.0", ["7.5"], "sm_75 compute_75 compute_80"),
        ("13.0", ["12.0", "8.6", "8.6"], "sm_120 sm_86 compute_120"),
        ("13.0", ["7.0", "9.0"], "sm_90 compute_90"),
        ("13.0", ["7.0"], PORTABLE),
        ("12.0", ["7.0", "6.1"], "sm_70 compute_70 compute_80"),
        ("12.0", ["12.0"], "compute_90"),
    ],
)
def test_the_default_suits_the_visible_gpus(configure, toolkit, gpus, expected):
    assert configure(toolkit, gpus)[0] == expected
    assert configure(toolkit, gpus, TORCH_CUDA_ARCH_LIST="native")[0] == expected
    assert configure(toolkit, gpus, CUDA_VISIBLE_DEVICES="")[0] == PORTABLE


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, ""),
        ({"gpus": ["8.6"], "CUDA_VISIBLE_DEVICES": ""}, ""),
        ({"gpus": ["8.6"]}, "sm_86 compute_86"),
        ({"ROTSYM_CUDA": "on"}, PORTABLE),
    ],
)
def test_a_native_build_has_cuda_only_for_a_visible_gpu_or_on_request(configure, machine, expected):
    assert configure(options=["-DROTSYM_NATIVE=ON"], **machine)[0] == expected


@pytest.mark.parametrize(
    "entries", ["Turing", "Ampere", "Ampere+Tegra;Ada Hopper", "Blackwell Blackwell+Tegra", "7.5;9.0a+PTX 12.0a"]
)
def test_torchs_notation_means_what_it_does_to_torch(configure, monkeypatch, entries):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", entries)
    expected = {flag.rpartition("=")[2] for flag in cpp_extension._get_cuda_arch_flags()}
    assert set(configure(TORCH_CUDA_ARCH_LIST=entries)[0].split()) == expected


@pytest.mark.parametrize(
    ("toolkit", "variable", "entries", "expected"),
    [
        ("13.0", "TORCH_CUDA_ARCH_LIST", "Turing+PTX", "sm_75 compute_75"),
        ("13.0", "TORCH_CUDA_ARCH_LIST", "Ampere+Tegra+PTX", "sm_87 compute_87"),
        ("13.0", "TORCH_CUDA_ARCH_LIST", "Kepler+Tesla Maxwell Pascal Volta 8.0 8.0 Amper", "sm_80"),
        ("12.0", "TORCH_CUDA_ARCH_LIST", "5.2 6.1 7.0 9.0 10.0f 12.0+PTX", "sm_70 sm_90 compute_90"),
        ("13.0", "CUDAARCHS", "52;86;90-real;100f-virtual", "sm_86 compute_86 sm_90 compute_100f"),
        ("12.0", "CUDAARCHS", "all-major", "sm_70 sm_75 sm_80 sm_90 compute_90"),
    ],
)
def test_a_list_is_built_as_far_as_nvcc_can(configure, toolkit, variable, entries, expected):
    assert configure(toolkit, **{variable: entries})[0] == expected


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"compiles": "echo unsupported GNU version >&2; exit 1"}, "unsupported GNU version"),
        ({"toolkit": "11.8"}, "12.0 or later"),
        ({"CUDACXX": "/no/nvcc"}, "not found"),
        ({"TORCH_CUDA_ARCH_LIST": "Volta"}, "none of the GPUs"),
        ({"TORCH_CUDA_ARCH_LIST": "Amper"}, "'Amper'"),
    ],
)
@pytest.mark.parametrize(("switch", "expected"), [("auto", ""), ("on", None)])
def test_an_obstacle_is_named_and_fails_only_a_build_that_insists(configure, machine, cause, switch, expected):
    built, messages = configure(ROTSYM_CUDA=switch, **machine)
    assert built == expected
    assert cause in messages


def test_the_trial_uses_the_host_compiler_and_flags_that_the_build_will(configure):
    compiles = 'echo "$*" | grep -q -e "-allow-unsupported-compiler -ccbin=g++-11"'
    assert configure(compiles=compiles)[0] == ""
    assert configure(compiles=compiles, CUDAHOSTCXX="g++-11", CUDAFLAGS="-allow-unsupported-compiler")[0] == PORTABLE
