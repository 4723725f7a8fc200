"""The progress bar that every long job shows."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def track(items: Iterable[Item], label: str | None, total: int | None = None) -> Iterable[Item]:
    """Pass `items` through, with a bar on standard error if that is a terminal and there is a label."""
    return items if label is None or not sys.stderr.isatty() else _with_bar(items, label, total)


def _with_bar(items: Iterable[Item], label: str, total: int | None) -> Iterator[Item]:
    from rich import console, markup, progress

    # rich moves what is printed meanwhile to the bar's stream, which would empty a file or a pipe.
    screen = console.Console(stderr=True, soft_wrap=True)
    with progress.Progress(console=screen, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(items, total, description=markup.escape(label))
