"""Reads a pipeline's stream a window at a time, and steers it as the viewers ask."""

import time
from functools import partial
from itertools import islice

import torch

from colofast.live.broadcast import Order
from colofast.live.playback import Window
from colofast.pipelines import Pipeline, Stream
from colofast.pipelines.colodiff.windows import count_context_frames
from colofast.pipelines.decoding import overlaps
from colofast.sampling import DEFAULT_SAMPLER


class WindowSource:
    """A new seed starts a new scene, as it would in `generate`. Any other change carries the scene on."""

    _order: Order  # that the stream was last given
    _revisions: dict[int, int]  # the stream's -> the order's
    _last_asked: float | None  # None until the stream's first window

    def __init__(
        self,
        pipe: Pipeline,
        first: Order,
        height: int | None = None,
        width: int | None = None,
        window_frames: int | None = None,
        sampler: str = DEFAULT_SAMPLER,
    ) -> None:
        config = pipe.model.config
        self._window_frames = max(config.frames, 2) if window_frames is None else window_frames
        self._context_frames = count_context_frames(config, self._window_frames, None)
        self._overlaps = overlaps(pipe.device)
        self._open = partial(
            pipe.stream,
            height=height,
            width=width,
            window_frames=self._window_frames,
            context_frames=self._context_frames,
            sampler=sampler,
        )
        stream = self._start(first)  # this checks the sizes, and generates nothing
        self.height, self.width = stream.height, stream.width
        self._stream: Stream | None = stream

    def make(self, order: Order) -> Window:
        """The next window. If it raises, the one after starts a new scene."""
        stream = self._stream
        if stream is None or order.settings.seed != self._order.settings.seed:
            self.close()
            stream = self._stream = self._start(order)
        elif order is not self._order:
            settings, self._order = order.settings, order
            revision = stream.update(
                label=settings.label, num_inference_steps=settings.steps, guidance_scale=settings.guidance
            )
            self._revisions[revision] = order.revision

        asked = time.monotonic()
        count = self._window_frames - (0 if self._last_asked is None else self._context_frames)
        try:
            frames = list(islice(stream, count))
        except Exception:
            self.close()
            raise
        # A GPU works a window ahead, so it began this one when the last was asked for.
        started = self._last_asked if self._overlaps and self._last_asked is not None else asked
        self._last_asked = asked
        self._revisions = {own: ours for own, ours in self._revisions.items() if own >= stream.revision}
        return Window(frames, self._revisions[stream.revision], started, time.monotonic() - asked)

    def close(self) -> None:
        if stream := self._stream:
            stream.close()
        self._stream = None

    def _start(self, order: Order) -> Stream:
        settings, self._order = order.settings, order
        self._revisions = {0: order.revision}
        self._last_asked = None
        return self._open(
            label=settings.label,
            num_inference_steps=settings.steps,
            guidance_scale=settings.guidance,
            generator=torch.Generator().manual_seed(settings.seed),
        )
