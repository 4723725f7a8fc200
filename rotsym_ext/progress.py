"""The progress bar that every long job shows."""

import sys
from collections.abc import Generator, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def track(items: Iterable[Item], label: str | None, total: int | None = None) -> Generator[Item, None, None]:
    """Pass `items` through, with a bar on standard error if that is a terminal and there is a label."""
    if label is None or not sys.stderr.isatty():
        yield from items
        return
    from rich import console, markup, progress

    # rich moves what is printed meanwhile to the bar's stream, which would empty a file or a pipe.
    screen = console.Console(stderr=True, soft_wrap=True)
    with progress.Progress(console=screen, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(items, total, description=markup.escape(label))
