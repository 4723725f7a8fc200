"""The values that a spreadsheet shows in the sheets of an xlsx file."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

NO_RESULT = "#FORMULA!"  # stands for a formula that was never computed

_MERGED = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')


class Workbook:
    """Open until `stack` closes."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        with self._named_damage():
            self._archive = stack.enter_context(zipfile.ZipFile(path))

    def unpacked_bytes(self) -> int:
        return sum(part.file_size for part in self._archive.infolist() if part.filename.endswith(".xml"))

    def visible_sheets(self) -> list[Any]:
        with self._named_damage():
            return [sheet for sheet in self._load(results=False).worksheets if sheet.sheet_state == "visible"]

    def rows(self, sheet: Any) -> Iterator[list[Any]]:
        """From the first row on. Cells that are merged down a column all have the value of the first."""
        with self._named_damage():
            starts = self._merged(sheet)
            running: dict[int, tuple[int, Any]] = {}  # column -> last row, value
            for number, row in enumerate(self._values(sheet), 1):
                for column, (last, value) in running.items():
                    if number <= last:
                        row += [None] * (column + 1 - len(row))
                        row[column] = value
                running.update((at, (last, row[at])) for at, last in starts.get(number, ()) if at < len(row))
                yield row

    def _values(self, sheet: Any) -> Iterator[list[Any]]:
        """openpyxl gives formulas or their results, and a result that was never computed looks like an empty cell."""
        sheet.reset_dimensions()  # some writers declare one cell, and others every column there is
        results = None
        for number, row in enumerate(sheet.iter_rows(), 1):
            if results is None and any(cell.data_type == "f" for cell in row):
                computed = self._load(results=True)[sheet.title]
                computed.reset_dimensions()
                results = computed.iter_rows(min_row=number)
            yield [
                NO_RESULT if (cell.data_type, result.data_type, result.value) == ("f", "n", None) else result.value
                for cell, result in zip(row, row if results is None else next(results), strict=True)
            ]

    def _merged(self, sheet: Any) -> dict[int, list[tuple[int, int]]]:
        """First row -> (column, last row). openpyxl lists merged cells only for a sheet that it holds whole."""
        from openpyxl.utils import column_index_from_string

        starts: dict[int, list[tuple[int, int]]] = {}
        for column, first, last in _MERGED.findall(self._archive.read(sheet._worksheet_path)):
            starts.setdefault(int(first), []).append((column_index_from_string(column.decode()) - 1, int(last)))
        return starts

    def _load(self, results: bool) -> Any:
        import openpyxl  # which a run without workbooks does not wait for

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # on styles that it would not write back
            book = openpyxl.load_workbook(self._path, read_only=True, data_only=results, keep_links=False)
        return self._stack.enter_context(closing(book))

    @contextmanager
    def _named_damage(self) -> Iterator[None]:
        try:
            yield
        except (PermissionError, MemoryError):
            raise
        except Exception as error:  # the archive, the XML and openpyxl each have their own types
            raise ValueError(f"{self._path}: not an xlsx workbook, or a damaged or encrypted one ({error})") from error
