"""The progress bar that every long job shows."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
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


@contextmanager
def status(label: str) -> Iterator[Callable[[str], object]]:
    """For a job of unknown length: a spinner where `track` shows its bar, and a function that changes the label."""
    if not sys.stderr.isatty():
        yield lambda label: None
        return
    from rich import console

    with console.Console(stderr=True).status(label, refresh_per_second=2) as spinner:
        yield spinner.update
