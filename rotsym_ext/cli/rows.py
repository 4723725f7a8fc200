"""What commands print: CSV for those that work through many files, and one line for a failure."""

import csv
import io
import re
import sys
from typing import Any

import typer

SEPARATORS = ";\t\r\n"  # at which a spreadsheet may also part cells or rows
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_LATER_FORMULA = re.compile(rf"""(?<=[{SEPARATORS}])(?=[\s"]*[=+\-@])""")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def complain(error: Exception) -> None:
    """Put the cause of a failure in one line on standard error."""
    message = str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    elif isinstance(error, MemoryError):
        message = f"out of memory; use fewer or smaller images. {error}"
    typer.echo(f"rotsym: {message}", err=True)


class Rows:
    """Writes one row for each file, reports the files that fail, and exits with code 1 if any did."""

    def __init__(self, *header: str) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
        self.failures = 0
        self.write(*header)

    def write(self, *cells: Any) -> None:
        line = io.StringIO()
        first, *others = (_as_text(str(cell)) for cell in cells)
        # Read with another separator, only the quotes that open a line hold a cell together.
        others = [_LATER_FORMULA.sub("'", cell) for cell in others]
        csv.writer(line, lineterminator=SEPARATORS).writerow([first, *others])  # cells that hold one are quoted
        try:
            print(line.getvalue().removesuffix(SEPARATORS), flush=True)
        except OSError as error:
            error.filename = "standard output"
            raise

    def fail(self, error: Exception) -> None:
        self.failures += 1
        complain(error)

    def finish(self) -> None:
        if self.failures:
            raise ValueError(f"{self.failures} file(s) could not be used and have no row")


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell
