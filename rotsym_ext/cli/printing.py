"""Tables and results for a terminal."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import typer

from ..text import printable

if TYPE_CHECKING:
    from ..learn.evaluation.results import Evaluation

_MAX_MATRIX_CLASSES = 30


def print_facts(facts: Mapping[str, object]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        typer.echo(f"{name:{width}}  {'none' if text in ('', None) else text}")


def print_table(heading: Sequence[str], rows: Sequence[Sequence[object]], names: int = 1) -> None:
    """The first `names` columns hold text, and the rest numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(title, justify="left" if index < names else "right") for index, title in enumerate(heading))
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=400)  # a table cut to the terminal's width would lose counts
    with console.capture() as drawn:
        console.print(table)
    typer.echo(drawn.get(), nl=False)  # which writes UTF-8 in an ASCII locale too


def print_evaluation(evaluation: "Evaluation") -> None:
    """The error, and the confusion matrix or, for many classes, its cells that are not empty."""
    from ..data.labels import class_order

    typer.echo(f"{evaluation.method.capitalize()} error {evaluation.summary()}")
    order = class_order(evaluation.classes)
    names, confusion = evaluation.classes[order], evaluation.confusion[order][:, order]
    if len(names) <= _MAX_MATRIX_CLASSES:
        numbers = [f"#{number + 1}" for number in range(len(names))]
        rows = [[f"{number} {name}", *row] for number, name, row in zip(numbers, names, confusion, strict=True)]
        print_table(["true \\ predicted", *numbers], rows)
    else:
        cells = zip(*confusion.nonzero(), strict=True)
        rows = [[names[true], names[predicted], confusion[true, predicted]] for true, predicted in cells]
        print_table(["true", "predicted", "images"], rows, names=2)
