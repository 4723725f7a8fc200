"""The part of a report that tells of one evaluation: its figures, its table of images, and what the page shows."""

import base64
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from ...data.entries import coordinate
from ...data.folders import LabelledImages
from ...data.labels import class_order
from ...learn.evaluation.results import Evaluation
from ...text import csv_line, printable
from .plots import calibration_svg, confusion_svg
from .thumbnails import most_doubtful, thumbnail, typical_mistakes

_NAME_LENGTH = 60
_LISTED_CONFUSIONS = 10


class Card(NamedTuple):
    """One image on the page."""

    picture: str
    name: str
    label: str
    predicted: str
    probability: float
    doubt: float


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


class Captions:
    """Each image's name, with its own folder if that tells it from others. A page is passed on, so it has no more."""

    def __init__(self, data: LabelledImages) -> None:
        self.data = data
        self._parts = 1 if len(set(map(os.path.dirname, data.names or []))) <= 1 else 2

    def __call__(self, row: int) -> str:
        return printable(PurePath(*PurePath(self.data.describe(row)).parts[-self._parts :]), _NAME_LENGTH)


@dataclass(frozen=True)
class Section:
    """`prefix` begins the names of its files, and `crop` is the share of an image's side that the model looks at."""

    evaluation: Evaluation
    data: LabelledImages
    prefix: str
    crop: float

    @cached_property
    def files(self) -> dict[str, bytes]:
        evaluation, order = self.evaluation, class_order(self.evaluation.classes)
        files = {
            "images.csv": self._table(),
            "confusion.svg": confusion_svg(
                evaluation.confusion[np.ix_(order, order)], evaluation.classes[order].tolist()
            ),
            "calibration.svg": calibration_svg(evaluation.answers),
        }
        return {self.prefix + name: content for name, content in files.items()}

    def figure(self, name: str) -> str:
        return data_url("image/svg+xml", self.files[self.prefix + name])

    def groups(self) -> int:
        """The independent sets among the images that are counted."""
        answers = self.evaluation.answers
        return len(set(answers.sets[answers.counted].tolist()))

    def expected_error(self) -> float:
        """The error rate that the probabilities claim."""
        answers = self.evaluation.answers
        return float(1 - answers.probability[answers.counted].mean())

    def confusions(self) -> list[tuple[str, str, int]]:
        """The commonest mistakes: the label, the prediction and the count."""
        counts = self.evaluation.confusion * ~np.eye(len(self.evaluation.classes), dtype=bool)
        cells = sorted(np.argwhere(counts).tolist(), key=lambda cell: -counts[tuple(cell)])[:_LISTED_CONFUSIONS]
        return [(self._class(row), self._class(column), counts[row, column]) for row, column in cells]

    def mistakes(self) -> list[Card]:
        return self._cards(typical_mistakes(self.evaluation.answers))

    def doubtful(self) -> list[Card]:
        return self._cards(most_doubtful(self.evaluation.answers))

    def _class(self, index: int) -> str:
        return printable(self.evaluation.classes[index], _NAME_LENGTH)

    def _cards(self, chosen: list[int]) -> list[Card]:
        answers, encoding, caption = (
            self.evaluation.answers,
            self.data.preprocessing.values.encoding,
            Captions(self.data),
        )
        white = encoding.white if encoding.is_8_bit and self.data.images.shape[1] == 3 else None
        columns = answers.rows, answers.targets, answers.predicted, answers.probability, answers.doubt
        return [
            Card(
                data_url(*thumbnail(self.data.images[row], white, self.crop)),
                caption(row),
                self._class(target),
                self._class(predicted),
                probability,
                doubt,
            )
            for row, target, predicted, probability, doubt in zip(*(each[chosen] for each in columns), strict=True)
        ]

    def _table(self) -> bytes:
        answers, classes, data = self.evaluation.answers, self.evaluation.classes, self.data
        columns = {
            "path": [data.names[row] if data.names else row for row in answers.rows],
            "label": classes[answers.targets],
            "predicted": classes[answers.predicted],
            "probability": [f"{value:.4f}" for value in answers.probability],
            "doubt": [f"{value:.6f}" for value in answers.doubt],
        }
        if data.places is not None:
            for name, values in zip(("x", "y", "size"), data.places[answers.rows].T, strict=True):
                if not np.isnan(values).all():
                    columns[name] = ["" if np.isnan(value) else coordinate(value) for value in values.tolist()]
        rows = [columns.keys(), *zip(*columns.values(), strict=True)]
        return "".join(f"{csv_line(row)}\n" for row in rows).encode(errors="surrogateescape")
