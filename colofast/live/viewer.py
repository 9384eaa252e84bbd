"""The conversation with one tab, over a WebSocket.

To the tab:    a JSON state (the first also describes the model), or a frame: a line of JSON, then an image file.
From the tab:  `received` for each of those, or `{"number": 1, "change": {"steps": 4, "label": {"finding": "polyp"}}}`.
"""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from aiohttp import WSMsgType, web

from colofast.live.broadcast import Broadcast

# Messages sent ahead of the tab's receipts. A browser reads its socket even while the page is frozen, and would keep
# all that it is sent. Several, so that the round trip of an SSH tunnel does not limit the frame rate.
MAX_UNRECEIVED = 8


class Viewer:
    """Has no queue: whenever the tab can take more, it is sent what is newest."""

    def __init__(self, socket: web.WebSocketResponse, broadcast: Broadcast, model: Mapping[str, Any]) -> None:
        self._socket, self._broadcast, self._model = socket, broadcast, model
        self._unreceived = 0
        self._answered: int | None = None  # the number of the tab's last change
        self._refusal: str | None = None  # and why it was not taken
        self._sent_state: tuple[Any, ...] | None = None
        self._sent_frame: bytes | None = None

    async def talk(self) -> None:
        sender = asyncio.create_task(self._send())
        try:
            async for message in self._socket:
                if message.type == WSMsgType.TEXT:
                    self._hear(message.data)
        finally:
            sender.cancel()

    def _hear(self, text: str) -> None:
        if text == "received":
            self._unreceived = max(self._unreceived - 1, 0)
        else:
            try:
                self._answered, change = _parse_change(text)
                self._broadcast.change(change)
                self._refusal = None
            except ValueError as error:
                self._refusal = str(error)
        self._broadcast.notify()

    def _state(self) -> tuple[Any, ...]:
        return self._broadcast.order, self._broadcast.failure, self._answered, self._refusal

    def _has_news(self) -> bool:
        return self._state() != self._sent_state or self._broadcast.frame is not self._sent_frame

    async def _send(self) -> None:
        with suppress(ConnectionError):  # the tab has gone, which `talk` finds too
            while True:
                await self._broadcast.until(lambda: self._unreceived < MAX_UNRECEIVED and self._has_news())
                self._unreceived += 1
                if self._state() != self._sent_state:
                    await self._send_state()
                elif frame := self._broadcast.frame:
                    self._sent_frame = frame
                    await self._socket.send_bytes(frame)

    async def _send_state(self) -> None:
        greeting = {"model": self._model} if self._sent_state is None else {}
        self._sent_state = order, failure, answered, refusal = self._state()
        await self._socket.send_json(
            greeting | asdict(order) | {"failure": failure, "answered": answered, "refusal": refusal}
        )


def _parse_change(text: str) -> tuple[int, Any]:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"number": int(number), "change": change}:
                return number, change
    raise ValueError('cannot read that message; send {"number": 1, "change": {"steps": 4}}')
