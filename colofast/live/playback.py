"""Frames are made a window at a time, and shown one at a time. This is the arithmetic between; it reads no clock."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# In units of the time that the last window took: how long the queued frames are made to last, so that a slower next
# window leaves no gap, and how little must be left at full speed before the next one is started.
_SPREAD, _LEAD = 1.25, 1.5
_RATE_SECONDS = 3.0


@dataclass(frozen=True)
class Window:
    frames: Sequence[np.ndarray]  # uint8 (height, width, 3), all new
    revision: int  # of the settings that they were made with
    started: float  # on time.monotonic(), when their denoising began
    seconds: float  # that the stream took to give them once asked


class Playback:
    """A queue that spreads its frames evenly over the wait for the next window, at no more than `fps`."""

    def __init__(self) -> None:
        self.latency = 0.0  # of the window being shown: from the start of its denoising to its first frame
        self._queue: deque[tuple[Window, int]] = deque()
        self._window_seconds = self._interval = 0.0
        self._shown_at = -math.inf

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, window: Window, now: float) -> None:
        self._queue.extend((window, index) for index in range(len(window.frames)))
        self._window_seconds = window.seconds
        # The part of an interval that has passed counts, or short windows would swing between two paces.
        passed = min(now - self._shown_at, self._interval)
        self._interval = (_SPREAD * window.seconds + passed) / len(self._queue)

    def wants_window(self, fps: float) -> bool:
        """Making one sooner would only take memory, and put more old frames between a change and its effect."""
        one_more = min(1 / fps, self._window_seconds / 2)  # frames leave whole, which a short window feels
        return len(self._queue) / fps <= _LEAD * self._window_seconds + one_more

    def due(self, fps: float) -> float:
        """When to show the next frame."""
        return self._shown_at + max(self._interval, 1 / fps) if self._queue else math.inf

    def pop(self, now: float, fps: float) -> tuple[np.ndarray, int]:
        """The next frame, and the revision of its settings."""
        due = self.due(fps)
        self._shown_at = due if now - due < 0.5 / fps else now  # a timer's lateness must not add up, nor a gap be raced
        window, index = self._queue.popleft()
        if index == 0:
            self.latency = now - window.started
        return window.frames[index], window.revision


class RateMeter:
    """New frames for each second on the wall clock, waits included, over the last few seconds' whole windows."""

    def __init__(self, now: float) -> None:
        self._totals = deque([(now, 0)])  # (time, frames made by then)

    def add(self, frames: int, now: float) -> float:
        self._totals.append((now, self._totals[-1][1] + frames))
        while now - self._totals[1][0] >= _RATE_SECONDS:
            self._totals.popleft()
        since, made = self._totals[0]
        return (self._totals[-1][1] - made) / max(now - since, 1e-6)
