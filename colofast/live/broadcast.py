"""One stream for all viewers. It keeps the settings and the newest frame, and never waits for a viewer."""

import asyncio
import io
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from colofast.live.playback import Playback, RateMeter, Window
from colofast.live.settings import Settings

_LOSSLESS_PIXELS = 256 * 256  # frames up to this size are shown enlarged, where JPEG's blocks would pass for texture


@dataclass(frozen=True)
class Order:
    """What to generate next. The revision counts the changes so far."""

    settings: Settings
    revision: int = 0


class Broadcast:
    """Lives on the server's event loop. The generating thread reaches it only through coroutines."""

    def __init__(self, settings: Settings, attributes: Mapping[str, Sequence[str]]) -> None:
        self.attributes = attributes
        self.order = Order(settings)
        self.failure: str | None = None
        self.frame: bytes | None = None  # the newest, as it is sent
        self._playback, self._meter = Playback(), RateMeter(time.monotonic())
        self._rate, self._held, self._closed = 0.0, False, False
        self._news = asyncio.Event()

    def notify(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._news.wait()

    def change(self, change: Any) -> None:
        """Takes a viewer's change, or raises ValueError. Any change, even of nothing, ends the wait after a failure."""
        self.order = Order(self.order.settings.changed(change, self.attributes), self.order.revision + 1)
        if self.failure:
            self.failure, self._meter = None, RateMeter(time.monotonic())
        self.notify()

    async def next_order(self) -> Order | None:
        """Waits until another window is wanted. None once closed."""

        def is_wanted() -> bool:
            return not self.failure and self._playback.wants_window(self.order.settings.fps)

        self._held = not self.failure and not is_wanted()
        await self.until(lambda: self._closed or is_wanted())
        return None if self._closed else self.order

    async def add(self, window: Window) -> None:
        self._playback.add(window, time.monotonic())
        self._rate = self._meter.add(len(window.frames), time.monotonic())
        self.notify()

    async def fail(self, order: Order, message: str) -> None:
        if order is self.order:  # otherwise a viewer has asked for something else meanwhile
            self.failure = message
            self.notify()

    async def close(self) -> None:
        self._closed = True
        self.notify()

    async def play(self) -> None:
        """Makes each queued frame the newest in its turn, until cancelled."""
        number = 0
        while True:
            fps = self.order.settings.fps
            if (wait := self._playback.due(fps) - time.monotonic()) > 0:
                with suppress(TimeoutError):  # a new window or limit changes the pace, so news ends the wait too
                    async with asyncio.timeout(None if wait == math.inf else wait):
                        await self._news.wait()
                continue
            pixels, revision = self._playback.pop(time.monotonic(), fps)
            number += 1
            facts = {"number": number, "revision": revision, "latency": self._playback.latency}
            facts |= {"rate": self._rate, "held": self._held}
            self.frame = json.dumps(facts).encode() + b"\n" + await asyncio.to_thread(_image_file, pixels)
            self.notify()


def _image_file(pixels: np.ndarray) -> bytes:
    file, image = io.BytesIO(), Image.fromarray(pixels)
    if image.width * image.height <= _LOSSLESS_PIXELS:
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "JPEG", quality=92, subsampling=0)
    return file.getvalue()
