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
_FORMULA = re.compile(rb"f(?<=[<:]f)[\s/>]")  # the tag <f>, by its rarest letter first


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
            starts, has_formulas = self._scan(sheet)
            sheet.reset_dimensions()  # some writers declare one cell, and others every column there is
            rows = self._results(sheet) if has_formulas else sheet.iter_rows(values_only=True)
            running: dict[int, tuple[int, Any]] = {}  # column -> last row, value
            for number, row in enumerate(map(list, rows), 1):
                for column, (last, value) in running.items():
                    if number <= last:
                        row += [None] * (column + 1 - len(row))
                        row[column] = value
                running.update((at, (last, row[at])) for at, last in starts.get(number, ()) if at < len(row))
                yield row

    def _results(self, sheet: Any) -> Iterator[list[Any]]:
        """openpyxl gives formulas or their results, and a result that was never computed looks like an empty cell.

        XlsxWriter stores 0 for it instead, and asks the next program to compute everything.
        """
        computed = self._load(results=True)[sheet.title]
        computed.reset_dimensions()
        placeholders = (None, 0) if b'fullCalcOnLoad="1"' in self._archive.read("xl/workbook.xml") else (None,)
        for cells, results in zip(sheet.iter_rows(), computed.iter_rows(), strict=True):
            yield [
                NO_RESULT
                if (cell.data_type, result.data_type) == ("f", "n") and result.value in placeholders
                else result.value
                for cell, result in zip(cells, results, strict=True)
            ]

    def _scan(self, sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], bool]:
        """Merged cells, as first row -> (column, last row), and whether there is a formula.

        openpyxl tells either only of a sheet that it has parsed whole.
        """
        from openpyxl.utils import column_index_from_string

        xml = self._archive.read(sheet._worksheet_path)
        starts: dict[int, list[tuple[int, int]]] = {}
        for column, first, last in _MERGED.findall(xml):
            starts.setdefault(int(first), []).append((column_index_from_string(column.decode()) - 1, int(last)))
        return starts, _FORMULA.search(xml) is not None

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
