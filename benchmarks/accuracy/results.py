"""A file of finished fits, one JSON line each, so that a long benchmark can be stopped and resumed."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

KEYS = ("set", "labels", "method", "seed")
Key = tuple[str, int, str, int]
Cells = dict[tuple[str, int, str], list[dict[str, Any]]]


class Results:
    def __init__(self, path: Path, device: str) -> None:
        path.touch()
        self.path, self.machine = path, {"threads": torch.get_num_threads(), "device": device}
        self.runs = [json.loads(line) for line in path.read_text().splitlines()]
        if not all(self.machine.items() <= run.items() for run in self.runs):
            raise SystemExit(f"{path} was measured on another device or number of threads")

    def __contains__(self, key: Key) -> bool:
        return any(tuple(run[name] for name in KEYS) == key for run in self.runs)

    def add(self, key: Key, figures: dict[str, Any]) -> None:
        self.runs.append(dict(zip(KEYS, key, strict=True)) | self.machine | figures)
        with self.path.open("a") as file:
            print(json.dumps(self.runs[-1]), file=file)

    def cells(self) -> Cells:
        """The seeds' runs for each set, number of labels and method."""
        cells = defaultdict(list)
        for run in self.runs:
            cells[run["set"], run["labels"], run["method"]].append(run)
        return dict(cells)
