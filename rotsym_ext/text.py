"""Keep users' names text wherever they are written: in a CSV file, on a terminal or in a figure."""

import csv
import io
import re
from collections.abc import Iterable

SEPARATORS = ";\t\r\n"  # at which a spreadsheet may also part cells or rows
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_LATER_FORMULA = re.compile(rf"""(?<=[{SEPARATORS}])(?=[\s"]*[=+\-@])""")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
# Controls, changes of writing direction, the bytes of a file name that is not Unicode, and what XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def csv_line(cells: Iterable[object]) -> str:
    """One row, without its line ending, in which a spreadsheet finds no formula."""
    line = io.StringIO()
    first, *others = (_as_text(str(cell)) for cell in cells)
    # Read with another separator, only the quotes that open a line hold a cell together.
    others = [_LATER_FORMULA.sub("'", cell) for cell in others]
    csv.writer(line, lineterminator=SEPARATORS).writerow([first, *others])  # cells that hold one are quoted
    return line.getvalue().removesuffix(SEPARATORS)


def printable(name: object, length: int | None = None) -> str:
    """`name` with escapes for what cannot be shown, and without its middle if it is longer than `length`."""
    text = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(name))
    if length is None or len(text) <= length:
        return text
    return f"{text[: length // 2]}…{text[len(text) - (length - 1) // 2 :]}"


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell
