"""Finds text on the picture. A cheap measure picks the likeliest frames of a run, and RapidOCR reads those."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

_LEAST_SIDE = 64  # pixels; nothing can be read in less
_STEP = 40  # levels between neighbouring pixels, beyond which an edge is no more like a letter's
_FAINTEST = 0.01  # of `_likeness`, below which a frame has no edge that could be a letter
_CONFIDENCE, _LEAST_LETTERS = 0.8, 3
_LOADING = threading.Lock()


def have_text(frames: Sequence[np.ndarray]) -> np.ndarray:
    """bool for each of a run of uint8 (height, width, 3) frames. A run with text is halved to find where it is."""
    found = np.zeros(len(frames), bool)
    if not frames or min(frames[0].shape[:2]) < _LEAST_SIDE:
        return found
    alone, lasting = _likeness(frames)

    @functools.cache
    def reads(number: int) -> bool:
        return bool(alone[number].max() > _FAINTEST) and shows_text(frames[number])

    def search(first: int, end: int) -> None:
        # What stands out from the run's other frames: for a moment, or for a while in one place.
        picks = (
            (each[first:end] - each[first:end].min(0) * share).max((1, 2)).argmax()
            for each, share in ((lasting, 0.5), (alone, 1))
        )
        if not any(reads(first + int(pick)) for pick in picks):
            return
        if reads(first) and reads(end - 1):
            found[first:end] = True
        else:
            search(first, (first + end) // 2)
            search((first + end) // 2, end)

    search(0, len(frames))
    # Against bright tissue the reader misses text that it finds a moment earlier and later.
    return np.maximum.accumulate(found) & np.maximum.accumulate(found[::-1])[::-1]


def shows_text(frame: np.ndarray) -> bool:
    """Whether a few letters can be read. Folds and highlights often look like text, but do not read as any."""
    with _LOADING:
        finder, reader = _networks()
    boxes = finder(np.ascontiguousarray(frame[..., ::-1])).boxes
    for corners in () if boxes is None else boxes:
        (left, top), (right, bottom) = corners.min(0).astype(int), corners.max(0).astype(int)
        line = frame[top : bottom + 1, left : right + 1, ::-1]
        for upright in (line,) if right - left > bottom - top else (np.rot90(line), np.rot90(line, -1)):
            if upright.shape[1] > 1.3 * upright.shape[0]:
                read = reader(np.ascontiguousarray(upright))
                for text, confidence in zip(read.txts or (), read.scores, strict=False):
                    letters = {each for each in text if each.isalnum()}
                    if confidence > _CONFIDENCE and len(letters) >= _LEAST_LETTERS - (not text.isascii()):
                        return True
    return False


def _likeness(frames: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Coarse maps (frames, h, w) of how densely upright edges lie along a line: all, and those that stay a frame."""
    import cv2

    def density(edges: np.ndarray) -> np.ndarray:
        squared = cv2.multiply(edges, edges, scale=255 / _STEP**2)  # saturates at 255
        return cv2.blur(squared, (40, 7))[::4, ::8].astype(np.float32) / 255

    greys = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames)
    edges = [cv2.absdiff(grey[:, 2:], grey[:, :-2]) for grey in greys]
    staying = (cv2.min(now, then) for now, then in zip(edges, edges[1:] + edges[-2:][:1], strict=True))
    return np.stack(list(map(density, edges))), np.stack(list(map(density, staying)))


@functools.cache
def _networks() -> tuple[Any, Any]:
    """Both come inside RapidOCR's wheel. One thread each, since recordings are read side by side."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would otherwise report to its maker
    from rapidocr import RapidOCR

    shared = {
        "Global.log_level": "critical",
        "Global.use_cls": False,
        "Global.min_side_len": 1,
        "Det.limit_type": "max",
        "Det.box_thresh": 0.4,
        "EngineConfig.onnxruntime.intra_op_num_threads": 1,
        "EngineConfig.onnxruntime.enable_cpu_mem_arena": True,
    }
    return RapidOCR(params=shared | {"Global.use_rec": False}), RapidOCR(params=shared | {"Global.use_det": False})
