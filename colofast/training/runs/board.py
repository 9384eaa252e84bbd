"""Losses and sample clips for TensorBoard, in RUN/tensorboard."""

import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from colofast.data.writing import save_clips

logger = logging.getLogger(__name__)

# How many clips to make -> uint8 (clips, frames, height, width, 3), from the model as it is, with fixed seeds.
Preview = Callable[[int], np.ndarray]


class Board:
    """Writes nothing until it has something to show. What an earlier run showed past `step` is then hidden."""

    def __init__(self, folder: Path, step: int, fps: float, preview: Preview | None) -> None:
        self._folder, self._step, self._fps, self._preview = folder, step, fps, preview
        self._replaced = [] if step else list(folder.glob("events.out.tfevents.*"))

    @classmethod
    def if_installed(cls, *arguments: Any) -> "Board | None":
        if importlib.util.find_spec("tensorboard"):
            return cls(*arguments)
        logger.info("TensorBoard is not installed, so the losses go to log.csv alone")
        return None

    @cached_property
    def _writer(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(self._folder), purge_step=self._step + 1, flush_secs=10)

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def add_samples(self, step: int, count: int) -> None:
        """One animated GIF for each clip. `add_video` would make the same, but needs moviepy."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        try:
            clips = self._preview(count) if self._preview else ()
        except ValueError as error:  # a picture is not worth the run
            warnings.warn(f"no sample clips at step {step}: {error}", stacklevel=2)
            return
        for number, frames in enumerate(clips, start=1):
            with tempfile.TemporaryDirectory() as scratch:
                gif = save_clips(frames, Path(scratch, "clip.gif"), fps=self._fps)[0].read_bytes()
            height, width = frames.shape[1:3]
            image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
            summary = Summary(value=[Summary.Value(tag=f"synthetic/{number}", image=image)])
            self._writer.file_writer.add_summary(summary, step)

    def checkpoint_saved(self) -> None:
        """An overwritten run's events go when its checkpoints do."""
        while self._replaced:
            self._replaced.pop().unlink(missing_ok=True)
        self._writer.flush()

    def close(self) -> None:
        if "_writer" in vars(self):
            self._writer.close()
