"""A classifier together with the way it reads files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.entries import Entry, Place
from ..data.preprocessing import Preprocessing
from ..data.sources import Sources, find_entries
from ..progress import track
from .prediction import FittedClassifier, assess

_BATCH_VALUES = 2**23  # of the images that `predict` holds at once
_MAX_BATCH = 256

OnError = Callable[[Exception], None] | None


class _Answer(NamedTuple):
    path: Path
    label: Any
    probability: float


class Prediction(_Answer):
    """Unpacks as (path, label, probability).

    `unfamiliar` says that the image is unlike the training images. `probabilities` has every class's, in the order of
    `classes_`. An object in a field has its table's x, y and size in `place`.
    """

    unfamiliar: bool = False
    probabilities: np.ndarray
    place: Place | None = None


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

    def predict(self, paths: Sources, on_error: OnError = None) -> Iterator[Prediction]:
        """Classify files, folders, tables and .npz files, in their order, and hold few images at a time.

        An image that cannot be read raises, or goes to `on_error`.
        """
        return self.predict_entries(find_entries(paths, on_error), on_error)

    def predict_entries(
        self, entries: Sequence[Entry], on_error: OnError = None, progress: str | None = None
    ) -> Iterator[Prediction]:
        """`predict`, for images that have been found already. `progress` labels a bar, if there is a terminal."""
        prepared = track(self.preprocessing.prepare_entries(entries), progress, len(entries))
        size = int(np.clip(_BATCH_VALUES // np.prod(self.preprocessing.shape), 1, _MAX_BATCH))
        waiting: dict[int, Prediction | Exception] = {}  # a table's rows need not be sorted by field
        turn = 0
        while batch := dict(islice(prepared, size)):
            read = {index: image for index, image in batch.items() if not isinstance(image, Exception)}
            waiting.update((index, error) for index, error in batch.items() if isinstance(error, Exception))
            if read:
                paths = [Path(entries[index].name) for index in read]
                waiting.update(zip(read, self.classify(paths, *zip(*read.values(), strict=True)), strict=True))
            while turn in waiting:
                result = waiting.pop(turn)
                if not isinstance(result, Exception):
                    result.place = entries[turn].place
                    yield result
                elif on_error is None:
                    prepared.close()  # as `raising` does
                    raise result
                else:
                    on_error(result)
                turn += 1

    def classify(
        self, paths: Iterable[Path], images: Iterable[np.ndarray], oversized: Iterable[bool]
    ) -> Iterator[Prediction]:
        """Predictions for what `Preprocessing.prepare` gave."""
        probabilities, marks = assess(self.classifier, np.stack(list(images)), np.array(oversized))
        labels = self.classifier.classes_[probabilities.argmax(axis=1)].tolist()
        answers = map(Prediction, paths, labels, probabilities.max(axis=1).tolist())
        for answer, mark, row in zip(answers, marks.tolist(), probabilities, strict=True):
            answer.unfamiliar, answer.probabilities = mark, row
            yield answer
