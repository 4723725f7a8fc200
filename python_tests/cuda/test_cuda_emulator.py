"""The emulated kernels are clean under the sanitizers, and the emulator does catch planted faults."""

import os
import subprocess
import sys
from pathlib import Path

from emulation import COMPILER, SOURCES, build

HERE = Path(__file__).parent
KERNEL_FILES = sorted((SOURCES / "cuda").rglob("*.cu*"))
BARRIERS = [
    f"{path}:{number}"
    for path in KERNEL_FILES
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads" in line
]


def run_python(*arguments, sanitize=False):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
    environment["PYTHONPATH"] = os.pathsep.join([str(HERE.parent / "ops"), *sys.path])
    if sanitize:
        find = [[COMPILER, f"-print-file-name={library}.so"] for library in ("libasan", "libstdc++")]
        environment["LD_PRELOAD"] = " ".join(subprocess.check_output(ask, text=True).strip() for ask in find)
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)


def verdicts(trials, sanitize=False):
    """For each trial of emulated_trials.py, whether it passed; and what they all printed."""
    result = run_python(HERE / "emulated_trials.py", *trials, sanitize=sanitize)
    assert result.returncode == 0, result.stderr
    return [word == "passed" for word in result.stdout.split()], result.stderr


def mutant(folder, name, right, wrong):
    """The emulator, under the sanitizers, with one fault in a header of its forward pass."""
    source = (SOURCES / name).read_text()
    assert source.count(right) == 1
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text(source.replace(right, wrong))
    return build(sanitize=True, mutant=folder)


def test_every_barrier_is_missed_when_removed():
    library = build()
    passed, _ = verdicts([f"{library}", *(f"{library}:{barrier}" for barrier in BARRIERS)])
    assert len(BARRIERS) >= 6
    assert dict(zip(["none", *BARRIERS], passed, strict=True)) == {"none": True} | dict.fromkeys(BARRIERS, False)


def test_the_sanitizers_pass_the_kernels_and_catch_an_index_off_by_one(tmp_path):
    # This reads one pixel past each row and column of the images, and so past the end of the last.
    faulty = mutant(tmp_path, "core/sampler.h", "tap < size_ - 1 ? tap : size_ - 1", "tap < size_ ? tap : size_")
    passed, errors = verdicts([f"{build(sanitize=True)}", f"{faulty}"], sanitize=True)
    assert passed == [True, False], errors
