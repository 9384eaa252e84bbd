"""Frames without end, and the controls that steer them."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, Self

import numpy as np
import torch

from colofast.models import ColoDiffConfig
from colofast.pipelines.base import check_guidance
from colofast.pipelines.decoding import Decoding
from colofast.pipelines.labels import Label, label_indices
from colofast.sampling import Step, plan_steps


@dataclass(frozen=True)
class WindowSettings:
    """What a window is made with."""

    labels: list[int]
    steps: list[Step]
    guidance_scale: float
    generator: torch.Generator | None
    revision: int = 0  # the number of updates so far


class Closed(Exception):
    """Ends a window that nobody will read."""


class Controls:
    """What other threads may touch. It holds no frames or tensors, so those can go while it stays."""

    def __init__(self, config: ColoDiffConfig, sampler: str, **settings: Any) -> None:
        self._config, self._sampler = config, sampler
        self._lock = threading.Lock()
        self.settings = WindowSettings(**self._checked(settings))
        self.closed = False

    def change(self, changes: dict[str, Any]) -> int:
        checked = self._checked(changes)
        with self._lock:
            self.settings = replace(self.settings, **checked, revision=self.settings.revision + 1)
            return self.settings.revision

    def check_open(self) -> None:
        if self.closed:
            raise Closed

    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        fields = dict(given)
        if "label" in fields:
            fields["labels"] = label_indices(fields.pop("label"), self._config.attributes)
        if "num_inference_steps" in fields:
            fields["steps"] = plan_steps(fields.pop("num_inference_steps"), self._sampler, self._config.prediction)
        check_guidance(fields.get("guidance_scale", 1.0))
        if not isinstance(generator := fields.get("generator"), torch.Generator | None):
            raise ValueError(f"a stream takes one torch.Generator, not {generator!r}")
        return fields


Windows = Iterator[tuple[Decoding, int]]  # each one's new frames, and the revision that made them


def _frames_of(windows: Windows) -> Iterator[tuple[np.ndarray, int]]:
    for decoding, revision in windows:
        for frame in decoding.frames()[0]:
            yield frame, revision


class Stream:
    """An endless iterator of uint8 (height, width, 3) frames. One thread reads it; any may update or close it.

    `revision` is the number of updates that had taken effect in the frame last read.
    """

    def __init__(self, controls: Controls, windows: Windows, height: int, width: int) -> None:
        self._controls, self.height, self.width = controls, height, width
        # The generator owns the tensors and graphs, and knows nothing of this object: dropping either frees them.
        self._frames: Iterator[tuple[np.ndarray, int]] | None = _frames_of(windows)
        self.revision = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> np.ndarray:
        frames = self._frames  # another thread may drop it meanwhile
        if frames is not None:
            try:
                frame, self.revision = next(frames)
                return frame
            except Closed:
                del frames  # or the traceback of StopIteration would keep it
        raise StopIteration

    def update(
        self,
        *,
        label: Label | EllipsisType = ...,
        guidance_scale: float | EllipsisType = ...,
        num_inference_steps: int | EllipsisType = ...,
        generator: torch.Generator | EllipsisType | None = ...,
    ) -> int:
        """Change what is given, from the next window to be started, and return the `revision` that will show it.

        `label` replaces the whole label. A bad value raises here, and changes nothing.
        """
        given = {
            "label": label,
            "guidance_scale": guidance_scale,
            "num_inference_steps": num_inference_steps,
            "generator": generator,
        }
        return self._controls.change({name: value for name, value in given.items() if value is not ...})

    def close(self) -> None:
        """Stop, after the denoising step in hand, and free the stream's memory."""
        self._controls.closed = True
        self._frames = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
