"""What commands print: CSV for those that work through many files, and one line for a failure."""

import io
import sys
from typing import Any

import typer

from ..text import csv_line


def complain(error: Exception) -> None:
    """Put the cause of a failure in one line on standard error."""
    message = str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    elif isinstance(error, MemoryError):
        message = f"out of memory; use fewer or smaller images. {error}"
    typer.echo(f"rotsym: {message}", err=True)


class Rows:
    """Writes one row for each image, reports those that fail, and exits with code 1 if any did."""

    def __init__(self, *header: str) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
        self.failures = 0
        self.write(*header)

    def write(self, *cells: Any) -> None:
        try:
            print(csv_line(cells), flush=True)
        except OSError as error:
            error.filename = "standard output"
            raise

    def fail(self, error: Exception) -> None:
        self.failures += 1
        complain(error)

    def finish(self) -> None:
        if self.failures:
            raise ValueError(f"{self.failures} image(s) could not be used and have no row")
