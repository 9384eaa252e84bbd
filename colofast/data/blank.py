"""Frames that show nothing: black, with or without text on it, white, or a frozen flat colour such as "no signal"."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.plane import VideoPlane

_GRID = 16  # a frame is judged by about this many pixels each way
_BLACK, _WHITE, _FLAT = 24, 240, 4
_YUV_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344, -0.714], [1, 1.772, 0]], np.float32)


def plane_values(plane: "VideoPlane") -> np.ndarray:
    """A view of a frame's plane, as bytes, without its padding."""
    rows = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)  # type: ignore[call-overload]
    return rows[: plane.height, : plane.width]


def thumbnail(picture: "np.ndarray | VideoFrame") -> np.ndarray:
    """fp32 RGB (3, pixels), of uint8 (height, width, 3) or of a yuv420p frame."""
    if isinstance(picture, np.ndarray):
        return _grid(picture).reshape(-1, 3).T.astype(np.float32)
    luma, *chroma = map(plane_values, picture.planes)
    yuv = np.array([_grid(plane) for plane in (luma[::2, ::2], *chroma)], np.float32).reshape(3, -1)
    black, scale = (0, 1) if picture.color_range == 2 else (16, 255 / 219)  # 2 is the full range
    return _YUV_TO_RGB @ (yuv - np.array([[black], [128], [128]], np.float32)) * scale


def is_empty(pixels: np.ndarray, share: float) -> bool:
    """Whether that share of a thumbnail is black, or nearly all of it is white."""
    count = pixels.shape[1]
    return bool(
        np.count_nonzero(pixels.max(0) < _BLACK) >= share * count
        or np.count_nonzero(pixels.min(0) > _WHITE) >= 0.95 * count
    )


def is_frozen(pixels: np.ndarray, other: np.ndarray | None) -> bool:
    return other is not None and bool(np.count_nonzero(np.abs(pixels - other) > 2) < 0.03 * pixels.size)


def without_blanks(numbered: Iterable[tuple[int, Any]], black_share: float) -> Iterator[tuple[int, Any]]:
    """A flat frame that changes is kept: that is the lens against the wall. Telling takes one frame of delay."""
    held, previous = None, None
    for item in numbered:
        pixels = None if _plainly_shows_something(item[1]) else thumbnail(item[1])
        no_signal = pixels is not None and is_frozen(pixels, previous) and _is_flat(pixels)
        if held and not no_signal:
            yield held
        held, previous = None if no_signal or (pixels is not None and is_empty(pixels, black_share)) else item, pixels
    if held:
        yield held


def _plainly_shows_something(picture: "np.ndarray | VideoFrame") -> bool:
    """A cheap test, on brightness alone, that nearly every frame passes and no blank one can."""
    levels = _grid(picture[..., 1] if isinstance(picture, np.ndarray) else plane_values(picture.planes[0])).flatten()
    levels.sort()
    low, high = int(levels[len(levels) // 4]), int(levels[3 * len(levels) // 4])
    return high > 2 * _BLACK and low < _WHITE - _BLACK and high - low > 2 * _FLAT


def _is_flat(pixels: np.ndarray) -> bool:
    return bool((np.abs(pixels - np.median(pixels, axis=1, keepdims=True)).max(0) <= _FLAT).mean() >= 0.8)


def _grid(image: np.ndarray) -> np.ndarray:
    down, across = (max(side // _GRID, 1) for side in image.shape[:2])
    return image[down // 2 :: down, across // 2 :: across]
