"""Read a table's numbers, with either decimal mark."""

import re
from collections.abc import Iterable, Sequence

_SPACING = dict.fromkeys(map(ord, " \u00a0\u202f\u2009'\u2019")) | {0x2212: "-"}
_PLAIN = re.compile(r"[0-9]+(\.[0-9]+)?")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # a decimal, or thousands
_DECIMAL = {
    point: re.compile(rf"[+-]?(?=\D?\d)(\d*|\d{{1,3}}(\{other}\d{{3}})+(?=\{point}))(\{point}\d*)?([eE][+-]?\d+)?")
    for point, other in (".,", ",.")
}


class Numbers:
    """A value such as 1,234 is read by the mark that the other values of the table use for decimals."""

    def __init__(self, columns: Sequence[Sequence[str]], delimiter: str | None) -> None:
        self._marks = {
            max(",.", key=text.rfind) for column in columns for text in _marked(column) if not _EITHER.fullmatch(text)
        }
        # With no such value, three decimals throughout are a format. Beside whole numbers they may be thousands.
        if not self._marks and any(text.isdigit() for column in columns[:2] for text in column):
            self._marks = {"."} if delimiter in (",", None) else set()
        elif not self._marks:
            self._marks = {",", "."}

    def read(self, text: str) -> float:
        """Raises ValueError with a phrase that can follow the column's name."""
        if (plain := _PLAIN.fullmatch(text)) and (not plain[1] or "." in self._marks):
            return float(text)
        if not text:
            raise ValueError("is empty")
        bare = text.translate(_SPACING)
        if (either := _EITHER.fullmatch(bare)) and either[1] not in self._marks:
            whole = bare.replace(either[1], "")
            raise ValueError(f"is {text}, which may mean {whole} or a decimal; save it without thousands separators")
        for point, other in (".,", ",."):
            if _DECIMAL[point].fullmatch(bare):
                return float(bare.replace(other, "").replace(point, "."))
        raise ValueError(f"is {text!r}, which is not a number of pixels")


def _marked(column: Sequence[str]) -> Iterable[str]:
    return (text for text in column if "." in text or "," in text)
