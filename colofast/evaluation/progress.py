"""Progress through steps that have nothing to say but that they are done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from colofast.progress import progress_bar


@contextmanager
def counting(title: str, total: int, show: bool) -> Iterator[Callable[[], None]]:
    with progress_bar(title, total, show=show) as advance:
        yield lambda: advance("")
