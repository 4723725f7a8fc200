"""Class and group names: which spellings mean the same, and the order in which users see them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .entries import Entry

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)")
_WHOLE = re.compile(r"(-?\d+)\.0+")
_SYMBOL_LENGTH = 2  # in names this short, such as letters and genotypes, case carries meaning


def class_order(classes: Iterable[Any]) -> np.ndarray:
    """The indices that sort class names with numbers as numbers: -1, 2, 10, then `grade 2` and `grade 10`."""

    def key(name: str) -> tuple[Any, ...]:
        if _NUMBER.fullmatch(name):
            return 0, float(name), name
        return 1, [float(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name

    keys = [key(str(name)) for name in classes]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=np.intp)


def loose_name(name: str) -> str:
    """The same for names that differ only in case or spacing."""
    key = " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split())
    return key.casefold() if len(key) > _SYMBOL_LENGTH else key


def training_labels(entries: Sequence[Entry]) -> np.ndarray:
    """One spelling for each class. Raises ValueError where two spellings may or may not be one class."""
    firsts = {entry.label: entry for entry in reversed(entries)}
    labels = list(dict.fromkeys(entry.label for entry in entries))
    spellings: dict[str, Any] = {}
    for label in sorted(labels, key=lambda label: len(str(label))):
        spellings.setdefault(_exact(label), label)
    seen: dict[str | float, Any] = {}
    for label in labels:
        other = seen.setdefault(_similar(label), label)
        zeros_are_meant = _NUMBER.fullmatch(str(label)) and not (firsts[label].origin or firsts[other].origin)
        if _exact(other) != _exact(label) and not zeros_are_meant:
            raise ValueError(
                f"{firsts[label].title}: the label '{label}' differs from '{other}' ({firsts[other].title}) only in "
                "case, spacing, zeros or a full stop; spell them alike if they are one class, or else rename one"
            )
    chosen = {label: spellings[_exact(label)] for label in labels}
    return np.array([chosen[entry.label] for entry in entries])


def known_labels(entries: Sequence[Entry], classes: Iterable[Any]) -> np.ndarray:
    """The entries' labels as `classes` spells them. Raises ValueError for one that is not among those."""
    names = np.asarray(classes)
    indices: dict[str | float, int] = {_similar(name): index for index, name in enumerate(names.tolist())}
    exact = {_exact(name): index for index, name in enumerate(names.tolist())}
    found = [exact.get(_exact(entry.label), indices.get(_similar(entry.label))) for entry in entries]
    if None in found:
        entry, listed = entries[found.index(None)], ", ".join(map(str, names[class_order(names)][:20]))
        raise ValueError(f"{entry.title}: the label '{entry.label}' is not among the training classes ({listed})")
    return names[np.array(found)]


def unify_groups(groups: Sequence[Any]) -> np.ndarray:
    """Give similar names their first spelling. Joining two groups wrongly is harmless, and parting one is a leak."""
    firsts: dict[str | float, Any] = {}
    spellings = {group: firsts.setdefault(_similar(str(group).casefold()), group) for group in dict.fromkeys(groups)}
    return np.array([spellings[group] for group in groups])


def _exact(label: Any) -> str:
    """pandas writes 1 as 1.0 in a column that has gaps."""
    whole = _WHOLE.fullmatch(str(label))
    return whole[1] if whole else str(label)


def _similar(label: Any) -> str | float:
    """A spreadsheet turns 007 into 7, and 1.10 into 1.1. Longer numbers are identifiers, which a float cannot hold."""
    text = str(label)
    return float(text) if _NUMBER.fullmatch(text) and len(text) <= 15 else loose_name(text.removesuffix("."))
