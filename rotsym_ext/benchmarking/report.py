"""What a benchmark found, as a table and as JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from ..files import StrPath
from ..outputs import BENCHMARK, BENCHMARK_KEY, check_benchmark_path, write_output
from ..text import printable
from .settings import MODES, OURS

SUMMARY_HEADING = ("ours, ms", "fastest baseline, ms", "which", "ratio")

_FORMAT = 1
_NOTABLE_GRADIENT_DIFFERENCE = 0.05
_NOTABLE_WAITING = 0.1


@dataclass(frozen=True)
class Measurement:
    """One contender in one mode. What was not measured is None.

    Attributes:
        seconds: the median time of a step.
        first_seconds: the wall time to build, or compile, and to take a first step.
        peak_bytes: how far a step raises the memory in use.
        output_difference: from our outputs, as a share of the largest.
        gradient_difference: from our gradient, as a share of its norm.
        failure: why it has no figures.
    """

    seconds: float | None = None
    first_seconds: float | None = None
    peak_bytes: int | None = None
    output_difference: float | None = None
    gradient_difference: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class BenchmarkReport:
    """`inference` and `training` hold a measurement for "rotsym" and for each baseline. Printing gives a table."""

    subject: dict[str, Any]
    machine: dict[str, Any]
    inference: dict[str, Measurement]
    training: dict[str, Measurement]

    def fastest(self, mode: str = "inference") -> str | None:
        """The fastest baseline in "inference" or "training", or None if none ran."""
        if mode not in MODES:
            raise ValueError(f'mode must be "inference" or "training", got {mode!r}')
        times = {name: each.seconds for name, each in getattr(self, mode).items() if name != OURS and each.seconds}
        return min(times, key=times.__getitem__, default=None)

    def speedup(self, mode: str = "inference") -> float | None:
        """The fastest baseline's time over ours."""
        name = self.fastest(mode)
        return None if name is None else getattr(self, mode)[name].seconds / getattr(self, mode)[OURS].seconds

    def failures(self) -> list[str]:
        """A line for each baseline that has no figures in a mode, with the reason."""
        results = [(mode, name, each) for mode in MODES for name, each in getattr(self, mode).items()]
        return [f"{name}, {mode}: {printable(each.failure)}" for mode, name, each in results if each.failure]

    def summary(self) -> list[str]:
        """The cells under `SUMMARY_HEADING`, each as "inference / training", for a table of many reports."""
        cells = []
        for mode in MODES:
            results, name = getattr(self, mode), self.fastest(mode)
            times = [_figure(results.get(each, Measurement()).seconds, 1e3) for each in (OURS, name)]
            cells.append((*times, name or "-", _figure(self.speedup(mode), 1)))
        return [" / ".join(column) for column in zip(*cells, strict=True)]

    def to_json(self) -> str:
        speedups = {mode: {"ratio": self.speedup(mode), "baseline": self.fastest(mode)} for mode in MODES}
        return json.dumps({BENCHMARK_KEY: _FORMAT, "speedup": speedups, **asdict(self)}, indent=2) + "\n"

    def save(self, path: StrPath) -> None:
        """Write the JSON. It replaces no file but an earlier benchmark's."""
        check_benchmark_path(path)
        write_output(path, BENCHMARK, self.to_json().encode())

    def __repr__(self) -> str:
        return "\n".join([*self._heading(), "", *self._table(), "", *self._conclusions()])

    def _heading(self) -> list[str]:
        machine, shape = self.machine, "×".join(map(str, self.subject["images"]))
        where = f"{machine['instructions']}, {machine['threads']} thread(s)"
        if machine["device"] == "cuda":
            where = "CUDA graphs" if machine["cuda_graphs"] else "no CUDA graphs"
        return [
            f"{printable(self.subject['module'])} on {shape} {self.subject['dtype']} images",
            f"{machine['processor']}, {where}, torch {machine['torch']}; medians of {machine['clock']}",
        ]

    def _table(self) -> list[str]:
        lines = [f"{'':14}{'inference, ms':>15}{'MB':>9}{'training, ms':>15}{'MB':>9}"]
        for name in {**self.inference, **self.training}:
            line = f"{name:14}"
            for each in (self.inference.get(name, Measurement()), self.training.get(name, Measurement())):
                line += f"{_figure(each.seconds, 1e3):>15}{_figure(each.peak_bytes, 1e-6, decimals=1):>9}"
            lines.append(line)
        return lines

    def _conclusions(self) -> list[str]:
        lines, notes = [], []
        for mode in MODES:
            if not getattr(self, mode):
                lines.append(
                    f"{mode.capitalize()}: not measured" + ", as nothing needs a gradient" * (mode != MODES[0])
                )
            elif (ratio := self.speedup(mode)) is None:
                lines.append(f"{mode.capitalize()}: no baseline to compare with")
            else:
                lines.append(
                    f"{mode.capitalize()}: {ratio:.2f}× the speed of the fastest baseline, {self.fastest(mode)}"
                )
            for name, each in getattr(self, mode).items():
                if name != OURS and not each.failure and each.output_difference is None:
                    notes.append("The training step draws random numbers, so agreement was checked in inference only")
                elif (each.gradient_difference or 0) > _NOTABLE_GRADIENT_DIFFERENCE:
                    notes.append(f"{name}: its gradient differs by {each.gradient_difference:.0%}; do maxima tie?")
        if self.machine["clock"] == "wall time" and (waiting := self.machine["waiting_share"]) > _NOTABLE_WAITING:
            notes.append(f"Unreliable: the threads waited for a core {waiting:.0%} of the time. Try one thread")
        return [*lines, *self.failures(), *dict.fromkeys(notes)]


def _figure(value: float | None, unit: float, decimals: int | None = None) -> str:
    if value is None:
        return "-"
    value *= unit
    return f"{value:,.{decimals or (0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3)}f}"
