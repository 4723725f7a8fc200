"""Put a report together, and save it."""

from collections.abc import Iterator
from pathlib import Path

import jinja2

from ...files import StrPath
from ...learn.description import class_table, describe_model, unmeasured
from ...learn.labelled import Training
from ...outputs import REPORT_PAGE, REPORT_TABLES, check_report_folder, sign_report, write_report_files
from ...text import printable
from .plots import stability_svg
from .section import Captions, Section, data_url
from .turning import measure_turning

_NAMED_CONFLICTS = 5


def write_report(training: Training, folder: StrPath) -> Path:
    """Write report.html, images.csv and the figures into `folder`, and return the page's path."""
    held_out, model, test_set = training.held_out, training.model, training.test_set
    if held_out is None or len(held_out.answers.rows) < len(training.data.labels):
        raise ValueError("a report needs a prediction for every training image: give train_and_evaluate some folds")
    check_report_folder(folder)
    crop = getattr(model.classifier, "crop_", 1.0)
    sections = [Section(held_out, training.data, "", crop)]
    if test_set and training.test:
        sections.append(Section(training.test, test_set.data, "test_", crop))
    turning = measure_turning(model.classifier, sections[-1].data.images)
    files = {name: content for section in sections for name, content in section.files.items()}
    files["stability.svg"] = stability_svg(turning)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["percent"] = "{:.1%}".format
    page = templates.get_template("page.html").render(
        sections=sections,
        notes=list(_notes(training)),
        classes=class_table(
            model.classifier.classes_, training.counts, [each.evaluation.summary() for each in sections]
        ),
        facts=describe_model(model),
        turning=turning,
        stability=data_url("image/svg+xml", files["stability.svg"]),
    )
    files[REPORT_PAGE] = sign_report(page.encode(), (files[name] for name in REPORT_TABLES if name in files))
    write_report_files(folder, files)
    return Path(folder, REPORT_PAGE)


def _notes(training: Training) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    data, caption = training.data, Captions(training.data)
    if training.held_out and (names := unmeasured(training.held_out.classes, training.held_out.summary())):
        yield f"Not measured, as no fold could both learn and test them: {names}."
    if data.places is not None and data.groups is None:
        yield "Objects of one field lie in several folds, as there are few fields. The error may be higher in new ones."
    if training.conflicts:
        pairs = (
            " and ".join(f"{caption(row)} ({printable(data.labels[row])})" for row in pair)
            for pair in training.conflicts[:_NAMED_CONFLICTS]
        )
        yield f"{len(training.conflicts):,} image(s) look like copies of one with another label: {'; '.join(pairs)}."
    if training.test_set and (overlap := training.test_set.overlap()):
        yield f"Left out of the test error: {overlap}."
    if training.test_set and (caveat := training.test_set.caveat):
        yield f"{caveat.capitalize()}."
