"""What a model remembers of how it was trained and how well it did. It names no folder, image or patient."""

import functools
import importlib.metadata
import os
import platform
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np

TEST_SET = "test set"  # a measurement's method

_LIBRARIES = ("rotsym_ext", "torch", "numpy", "scikit-learn")
_UNRECORDED = ("verbose",)


@dataclass(frozen=True)
class Measurement:
    """An `Evaluation` in brief. For each class: its images, those that were given its label, and those of both."""

    method: str
    error: float
    interval: list[float]
    labelled: list[int]
    predicted: list[int]
    right: list[int]

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.error:.1%} (95% interval {low:.1%} to {high:.1%}): {self.tally()}"

    def tally(self) -> str:
        count = sum(self.labelled)
        wrong = count - sum(self.right)
        weighted = "" if abs(wrong / count - self.error) < 5e-4 else ", weighted for copies and class shares"
        return f"{wrong} of {count} images{weighted}"

    def precision(self, index: int) -> str:
        return _share(self.right[index], self.predicted[index])

    def recall(self, index: int) -> str:
        return _share(self.right[index], self.labelled[index])


@dataclass(frozen=True)
class TrainingRecord:
    """`counts` has the training images of each class, and `settings` the estimator's parameters."""

    counts: list[int]
    groups: int | None
    settings: dict[str, Any]
    versions: dict[str, str]
    sources: list[str] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)

    @classmethod
    def of(cls, estimator: Any, counts: np.ndarray, groups: np.ndarray | None) -> "TrainingRecord":
        parameters = estimator.get_params(deep=False)
        settings = {name: _plain(value) for name, value in parameters.items() if name not in _UNRECORDED}
        return cls(counts.tolist(), count_groups(groups), settings, _versions())

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TrainingRecord":
        return cls(**{**fields, "measurements": [Measurement(**each) for each in fields["measurements"]]})


def count_groups(groups: np.ndarray | None) -> int | None:
    return None if groups is None else len(set(groups.tolist()))


def last_name(path: str | os.PathLike[str]) -> str:
    """A file's or folder's own name, without the folders above it."""
    return PurePath(os.path.abspath(path)).name


@functools.cache
def _versions() -> dict[str, str]:
    """A library that is run from its source tree has none."""
    installed = (each for name in _LIBRARIES for each in islice(importlib.metadata.distributions(name=name), 1))
    return {**{each.metadata["Name"]: each.version for each in installed}, "Python": platform.python_version()}


def _plain(value: Any) -> Any:
    """A parameter as JSON can hold it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        return last_name(value) if os.path.isabs(value) else os.fspath(value)
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, np.random.RandomState):
        return type(value).__name__
    return value if value is None or isinstance(value, bool | int | float) else str(value)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"
