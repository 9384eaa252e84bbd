"""An index of real frames' landmarks, which finds the few frames that a clip could have been copied from."""

import heapq
import tempfile
import threading
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from colofast.copying.alignment import distance, placing, turned_placing
from colofast.copying.landmarks import Landmarks, outline
from colofast.data.likeness import Neighbours

_NEIGHBOURS, _CHECKS = 2, 24  # for each landmark
_WIDER = 8  # times as many for a real clip, whose own patient's frames come first and do not count
_SPREAD = 110.0  # the gap between two descriptors at which a match counts for 1/e
_FRAMES_AT_ONCE, _PAIRS_TRIED, _WHOLE_PAIRS_TRIED = 64, 6, 2


class Frame(NamedTuple):
    number: int
    grey: np.ndarray  # its miniature
    landmarks: Landmarks


class Nearest(NamedTuple):
    distance: float = 1.0
    frame: int = 0
    recording: int = 0  # in the order that they were indexed in
    real_frame: int = 0


class _Pair(NamedTuple):
    votes: float
    frame: int
    grey: np.ndarray
    row: int  # the real frame's
    placing: np.ndarray


class FrameIndex:
    """Miniatures wait in a file with no name, so no patient's video is left behind even if the process is killed."""

    def __init__(self, frames: Iterable[tuple[int, int, Frame]]) -> None:
        """Each real frame after the numbers of its recording and its group."""
        self._file, self._reading = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        rows, landmarks, outlines = [], [], []
        for recording, group, frame in frames:
            if len(frame.landmarks.places):
                rows.append((recording, group, frame.number, self._file.tell(), *frame.grey.shape))
                landmarks.append(frame.landmarks)
                outlines.append(outline(frame.grey).astype(np.float16).ravel())
                self._file.write(frame.grey.tobytes())
        self._rows = np.array(rows).reshape(-1, 6)
        if landmarks:
            self._owners = np.repeat(np.arange(len(rows)), [len(each.places) for each in landmarks])
            self._places, self._descriptors = (np.concatenate(part) for part in zip(*landmarks, strict=True))
            self._outlines = np.stack(outlines)
            self._neighbours, self._whole_neighbours = Neighbours(self._descriptors), Neighbours(self._outlines)

    def close(self) -> None:
        self._file.close()

    def nearest(self, frames: Iterable[Frame], without_group: int | None = None) -> Nearest:
        """The pair of frames that is most alike, among the few whose landmarks agree best."""
        moved, whole, found = list[_Pair](), list[_Pair](), Nearest()
        both_ways = (each for frame in frames if len(frame.landmarks.places) for each in (frame, _mirrored(frame)))
        while len(self._rows) and (batch := list(islice(both_ways, _FRAMES_AT_ONCE))):
            moved = heapq.nlargest(_PAIRS_TRIED, moved + self._by_landmarks(batch, without_group), key=_votes)
            whole = heapq.nlargest(_WHOLE_PAIRS_TRIED, whole + self._by_outline(batch, without_group), key=_votes)
        for pair in moved + whole:
            recording, _, number, offset, height, width = self._rows[pair.row].tolist()
            with self._reading:
                self._file.seek(offset)
                real = np.frombuffer(self._file.read(height * width), np.uint8).reshape(height, width)
            if (apart := distance(pair.grey, real, pair.placing)) < found.distance:
                found = Nearest(apart, pair.frame, recording, number)
        return found

    def _by_outline(self, frames: list[Frame], without_group: int | None) -> list[_Pair]:
        turned = np.stack(
            [np.rot90(own, turns).ravel() for own in (outline(each.grey) for each in frames) for turns in range(4)]
        )
        own, rows = self._allowed(self._whole_neighbours, turned, lambda rows: rows, without_group)
        votes, pairs = (turned[own] * self._outlines[rows]).sum(1), []
        for match in np.argsort(-votes, kind="stable")[:_WHOLE_PAIRS_TRIED]:
            frame, row = frames[own[match] // 4], rows[match]
            place = turned_placing(frame.grey.shape, tuple(self._rows[row, 4:]), own[match] % 4)
            pairs.append(_Pair(votes[match], frame.number, frame.grey, row, place))
        return pairs

    def _allowed(
        self,
        index: Neighbours,
        vectors: np.ndarray,
        row_of: Callable[[np.ndarray], np.ndarray],
        without_group: int | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a vector's number and that of a near one in `index`."""
        wider = 1 if without_group is None else _WIDER
        others = index.search(vectors, _NEIGHBOURS * wider, _CHECKS * wider)
        allowed = self._rows[row_of(others), 1] != without_group
        own, rank = np.nonzero(allowed & (allowed.cumsum(1) <= _NEIGHBOURS))
        return own, others[own, rank]

    def _by_landmarks(self, frames: list[Frame], without_group: int | None) -> list[_Pair]:
        counts = [len(frame.landmarks.places) for frame in frames]
        places, descriptors = (
            np.concatenate(part) for part in zip(*(frame.landmarks for frame in frames), strict=True)
        )
        own, others = self._allowed(self._neighbours, descriptors, self._owners.__getitem__, without_group)
        gaps = np.square(descriptors[own].astype(np.float32) - self._descriptors[others]).sum(1)
        weights = np.exp(-gaps / _SPREAD**2)

        # Votes for each pair of a frame and a real frame. Its best match says how to lay one over the other.
        askers, order = np.repeat(np.arange(len(frames)), counts)[own], np.argsort(-weights, kind="stable")
        keys = (askers * len(self._rows) + self._owners[others])[order]
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        votes, pairs = np.bincount(inverse, weights[order]), []
        for number in np.argsort(-votes, kind="stable")[:_PAIRS_TRIED]:
            match = order[firsts[number]]
            frame, place = frames[askers[match]], placing(places[own[match]], self._places[others[match]])
            pairs.append(_Pair(votes[number], frame.number, frame.grey, self._owners[others[match]], place))
        return pairs


def _mirrored(frame: Frame) -> Frame:
    return Frame(frame.number, np.ascontiguousarray(frame.grey[:, ::-1]), frame.landmarks.mirrored(frame.grey.shape[1]))


def _votes(pair: _Pair) -> float:
    return pair.votes
