"""Time and peak memory of each interface that users call: on a usual input, on ten times as many, and on larger ones.

    python benchmarks/interfaces.py
    python benchmarks/interfaces.py rotate 'rotsym predict'     only the rows that contain one of these texts

Every measurement has a process of its own. All images are generated.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import tifffile
import torch
import typer
from PIL import Image

import rotsym_ext as rs
from rotsym_ext.benchmarking.plain_modules import plain_copy
from rotsym_ext.data.folders import load_labelled
from rotsym_ext.learn.model_file import estimator_class
from rotsym_ext.ops.geometry import source_table
from rotsym_ext.ops.options import parse_views
from rotsym_ext.studies import Candidate

Job = Callable[[], object]
# Without these, page faults slow plain PyTorch by up to five times. Both sides of a comparison get them.
FAIR = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
REPEAT_SECONDS = 0.5
# Each kind of file: its suffix, rows, columns, channels and type of sample.
FILES = {
    "tiles": (".png", 64, 64, 3, np.uint8),
    "photos": (".jpg", 3000, 4000, 3, np.uint8),
    "micrographs": (".tif", 2048, 2048, 1, np.uint16),
}
# A new interpreter runs the code in its first argument, and then prints its own peak memory.
WATCHED = "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read())); exec(sys.argv.pop(1))"
COMMAND = "from rotsym_main import main; main()"


class Call(NamedTuple):
    """`prepare(contender)` makes the job to time, for "ours" and for each of `baselines`."""

    prepare: Callable[[str], Job]
    baselines: tuple[str, ...] = ()
    repeats: int = 0  # at least, after the first run


def images(count: int, side: int, channels: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Noisy squares in 8 bits, and their labels."""
    scenes, labels = rs.data.make_squares(count, side)
    noise = np.random.default_rng(0).integers(0, 32, (count, channels, side, side), dtype=np.uint8)
    return (scenes * 223).byte().numpy() + noise, labels.numpy()


def folder(kind: str, count: int) -> Path:
    """A folder of two classes below the working directory, written on first use."""
    root, (suffix, rows, columns, channels, dtype) = Path(f"{count}-{kind}"), FILES[kind]
    if not root.exists():
        rng, full = np.random.default_rng(0), np.iinfo(dtype).max
        for index, scene in enumerate(rs.data.make_squares(count, 64)[0][:, 0].numpy()):
            scene = np.asarray(Image.fromarray(scene * (0.9 * full)).resize((columns, rows), Image.Resampling.BILINEAR))
            pixels = scene.astype(dtype)[..., None] + rng.integers(0, full // 16, (rows, columns, channels), dtype)
            path = root / "ab"[index % 2] / f"{index}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if suffix == ".tif":
                tifffile.imwrite(path, pixels[..., 0])
            else:
                Image.fromarray(pixels).save(path, quality=92)
    return root


def model_file(kind: str) -> str:
    if not Path(kind).exists():
        options = "--epochs 1" if kind == "cnn" else "--model scattering"
        watch(COMMAND, *f"train {folder('tiles', 100)} -o {kind} --holdout 0 {options}".split())
    return kind


def rotate(count: int, side: int, training: bool, contender: str) -> Job:
    batch = torch.rand(count, 3, side, side, requires_grad=training)
    table = source_table(side, side, parse_views(8, False, True, 0.0), batch.device)

    def views() -> torch.Tensor:
        if contender == "ours":
            return rs.rotate(batch, 8)
        pixels = torch.nn.functional.pad(batch.flatten(2), (0, 1))
        return pixels.gather(2, table.flatten().expand(count, 3, -1)).unflatten(2, table.shape).transpose(1, 2)

    if not training:
        return views
    gradient = torch.ones_like(views())
    return lambda: torch.autograd.grad(views(), batch, gradient)


def classifier(name: str, count: int, side: int, training: bool, contender: str) -> Job:
    """The largest network of the paper's study. Its twin has the op's plain baseline in place of the fused layer."""
    model = Candidate(name, 3, 4, 2, 2 if name == "f3" else 8).build(torch.Generator().manual_seed(0))
    batch = torch.rand(count, 1, side, side)
    if contender != "ours":
        expected = model(batch[:1])
        model = plain_copy(model, channels_last=contender == "channels-last")
        torch.testing.assert_close(model(batch[:1]), expected, rtol=1e-4, atol=1e-4)
    if training:
        return lambda: torch.autograd.grad(model(batch).sum(), list(model.parameters()))
    return torch.no_grad()(partial(model, batch))


def estimator(kind: str, method: str, count: int, side: int, _: str) -> Job:
    model = estimator_class(kind)(random_state=0, **({"epochs": 1, "device": "cpu"} if kind == "cnn" else {}))
    X, y = images(count, side, channels=3)
    model.fit(X[: 8 if method == "fit" else 100], y[: 8 if method == "fit" else 100])
    return partial(model.fit, X, y) if method == "fit" else partial(getattr(model, method), X)


def scatter(count: int, side: int, _: str) -> Job:
    network = rs.scattering.Scattering(rs.scattering.spline_frame((side, side)))
    return partial(network, torch.rand(count, 3, side, side))


def load(kind: str, count: int, contender: str) -> Job:
    """The baseline opens and resizes one file after another."""
    root = folder(kind, count)
    if contender == "ours":
        return partial(load_labelled, root, max_side=64)

    def read(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            return np.asarray(image.resize((64, 64), Image.Resampling.BILINEAR), np.float32)

    return lambda: np.stack([read(path) for path in sorted(root.glob("*/*"))])


def calls() -> dict[str, Call]:
    rows = {}
    for count, side in ((32, 32), (320, 32), (8, 320)):
        for training, mode in ((False, "inference"), (True, "training")):
            size = f"{mode} | {count} of {side} px"
            rows[f"rotate, {size}"] = Call(partial(rotate, count, side, training), ("gather",), repeats=12)
            for name in ("f1", "f2", "f3", "f4"):
                prepare = partial(classifier, name, count, side, training)
                rows[f"{name.upper()}, {size}"] = Call(prepare, ("eager", "channels-last"), repeats=4)
        rows[f"Scattering | {count} of {side} px"] = Call(partial(scatter, count, side))
    for count, side in ((1000, 64), (10_000, 64), (1000, 640)):
        for method in ("fit", "predict"):
            rows[f"estimator.{method} | {count:,} of {side} px"] = Call(partial(estimator, "cnn", method, count, side))
    for count, side in ((1000, 64), (10_000, 64), (100, 200)):
        for method in ("fit", "predict"):
            prepare = partial(estimator, "scattering", method, count, side)
            rows[f"ScatteringClassifier.{method} | {count:,} of {side} px"] = Call(prepare)
    for kind, count in (("tiles", 1000), ("tiles", 10_000), ("photos", 100), ("micrographs", 100)):
        rows[f"load_labelled | {count:,} {kind}"] = Call(partial(load, kind, count), ("Pillow",))
    return dict(sorted(rows.items(), key=lambda row: row[0].split(" | ")[0]))


def commands() -> dict[str, Callable[[], str]]:
    """Each command's arguments, as a function that first writes the files that they name."""

    def train(kind: str, count: int) -> str:
        return f"train {folder(kind, count)} -o trained --epochs 1"

    def apply(command: str, kind: str, count: int, model: str = "cnn") -> str:
        return f"{command} {model_file(model)} {folder(kind, count)}"

    def reproduce(side: int, count: int) -> str:
        options = f"--resolution {side} --samples {count} --models f4 --runs 1 --epochs 8 --test-images 1000"
        return f"reproduce squares {options} -o {tempfile.mkdtemp(dir='.')}"

    many = (("tiles", 1000), ("tiles", 10_000), ("photos", 100), ("micrographs", 100))
    rows = {f"{command} | ": partial(str, command) for command in ("--help", "info", "demo")}
    rows |= {f"train | {count:,} {kind}": partial(train, kind, count) for kind, count in many}
    for command, inputs in {
        "predict": (("tiles", 1), *many),
        "explain": (("tiles", 1), ("tiles", 10), ("tiles", 100), ("photos", 10)),
        "stability": (("tiles", 10), ("tiles", 10_000), ("photos", 10)),
    }.items():
        rows |= {f"{command} | {count:,} {kind}": partial(apply, command, kind, count) for kind, count in inputs}
    rows["predict, scattering model | 1 tiles"] = partial(apply, "predict", "tiles", 1, "scattering")
    for side, count in ((32, 400), (32, 4000), (96, 400)):
        rows[f"reproduce | {count:,} of {side} px"] = partial(reproduce, side, count)
    return {f"rotsym {name}": arguments for name, arguments in rows.items()}


def megabytes(field: str, status: str | None = None) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", status or Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def median_seconds(job: Job, budget: float, least: int = 1, clock: Callable[[], float] = time.perf_counter) -> float:
    """Repeat a job for `budget` seconds and `least` times. The first half warms up caches and the heap."""
    times: list[float] = []
    while sum(times) < budget or len(times) < least:
        start = clock()
        job()
        times.append(clock() - start)
    return statistics.median(times[len(times) // 2 :])


def measure(name: str, contender: str) -> None:
    """Print a call's seconds, and how far its first run raises this process's memory."""
    call = calls()[name]
    job = call.prepare(contender)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    # On one thread, CPU time is the same figure without the machine's other work in it.
    before, clock = megabytes("VmRSS"), time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    seconds = median_seconds(job, 1e-9, clock=clock)
    memory = megabytes("VmHWM") - before
    if seconds < REPEAT_SECONDS or call.repeats:
        seconds = median_seconds(job, REPEAT_SECONDS, call.repeats, clock)
    print(seconds, memory)


def watch(code: str, *arguments: str, **environment: str) -> str:
    command = [sys.executable, "-c", WATCHED, code, *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


def time_call(name: str, contender: str, compared: bool) -> tuple[float, ...]:
    code = f"sys.path.insert(0, {str(Path(__file__).parent)!r}); import interfaces; interfaces.measure(*sys.argv[1:])"
    return tuple(map(float, watch(code, name, contender, **(FAIR if compared else {})).split()[:2]))


def time_process(code: str, arguments: Callable[[], str]) -> tuple[float, float]:
    outputs: list[str] = []
    arguments()  # writes the files before the clock starts
    seconds = median_seconds(lambda: outputs.append(watch(code, *arguments().split())), budget=3)
    return seconds, megabytes("VmHWM", outputs[-1])


def show(name: str, ours: tuple[float, ...], baseline: tuple[float, ...] | None = None) -> None:
    def cells(seconds: float, memory: float) -> str:
        return f"{f'{seconds:.3g} s' if seconds >= 0.9995 else f'{1e3 * seconds:.3g} ms'} | {memory:,.0f} MB"

    beside = f"{cells(*baseline)} | {baseline[0] / ours[0]:.1f}" if baseline else "| |"
    print(f"| {name} | {cells(*ours)} | {beside} |", flush=True)


def main(
    wanted: Annotated[list[str] | None, typer.Argument(help="Only the rows that contain one of these texts.")] = None,
    files: Annotated[Path | None, typer.Option(help="A folder that keeps the generated files for later runs.")] = None,
) -> None:
    def chosen(rows: dict[str, Any]) -> list[Any]:
        return [(name, row) for name, row in rows.items() if any(text in name for text in wanted or [""])]

    print(f"{torch.get_num_threads()} threads\n\n| interface | input | time | memory | baseline | memory | ratio |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(files or scratch)
        for name, call in chosen(calls()):
            ours = time_call(name, "ours", compared=bool(call.baselines))
            show(name, ours, min((time_call(name, each, True) for each in call.baselines), default=None))
        for name, code in chosen({"import torch | ": "import torch"}):
            show(name, time_process(code, str))
        for name, arguments in chosen(commands()):
            show(name, time_process(COMMAND, arguments))


if __name__ == "__main__":
    typer.run(main)
