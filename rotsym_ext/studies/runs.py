"""Running a study's independent runs through joblib, saving each as it ends, and resuming."""

import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from ..learn.training import default_device
from ..outputs import STUDY, STUDY_RUNS, STUDY_SETTINGS, check_output, write_output
from ..progress import track

Record = dict[str, Any]
MAX_SEED = 2**63 - 1


def write_json(path: Path, content: Record) -> None:
    write_output(path, STUDY, json.dumps(content, indent=2).encode() + b"\n")


def write_report(directory: Path, results: Record, table: str) -> None:
    write_json(directory / "results.json", results)
    write_output(directory / "table.md", STUDY, table.encode())


def run_seed(*keys: int) -> int:
    """A seed that depends on a run's identity alone, and not on which runs came before it."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def spread(values: Sequence[float]) -> Record:
    """The median and the interquartile range."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return {"median": float(median), "iqr": float(high - low)}


def complete(
    directory: Path,
    settings: Record,
    runs: Mapping[str, Callable[[], Record]],
    outputs: Sequence[str],
    jobs: int | None,
) -> dict[str, Record]:
    """Every named run's record: from `directory` where it is saved there, and else by running it, in the given order.

    `outputs` names the files that the caller will write there, which must not be somebody else's. `jobs` is the
    number of workers; None means one for each core, or one in all beside a GPU.
    """
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, got {jobs}")
    _claim(directory, json.loads(json.dumps(settings)), outputs)
    paths = {name: directory / STUDY_RUNS / f"{name}.json" for name in runs}
    records = {name: _read_run(path, name) for name, path in paths.items() if path.exists()}
    pending = [name for name in runs if name not in records]
    if pending:
        workers = jobs or (1 if default_device().type == "cuda" else joblib.cpu_count())
        parallel = joblib.Parallel(
            min(workers, len(pending)),
            batch_size=1,
            return_as="generator_unordered",
            initializer=_end_with_parent,
            initargs=(os.getpid(),),
        )
        finished = parallel(joblib.delayed(_named)(name, runs[name]) for name in pending)
        with warnings.catch_warnings(), closing(finished):
            warnings.filterwarnings("ignore", r"\d+ tasks", module="joblib")  # its advice when a failure cancels runs
            for record in track(finished, "Runs", len(pending)):
                write_json(paths[record["name"]], record)
                records[record["name"]] = record
    return records


def _named(name: str, run: Callable[[], Record]) -> Record:
    return {"name": name, **run()}


def _end_with_parent(pid: int) -> None:
    """joblib's workers would outlive a killed study, and go on with runs that nobody will save."""

    def watch() -> None:
        while os.getppid() == pid:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _claim(directory: Path, settings: Record, outputs: Sequence[str]) -> None:
    """Start a study in `directory`, or check that the one there is this one."""
    path = directory / STUDY_SETTINGS
    if path.exists():
        saved = _read_json(path, "use another folder")
        for key in {**settings, **saved}:
            if saved.get(key) != settings.get(key):
                raise ValueError(
                    f"{directory} holds a study with {key} {saved.get(key)}, not {settings.get(key)}: "
                    "repeat its settings to resume it, or use another folder"
                )
    else:
        for name in (*outputs, STUDY_RUNS):
            if (directory / name).exists():
                raise ValueError(
                    f"{directory / name} exists, and no settings.json says whose it is: use another folder"
                )
        directory.mkdir(parents=True, exist_ok=True)
        write_json(path, settings)
    (directory / STUDY_RUNS).mkdir(exist_ok=True)
    for name in outputs:
        check_output(directory / name, STUDY)


def _read_run(path: Path, name: str) -> Record:
    remedy = "delete it to repeat that run"
    record = _read_json(path, remedy)
    if record.get("name") != name or not isinstance(record.get("error"), float):
        raise ValueError(f"{path} is not the record of run {name}: {remedy}")
    return record


def _read_json(path: Path, remedy: str) -> Record:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {remedy}") from error
