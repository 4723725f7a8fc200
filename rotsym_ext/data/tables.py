"""Read a table of files, or of objects in fields."""

import functools
import math
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from .entries import Entry, Place
from .sheets import Sheet, cell_text, is_used_column, open_sheet
from .table_numbers import Numbers

_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}")
_MEASURED = re.compile(r"[\d.,eE+ -]*|nan?", re.IGNORECASE)
_NO_VALUE = {"na", "n/a", "nan", "null", "<na>"}
_REPEATS = 3  # rows for each file, from which a table without x and y is taken to list objects
# The columns that give away a table of `predict` or `explain`, and a report's images.csv.
_OWN_COLUMNS = ({"path", "label", "probability", "unfamiliar"}, {"path", "label", "predicted", "probability", "doubt"})

Row = tuple[int, dict[str, str]]


class OwnTableError(ValueError):
    """The table is this package's output."""


def read_table(path: Path, labelled: bool) -> list[Entry]:
    """An entry for each row, in order. If `labelled`, rows without a label are left out, with a warning."""
    with open_sheet(path) as sheet:
        columns = _columns(path, sheet.header, labelled)
        rows = list(_rows(path, sheet, columns))
    if not rows:
        raise ValueError(f"{path}: the table has no rows below its header")
    if labelled:
        rows = _labelled(path, rows)
    filled = [name for name in columns if any(cells[name] for _, cells in rows)]
    channels = _channels(filled, rows)
    axes = [name for name in ("x", "y", "size") if name in filled]
    if ("x" in axes) != ("y" in axes):
        raise ValueError(f"{path}: an object needs both x and y, but only {axes[0]} is given")
    axes = axes if "x" in axes else []
    numbers = Numbers([[cells[name] for _, cells in rows] for name in axes], sheet.delimiter)
    locate, entries = _locator(path.parent), []
    for number, cells in rows:
        origin = f"{path}, row {number}"
        for name in (*channels, *(["group"] if "group" in filled else [])):
            if not cells.get(name):
                raise ValueError(f"{origin}: {name} is empty")
        files = tuple(locate(cells[name]) for name in channels)
        place = Place(*(_pixels(origin, name, cells[name], numbers) for name in axes)) if axes else None
        label, group = (_name(cells.get(name, ""), sheet.delimiter) for name in ("label", "group"))
        entries.append(Entry(str(files[0]), files, label, group, place, channels, origin))
    if not axes:
        _check_not_objects(path, entries)
    return entries


def _columns(path: Path, header: list[str], labelled: bool) -> dict[str, list[int]]:
    """Where each column that is needed stands."""
    if any(own <= set(header) for own in _OWN_COLUMNS):
        raise OwnTableError(
            f"{path}: left out, as rotsym wrote it; to use its rows once you have checked them, "
            "delete its probability column, and put back any group or path_* columns"
        )
    if labelled and "label" not in header:
        raise ValueError(f"{path}: has no column named label, only {', '.join(filter(None, header[:20]))}")
    columns: dict[str, list[int]] = {}
    for index, name in enumerate(header):
        if is_used_column(name) and (labelled or name not in ("label", "group")):
            columns.setdefault(name, []).append(index)
    return columns


def _rows(path: Path, sheet: Sheet, columns: dict[str, list[int]]) -> Iterator[Row]:
    """The cells of `columns`, in the rows that have any. Joined files repeat their header."""
    width = len(sheet.header)
    for number, row in sheet.rows:
        if sheet.delimiter and "".join(row[width:]).strip():
            raise ValueError(
                f"{path}, row {number}: has {len(row)} cells under a header of {width}; "
                f"put quotes around a cell that holds {sheet.delimiter!r}"
            )
        cells = {}
        for name, indices in columns.items():
            try:
                cells[name], *others = {cell_text(row[index]) if index < len(row) else "" for index in indices}
                if others:
                    raise ValueError(f"stands in {len(indices)} columns, which differ here; delete or rename one")
            except ValueError as error:
                raise ValueError(f"{path}, row {number}: {name} {error}") from None
        if any(cells.values()) and not all(text.lower().lstrip("#\ufeff ") == name for name, text in cells.items()):
            yield number, cells


def _channels(filled: list[str], rows: list[Row]) -> tuple[str, ...]:
    """`path` comes first. A column of numbers, such as path_length, is a measurement."""
    named = [name for name in filled if name.startswith("path_")]
    others = tuple(name for name in named if not all(_MEASURED.fullmatch(cells[name]) for _, cells in rows))
    return ("path", *others) if "path" in filled or not others else others


def _labelled(path: Path, rows: list[Row]) -> list[Row]:
    bare = [number for number, cells in rows if not cells["label"]]
    if len(bare) == len(rows):
        raise ValueError(f"{path}: no row has a label")
    if bare:
        warnings.warn(f"{path}: left out {len(bare):,} row(s) with no label, such as row {bare[0]}", stacklevel=2)
    for label, count in Counter(cells["label"] for _, cells in rows).items():
        if label.lower() in _NO_VALUE:
            warnings.warn(
                f"{path}: {label!r} is taken as a class, of {count:,} row(s); empty those cells if it means no label",
                stacklevel=2,
            )
    return [(number, cells) for number, cells in rows if cells["label"]]


def _name(text: str, delimiter: str | None) -> str | None:
    """Beside semicolons, a spreadsheet writes the class 0.5 as 0,5."""
    return text.replace(",", ".") if delimiter == ";" and _DECIMAL_COMMA.fullmatch(text) else text or None


def _pixels(origin: str, name: str, text: str, numbers: Numbers) -> float:
    try:
        value = numbers.read(text)
    except ValueError as error:
        raise ValueError(f"{origin}: {name} {error}") from None
    if not math.isfinite(value) or (name == "size" and value < 1):
        raise ValueError(f"{origin}: {name} is {text}, which no object can have; give it in pixels")
    return value


def _check_not_objects(path: Path, entries: list[Entry]) -> None:
    files = {entry.files for entry in entries}
    if len(entries) >= _REPEATS * len(files):
        raise ValueError(
            f"{path}: its {len(entries):,} rows list only {len(files):,} file(s); if they are objects in fields, "
            "name the columns of their centres x and y, and give the side to cut out as size; if not, list each once"
        )


def _locator(folder: Path) -> Callable[[str], Path]:
    """Finds a path from the table's folder, also as Windows and macOS would: with backslashes, and in any case."""

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    @functools.cache
    def names_in(parent: Path) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in os.listdir(parent) if os.path.isdir(parent) else ():
            names.setdefault(key(name), []).append(name)
        return names

    @functools.cache
    def locate(text: str) -> Path:
        text = os.fsdecode(text.encode())  # file names are UTF-8 whatever the locale
        if os.path.exists(path := folder / text):
            return path
        typed = Path(text.replace("\\", "/"))
        path = folder
        for part in typed.parts:
            matches = [part] if os.path.exists(path / part) else names_in(path).get(key(part), [])
            if len(matches) != 1:
                return folder / typed
            path /= matches[0]
        return path

    return locate
