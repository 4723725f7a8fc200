import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import rotsym_ext as rs
import rotsym_main
from rotsym_ext.cli import main


def rotsym(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


def test_help_lists_the_commands_without_importing_torch():
    script = (
        "import atexit, sys; sys.argv = ['rotsym', '--help']; atexit.register(lambda: print('torch' in sys.modules));"
        "from rotsym_main import main; main()"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert {"demo", "info", "reproduce"} <= set(output.split())
    assert output.endswith("False\n")


@pytest.mark.parametrize(
    ("command", "environment", "expected"),
    [("train", {}, "3000"), ("train", {"OMP_WAIT_POLICY": "ACTIVE"}, None), ("bench", {}, None)],
)
def test_threads_spin_briefly_unless_the_user_or_a_benchmark_decides(command, environment, expected, monkeypatch):
    monkeypatch.setattr("os.environ", environment := dict(environment))
    monkeypatch.setattr("sys.argv", ["rotsym", command, "--help"])
    with pytest.raises(SystemExit):
        rotsym_main.main()
    assert environment.get("GOMP_SPINCOUNT") == expected


@pytest.mark.parametrize("command", ["train", "predict", "explain", "stability", "reproduce mnist-rot"])
def test_a_command_has_help_and_asks_for_its_arguments(command, capsys):
    assert rotsym(*command.split(), "--help") == 0
    assert f"Usage: rotsym {command}" in capsys.readouterr().out
    assert rotsym(*command.split()) == 2
    assert "Missing argument" in capsys.readouterr().err


def test_info_shows_the_build(capsys):
    assert rotsym("info") == 0
    assert re.search(rf"cpu_target +{rs.build_info()['cpu_target']}\n", capsys.readouterr().out)


def test_the_demo_prints_its_error_beside_the_papers_and_draws(tmp_path, capsys):
    assert rotsym("demo", "--epochs", 1, "-o", tmp_path / "demo.png") == 0
    assert re.search(r"Test error +\d+\.\d\d% on 10,000 images\nPaper +3\.57%", capsys.readouterr().out)
    pixels = np.asarray(Image.open(tmp_path / "demo.png").convert("RGB"), int)
    assert (abs(pixels[..., 0] - pixels[..., 2]) > 200).sum() > 1000  # the coloured rings and arrows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "missing/demo.png"], "missing/demo.png: No such file"),
        (["-o", "demo.txt"], "must end in .png"),
        (["--device", "cuda:99"], "'cuda:99'"),
        (["--mnist", "."], "lacks MNIST's file"),
    ],
)
def test_the_demo_refuses_in_one_line_and_leaves_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert rotsym("demo", *arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())
