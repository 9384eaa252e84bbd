"""A pipeline's stream, served as a page.

The server has a thread of its own, and the model runs on the caller's. There Ctrl-C reaches it between any two
operations, and the caller's back end and CUDA device hold.
"""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar

import torch

from colofast.live.address import Address
from colofast.live.broadcast import Broadcast
from colofast.live.server import serving
from colofast.live.settings import LIMITS, Settings
from colofast.live.windows import WindowSource
from colofast.models.base import first_line
from colofast.pipelines import Pipeline
from colofast.sampling import DEFAULT_SAMPLER

logger = logging.getLogger(__name__)
T = TypeVar("T")


class LiveView:
    """Serves the page of `colofast live`. Enter it as a context manager, and call `run`.

    Args:
        pipe: A pipeline that streams.
        address: Where to listen.
        settings: The controls' starting values.
        name: What the page calls the model.
        height: In pixels; by default the model's own.
        width: Likewise.
        window_frames: Frames that are denoised together; by default the model's own number.
        sampler: "dpm++", "ddim" or "ancestral".

    Example:
        ```python
        address = Address.open(port=0)
        with LiveView(colofast.load("demo"), address, Settings({"finding": "polyp"}, fps=12)) as view:
            print(address.url)
            view.run()  # until Ctrl-C, or view.stop() from another thread
        ```
    """

    def __init__(
        self,
        pipe: Pipeline,
        address: Address,
        settings: Settings | None = None,
        *,
        name: str = "ColoDiff",
        height: int | None = None,
        width: int | None = None,
        window_frames: int | None = None,
        sampler: str = DEFAULT_SAMPLER,
    ) -> None:
        if not pipe.spec.streams:
            raise ValueError(f"{pipe.spec.name} does not stream; `colofast generate` makes its clips")
        attributes = pipe.model.config.classes
        self._broadcast = Broadcast(settings or Settings(), attributes)
        self._source = WindowSource(pipe, self._broadcast.order, height, width, window_frames, sampler)
        size, dtype = f"{self._source.width}×{self._source.height}", str(pipe.dtype).removeprefix("torch.")
        model = {
            "description": f"{name} · {size} · {sampler} · {pipe.device} · {dtype}" + " with fp8" * pipe.fp8,
            "attributes": [{"name": attribute, "values": values} for attribute, values in attributes.items()],
            "limits": LIMITS,
        }
        self._server = serving(address, self._broadcast, model)

    def __enter__(self) -> Self:
        self._loop, self._exits = asyncio.new_event_loop(), AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, name="colofast live", daemon=True)
        self._thread.start()
        self._on_loop(self._exits.enter_async_context(self._server))
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._on_loop(self._exits.aclose())
        self._on_loop(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self) -> None:
        """Generates, watched or not. After a failure it shows why, and waits for a viewer to change something."""
        while order := self._on_loop(self._broadcast.next_order()):
            try:
                window = self._source.make(order)
            except Exception as error:
                logger.error("generation stopped: %s", _explain(error))
                self._on_loop(self._broadcast.fail(order, _explain(error)))
            else:
                if window.frames:  # none if it was stopped meanwhile
                    self._on_loop(self._broadcast.add(window))

    def stop(self) -> None:
        """Makes `run` return, from any thread."""
        self._on_loop(self._broadcast.close())
        self._source.close()

    def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return "out of memory; set guidance to 1, or start again with a smaller --size or --window-frames"
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {first_line(error)}"
