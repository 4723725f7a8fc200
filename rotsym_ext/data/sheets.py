"""The rows of a CSV, TSV or xlsx file, from its header on."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .workbook import NO_RESULT, Workbook

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNSUPPORTED = (".xls", ".xlsb", ".ods", ".ecsv", ".vot", ".cat", ".parquet")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *WORKBOOK_SUFFIXES, *_UNSUPPORTED)
MAX_ROWS = 1_048_576  # as many as a spreadsheet has
MAX_TEXT_BYTES = 2**32
MAX_WORKBOOK_BYTES = 2**29  # unpacked

_COLUMNS = ("label", "group", "x", "y", "size")
_DELIMITERS = ",;\t|"
_HEADER_ROWS = 200  # a catalogue's preamble describes each of its columns
_HEAD_CHARACTERS = 2**22
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")
_TEXT_GUARD = re.compile(r"^'(?=[=+\-@])")  # as before a cell that a spreadsheet would take for a formula


class Sheet(NamedTuple):
    """The header's names in lower case, and the rows below it with their numbers, as a spreadsheet shows them."""

    header: list[str]
    rows: Iterator[tuple[int, Sequence[Any]]]
    delimiter: str | None  # None for a workbook


def is_path_column(name: str) -> bool:
    return name == "path" or name.startswith("path_")


def is_used_column(name: str) -> bool:
    return is_path_column(name) or name in _COLUMNS


def cell_text(cell: Any) -> str:
    """Raises ValueError for a cell whose content is lost, with a phrase that can follow its column's name."""
    text = "" if cell is None else str(cell).upper() if isinstance(cell, bool) else str(cell).strip()
    if text.isascii() and not text.startswith(("#", "'")):
        return text
    if text == NO_RESULT:
        raise ValueError("is a formula with no saved result; open the file in a spreadsheet program and save it")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"holds the spreadsheet error {text}")
    if re.search("[\udc80-\udcff]", text):
        raise ValueError("is not UTF-8 text; save the table as CSV UTF-8 or xlsx")
    return _TEXT_GUARD.sub("", unicodedata.normalize("NFC", text))


@contextmanager
def open_sheet(path: Path) -> Iterator[Sheet]:
    """Raises ValueError for a file with no header, or past a limit."""
    if path.suffix.lower() in _UNSUPPORTED:
        raise ValueError(f"{path}: {path.suffix} tables are not supported; save it as xlsx or CSV")
    with ExitStack() as stack:
        yield (_workbook if path.suffix.lower() in WORKBOOK_SUFFIXES else _text)(path, stack)


def _names(row: Sequence[Any]) -> list[str]:
    """Catalogues put # before their header, and a file that was joined from several has a byte-order mark there."""
    return [" ".join(str(cell or "").lstrip("#\ufeff").split()).lower() for cell in row]


def _find_header(rows: Iterator[Sequence[Any]]) -> tuple[int, int, list[str]]:
    """Of the first rows, the one with a path column and the most other known ones: how many, minus its index, names."""
    best: tuple[int, int, list[str]] = (0, 0, [])
    with suppress(csv.Error):  # as under a wrong delimiter. The rows themselves are read strictly
        for index, names in enumerate(map(_names, islice(rows, _HEADER_ROWS))):
            columns = {name for name in names if is_used_column(name) and not re.search(r"[./\\,;|]", name)}
            if any(map(is_path_column, columns)):
                best = max(best, (len(columns), -index, names))
    return best


def _no_header(path: Path, advice: str = "") -> ValueError:
    return ValueError(
        f"{path}: found no header with a column named path in the first {_HEADER_ROWS} rows; "
        f"name the column of files path, or several path_CHANNEL, and that of the classes label{advice}"
    )


def _past_limit(path: Path, limit: str) -> ValueError:
    return ValueError(f"{path}: the table is past the limit of {limit}; split it, or drop columns that are not used")


def _text(path: Path, stack: ExitStack) -> Sheet:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise _past_limit(path, f"{MAX_TEXT_BYTES >> 30} GiB")
    with open(path, "rb") as binary:
        feeds = returns = 0
        while block := binary.read(2**20):
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
            if max(feeds, returns) > MAX_ROWS:
                raise _past_limit(path, f"{MAX_ROWS:,} rows")
    # Bytes that are not UTF-8 matter only in the columns that are used.
    file = stack.enter_context(open(path, encoding="utf-8-sig", errors="surrogateescape", newline=""))  # noqa: SIM115
    head = list(islice(iter(lambda: file.readline(_HEAD_CHARACTERS), ""), _HEADER_ROWS))
    found = [_find_header(_cells_by_line(head, delimiter)) for delimiter in _DELIMITERS]
    (count, index, _), delimiter = max(zip(found, _DELIMITERS, strict=True), key=lambda pair: pair[0][:2])
    if not count:
        raise _no_header(path, ", part the cells with commas, semicolons or tabs, and save it as UTF-8")
    file.seek(0)
    reader = csv.reader(islice(file, -index, None), delimiter=delimiter, skipinitialspace=True, strict=True)

    def rows() -> Iterator[tuple[int, list[str]]]:
        number = -index
        try:
            for number, row in enumerate(reader, 1 - index):
                yield number, row
        except csv.Error as error:
            raise ValueError(f"{path}, row {number + 1}: a quote is misplaced or never closed ({error})") from None

    numbered = rows()
    return Sheet(_names(next(numbered)[1]), numbered, delimiter)


def _cells_by_line(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    """The row that would start at each line, so that a stray quote in a title hides nothing."""
    for start in range(len(lines)):
        yield next(csv.reader(lines[start : start + 8], delimiter=delimiter, skipinitialspace=True), [])


def _workbook(path: Path, stack: ExitStack) -> Sheet:
    book = Workbook(path, stack)
    if book.unpacked_bytes() > MAX_WORKBOOK_BYTES:
        raise _past_limit(path, f"{MAX_WORKBOOK_BYTES >> 20} MiB unpacked, for a workbook")
    tables = [(sheet, found) for sheet in book.visible_sheets() if (found := _find_header(book.rows(sheet)))[0]]
    if not tables:
        raise _no_header(path)
    if len(tables) > 1:
        names = ", ".join(repr(sheet.title) for sheet, _ in tables)
        raise ValueError(f"{path}: the sheets {names} each have a path column; hide all but one, or save each apart")
    sheet, (_, index, header) = tables[0]
    return Sheet(header, islice(enumerate(book.rows(sheet), 1), 1 - index, MAX_ROWS), None)
