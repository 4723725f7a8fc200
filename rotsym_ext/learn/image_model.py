"""A classifier together with the way it reads files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.images import read_image
from ..data.listing import find_images
from ..data.preprocessing import Preprocessing, map_files
from ..files import StrPath
from .prediction import FittedClassifier, assess

_BATCH_VALUES = 2**22  # of the images that `predict` holds at once
_MAX_BATCH = 256


class _Answer(NamedTuple):
    path: Path
    label: Any
    probability: float


class Prediction(_Answer):
    """Unpacks as (path, label, probability). `unfamiliar` says that the image is unlike the training images."""

    unfamiliar: bool = False


@dataclass(frozen=True)
class ImageModel:
    """A fitted classifier of (n, C, H, W) arrays, and the preprocessing that makes those from files."""

    classifier: Any
    preprocessing: Preprocessing

    @classmethod
    def of(cls, classifier: FittedClassifier) -> "ImageModel":
        """For a classifier that was fitted on arrays: files are brought to the size and scale of those."""
        if classifier.value_range_ is None:
            raise ValueError("this classifier comes from a file of format 1: save the whole model that was loaded")
        channels, *sides = classifier.input_shape()
        height, longest = None if min(sides) == max(sides) else min(sides), max(classifier.image_shape_[1:])
        return cls(classifier, Preprocessing(max(sides), channels, classifier.value_range_, longest, height))

    def predict(
        self, paths: Iterable[StrPath], on_error: Callable[[Exception], None] | None = None
    ) -> Iterator[Prediction]:
        """Classify files and folders in bounded memory. A file that cannot be read raises, or goes to `on_error`."""
        return self.predict_files(find_images(paths), on_error)

    def predict_files(
        self, files: Iterator[Path], on_error: Callable[[Exception], None] | None
    ) -> Iterator[Prediction]:
        """`predict`, for files that have been found already."""
        size = int(np.clip(_BATCH_VALUES // np.prod(self.preprocessing.shape), 1, _MAX_BATCH))
        while batch := list(islice(files, size)):
            read = []
            for path, result in zip(batch, list(map_files(self._try_to_read, batch)), strict=True):
                if not isinstance(result, Exception):
                    read.append((path, *result))
                elif on_error is None:
                    raise result
                else:
                    on_error(result)
            if read:
                yield from self.classify(*zip(*read, strict=True))

    def classify(
        self, paths: Iterable[Path], images: Iterable[np.ndarray], oversized: Iterable[bool]
    ) -> Iterator[Prediction]:
        """Predictions for what `Preprocessing.prepare` gave."""
        probabilities, marks = assess(self.classifier, np.stack(list(images)), np.array(oversized))
        labels = self.classifier.classes_[probabilities.argmax(axis=1)].tolist()
        answers = map(Prediction, paths, labels, probabilities.max(axis=1).tolist())
        for answer, mark in zip(answers, marks.tolist(), strict=True):
            answer.unfamiliar = mark
            yield answer

    def _try_to_read(self, path: Path) -> tuple[np.ndarray, bool] | Exception:
        try:
            return self.preprocessing.prepare(read_image(path), str(path))
        except (ValueError, OSError) as error:
            error.__cause__ = error.__context__ = None  # their frames would keep a full-size image alive
            return error.with_traceback(None)
