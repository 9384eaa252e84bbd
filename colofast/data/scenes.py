"""Finds where a recording jumps from one scene to another."""

import itertools
import re
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from colofast.data.likeness import continuity

Item = TypeVar("Item")
_AROUND = 3  # steps on each side that a step is judged beside
_SLIGHT, _CLEAR, _TOTAL = 0.08, 0.2, 0.9  # of `_Step.change`
_BROKEN, _FOLLOWS, _SMOOTH = 0.62, 0.7, 0.8  # of `_Step.continuity`


class _Step(NamedTuple):
    """From one frame to the next."""

    change: float  # in colours and in coarse layout
    continuity: float


def with_cuts(
    items: Iterable[Item], picture: Callable[[Item], np.ndarray], may_hold_several: bool
) -> Iterator[tuple[Item, bool]]:
    """Each item, and whether a new scene begins with it. Telling takes a few frames of delay.

    A video is one take unless that is plainly not so: a swing of the scope changes its picture as much as a cut does.
    A folder of frames often holds several, and with `may_hold_several` less is asked.
    """
    steps: deque[_Step | None] = deque([None] * (2 * _AROUND + 1), maxlen=2 * _AROUND + 1)
    waiting: deque[Item] = deque()
    previous = None
    for item in itertools.chain(items, [None] * _AROUND):
        if item is None:
            steps.append(None)
        else:
            now = picture(item), *_colours(picture(item))
            steps.append(previous and _step(previous, now))
            previous = now
        waiting.append(item)  # type: ignore[arg-type]
        if len(waiting) > _AROUND:
            yield waiting.popleft(), _is_cut(list(steps), may_hold_several)


def cuts_by_name(files: Sequence[Path]) -> set[int]:
    """The frames at which a folder's names start afresh, as from `a_17.png` to `b_0.png`."""
    parts = [(re.sub(r"\d+", "#", path.stem.casefold()), [*map(int, re.findall(r"\d+", path.stem))]) for path in files]
    return {
        number
        for number, ((series, counts), (next_series, next_counts)) in enumerate(itertools.pairwise(parts), start=1)
        if (series != next_series and counts and next_counts)
        or (
            next_counts
            and next_counts[-1:] < counts[-1:]
            and next_counts[-1] <= 1
            and not _is_a_clock(counts, next_counts)
        )
    }


def _is_a_clock(counts: Sequence[int], later: Sequence[int]) -> bool:
    """Names that end in seconds, or in the frame within a second, start afresh all the time."""
    return len(counts) > 2 and later[-2] in (counts[-2] + 1, 0) and counts[-1] in (23, 24, 29, 49, 59)


def _is_cut(steps: Sequence[_Step | None], may_hold_several: bool) -> bool:
    step = steps[_AROUND]
    if step is None or step.continuity > _BROKEN:
        return False
    sides = [[each for each in side if each] for side in (steps[:_AROUND], steps[_AROUND + 1 :])]
    others = sides[0] + sides[1]
    if others and all(each.continuity > _SMOOTH for each in others):
        return True
    if step.change < _CLEAR or step.continuity > 0.55:
        return False
    if others and step.change > 1.6 * max(each.change + 0.02 for each in others):
        return True
    steady = (statistics.median(each.continuity for each in side) > _FOLLOWS for side in sides if side)
    stands_out = step.change > 1.3 * max(
        (each.change for each in steps[_AROUND - 1 : _AROUND + 2 : 2] if each), default=1
    )
    return may_hold_several and (any(steady) or stands_out or step.change > _TOTAL)


def _step(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> _Step:
    colours = max(1 - float(first[1] @ second[1]), 0) ** 0.5
    change = colours + 2 * float(np.abs(first[2] - second[2]).mean()) / 255
    return _Step(change, continuity(first[0], second[0]) if change > _SLIGHT else 1.0)


def _colours(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The root of a histogram of hues, in which bright pixels count most, and the picture at 8x8."""
    import cv2

    small = cv2.resize(picture, (32, 32), interpolation=cv2.INTER_AREA).astype(np.float32) + 8
    total = small.sum(2)
    red = np.clip((small[..., 0] / total - 0.2) * (32 / 0.6), 0, 31).astype(np.intp)
    blue = np.clip(small[..., 2] / total * (32 / 0.45), 0, 31).astype(np.intp)
    counts = cv2.GaussianBlur(
        np.bincount((32 * red + blue).ravel(), total.ravel(), 32 * 32).reshape(32, 32), (0, 0), 0.8
    )
    return np.sqrt(counts / counts.sum()).ravel(), cv2.resize(small, (8, 8), interpolation=cv2.INTER_AREA)
