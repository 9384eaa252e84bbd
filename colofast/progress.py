"""Progress on standard error: a live bar in a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(
    title: str, total: int | None, *, done: int = 0, show: bool = True, lasting: bool = True
) -> Iterator[Callable[..., None]]:
    """Yields a function to call with a note to show beside the count, and the number of items just finished.

    A bar that is not `lasting` shows only in a terminal, and is wiped at the end.
    """
    if not (show and (lasting or sys.stderr.isatty())):
        yield lambda note="", items=1: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    title_column, note_column = (
        TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}")
    )
    columns = (title_column, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), note_column)
    bar = Progress(*columns, console=console, disable=not console.is_terminal, transient=not lasting)
    task = bar.add_task(title, total=total, completed=done, note="")
    last_line = time.monotonic()

    def advance(note: str = "", items: int = 1) -> None:
        nonlocal done, last_line
        done += items
        bar.update(task, completed=done, note=note)
        if not console.is_terminal and (done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            console.print(f"{title} {done}/{total} {note}".rstrip(), soft_wrap=True)
            last_line = time.monotonic()

    with bar:
        yield advance
