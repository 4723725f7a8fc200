"""A model in words, for `rotsym info` and the report."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.labels import class_order
from ..data.value_range import ValueRange
from ..text import printable
from .image_model import ImageModel
from .record import TEST_SET, Measurement

_KINDS = {"cnn": "CNN", "scattering": "scattering and an SVM"}


def describe_model(model: ImageModel) -> dict[str, str]:
    """What a model takes and, if it has a record, how it was trained and how well it did."""
    classifier = model.classifier
    facts = {
        "model": _KINDS.get(getattr(classifier, "KIND", ""), type(classifier).__name__),
        "classes": str(len(classifier.classes_)),
        "input": "×".join(map(str, model.preprocessing.shape)),
    }
    if values := describe_values(model.preprocessing.values):
        facts["input"] += f", trained on {values}"
    facts.update(describe_choices(classifier))
    if (flip := getattr(getattr(classifier, "network_", classifier), "flip", None)) is not None:
        facts["mirror images"] = "have the same class" if flip else "may have another class"
    record = getattr(classifier, "training_", None)
    if record is None:
        return {**facts, "training": "not recorded; a model that is trained by this version has a record"}
    groups = "" if record.groups is None else f" in {record.groups:,} groups"
    sources = f", from {', '.join(record.sources)}" if record.sources else ""
    facts["trained on"] = f"{sum(record.counts):,} images{groups}{sources}"
    facts["settings"] = ", ".join(f"{name}={value}" for name, value in record.settings.items())
    facts["versions"] = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    errors = {f"{each.method} error": str(each) for each in record.measurements}
    return {name: printable(text) for name, text in {**facts, **(errors or {"error": "not measured"})}.items()}


def describe_values(values: ValueRange) -> str | None:
    """The training images' values as they were stored, if those are on record."""
    return None if values.typical is None else values.encoding.describe(values.low, values.high)


def describe_choices(classifier: Any) -> dict[str, str]:
    """What a CNN's fit has settled: the part of the frame that it looks at, its resolution, and its backbone's say."""
    choices = {}
    if hasattr(classifier, "size_"):
        part = "the whole frame" if classifier.crop_ == 1 else f"the central {classifier.crop_:.0%} of the frame's side"
        choices["network input"] = f"{part}, at {classifier.size_} px"
    if backbone := getattr(classifier, "backbone_", None):
        choices["backbone"] = f"{printable(backbone.name)}, with {backbone.share:.0%} of the vote"
    return choices


def class_table(
    classes: np.ndarray, counts: Sequence[int] | None = None, measurements: Sequence[Measurement] = ()
) -> list[list[str]]:
    """A heading, and a row for each class: its training images, and its precision and recall by each measurement."""
    columns = [["class", *map(printable, classes)]]
    if counts is not None:
        columns.append(["images", *(f"{count:,}" for count in counts)])
    for each in measurements:
        prefix = "test " if each.method == TEST_SET else ""
        columns.append([f"{prefix}precision", *map(each.precision, range(len(classes)))])
        columns.append([f"{prefix}recall", *map(each.recall, range(len(classes)))])
    heading, *rows = map(list, zip(*columns, strict=True))
    return [heading, *(rows[index] for index in class_order(classes))]


def unmeasured(classes: np.ndarray, measurement: Measurement) -> str:
    """The names of the classes of which no image was tested."""
    return ", ".join(printable(classes[index]) for index in class_order(classes) if not measurement.labelled[index])
