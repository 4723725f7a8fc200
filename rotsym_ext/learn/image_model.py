"""A classifier together with the way it reads files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.folders import find_images
from ..data.preprocessing import Preprocessing, map_files
from ..files import StrPath

_BATCH_VALUES = 2**22  # of the images that `predict` holds at once
_MAX_BATCH = 256


class Prediction(NamedTuple):
    path: Path
    label: Any
    probability: float


@dataclass(frozen=True)
class ImageModel:
    """A fitted classifier of (n, C, H, W) arrays, and the preprocessing that makes those from files."""

    classifier: Any
    preprocessing: Preprocessing

    def predict(
        self, paths: Iterable[StrPath], on_error: Callable[[Exception], None] | None = None
    ) -> Iterator[Prediction]:
        """Classify files and folders in bounded memory. A file that cannot be read raises, or goes to `on_error`."""
        return self.predict_files(find_images(paths), on_error)

    def predict_files(
        self, files: Iterator[Path], on_error: Callable[[Exception], None] | None
    ) -> Iterator[Prediction]:
        """`predict`, for files that have been found already."""
        size = np.clip(_BATCH_VALUES // (self.preprocessing.channels * self.preprocessing.side**2), 1, _MAX_BATCH)
        while batch := list(islice(files, size)):
            paths, images = [], []
            for path, result in zip(batch, list(map_files(self._try_to_read, batch)), strict=True):
                if not isinstance(result, Exception):
                    paths.append(path)
                    images.append(result)
                elif on_error is None:
                    raise result
                else:
                    on_error(result)
            if images:
                probabilities = self.classifier.predict_proba(np.stack(images))
                labels = self.classifier.classes_[probabilities.argmax(axis=1)]
                yield from map(Prediction, paths, labels.tolist(), probabilities.max(axis=1).tolist())

    def _try_to_read(self, path: Path) -> np.ndarray | Exception:
        try:
            return self.preprocessing.read(path)
        except (ValueError, OSError) as error:
            error.__cause__ = error.__context__ = None  # their frames would keep a full-size image alive
            return error.with_traceback(None)
