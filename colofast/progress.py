"""Progress on standard error: a live bar in a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(title: str, total: int, *, done: int = 0, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yields a function to call with a note to show beside the count, and the number of items just finished."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not show)
    note_column = TextColumn("{task.fields[note]}", markup=False)
    columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), note_column)
    bar = Progress(*columns, console=console, disable=not (show and console.is_terminal))
    task = bar.add_task(title, total=total, completed=done, note="")
    last_line = time.monotonic()

    def advance(note: str, items: int = 1) -> None:
        nonlocal done, last_line
        done += items
        bar.update(task, completed=done, note=note)
        if not console.is_terminal and (done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            console.print(f"{title} {done}/{total} {note}".rstrip(), soft_wrap=True)
            last_line = time.monotonic()

    with bar:
        yield advance


@contextmanager
def counting(title: str, total: int, show: bool) -> Iterator[Callable[[], None]]:
    """A bar for steps that have nothing to say but that they are done."""
    with progress_bar(title, total, show=show) as advance:
        yield lambda: advance("")
