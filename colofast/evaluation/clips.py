"""The clips under evaluation, read at one length and size, and cropped as they were for training."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

import numpy as np

from colofast.data import Clip, Dataset
from colofast.data.framing import FramedClip, Framing
from colofast.data.masks import read_masks

PAPERS_FRAMES = 16


@dataclass(frozen=True)
class ClipSet:
    """Some of a dataset's clips. Indexing decodes the start of one, as uint8 (*shape, 3)."""

    dataset: Dataset
    rows: Sequence[Clip]
    frames: int
    framing: Framing

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.frames, self.framing.height, self.framing.width

    @property
    def fps(self) -> float:
        return self.dataset.fps / self.framing.frame_interval

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> np.ndarray:
        """Shorter than `frames` only if the clip is."""
        return np.array([frame for _, frame in islice(self._framed(index).frames(), self.frames)])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def masked(self) -> Iterator[np.ndarray]:
        """Each clip as uint8 (*shape, 4), with its mask of 0 and 1 for the last channel."""
        for index, row in enumerate(self.rows):
            if path := self.dataset.annotation(row, "masks"):
                framed = self._framed(index)
                items = islice(framed.annotated(framed.frames(), read_masks(path), path), self.frames)
                yield np.stack([np.dstack([frame, mask]) for _, frame, mask in items])

    def where(self, keep: Callable[[Clip], object]) -> "ClipSet":
        return replace(self, rows=[row for row in self.rows if keep(row)])

    def among(self, rows: Iterable[Clip]) -> "ClipSet":
        names = {row.name for row in rows}
        return self.where(lambda row: row.name in names)

    def shrunk(self, longest_side: int) -> "ClipSet":
        scale = min(1.0, longest_side / max(self.shape[1:]))
        height, width = (max(1, round(side * scale)) for side in self.shape[1:])
        return replace(self, framing=replace(self.framing, height=height, width=width))

    def _framed(self, index: int) -> FramedClip:
        return FramedClip(self.dataset.path(self.rows[index]), self.framing, self.rows[index].span)


class ArrayStore:
    """uint8 arrays of one shape in a file, so that memory does not grow with their number."""

    def __init__(self, file: IO[bytes], arrays: Iterable[np.ndarray]) -> None:
        self._file, self._count = file, 0
        for array in arrays:
            self._shape, self._bytes = array.shape, file.write(array.tobytes())
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        self._file.seek(index * self._bytes)
        return np.frombuffer(self._file.read(self._bytes), np.uint8).reshape(self._shape)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))


@contextmanager
def stored(arrays: Iterable[np.ndarray]) -> Iterator[ArrayStore]:
    """The file has no name, so no patient's video is left behind even if the process is killed."""
    with tempfile.TemporaryFile() as file:
        yield ArrayStore(file, arrays)
