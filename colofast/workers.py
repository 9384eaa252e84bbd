"""Threads for work that releases the GIL, such as decoding and OpenCV."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def default_workers() -> int:
    return min(os.cpu_count() or 1, 16)  # beyond that, threads wait for one another in Python


def map_in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """In order, and only a few items ahead, so that memory is bounded and Ctrl-C is answered soon."""
    waiting: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(default_workers())
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * default_workers():
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
