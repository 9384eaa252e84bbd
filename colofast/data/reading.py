"""Reads a clip, which is a video file or a folder of frames, one frame at a time."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

if TYPE_CHECKING:
    from av.video.stream import VideoStream

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".mpg", ".mpeg", ".m4v", ".wmv", ".mts", ".ts", ".gif")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Sorts `2.png` before `10.png`."""
    parts = re.split(r"(\d+)", name.casefold())  # text at even places, digits at odd ones
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def visible_entries(folder: Path) -> list[Path]:
    """What a folder holds, in numeric order, without hidden and system files."""
    entries = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in _SYSTEM_FOLDERS)
    return sorted(entries, key=lambda path: (natural_key(path.stem), path.suffix))


def clip_files(clip: Path) -> list[Path]:
    """The files that a clip is read from, in order."""
    if not clip.is_dir():
        return [clip]
    return [path for path in visible_entries(clip) if path.suffix.lower() in IMAGE_SUFFIXES]


def read_frames(clip: str | Path, video_format: str = "rgb24") -> Iterator[np.ndarray]:
    """Yields upright RGB frames, uint8 (height, width, 3). Raises ValueError for a clip that is damaged or empty."""
    clip = Path(clip)
    frames = _read_folder(clip) if clip.is_dir() else _read_video(clip, video_format)
    first = next(frames, None)
    if first is None:
        raise ValueError(f"{clip} holds no frames; a clip is a video or a folder of PNG or JPEG frames")
    yield first
    yield from frames


def frame_rate(clip: str | Path) -> float | None:
    """Frames per second, or None where the clip does not say, as in a folder of frames."""
    clip = Path(clip)
    if clip.is_dir():
        return None
    with open_video(clip) as stream:
        rate = stream.guessed_rate or stream.average_rate
    return float(rate) if rate else None


def fit_frame(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    """The largest centre crop with the given proportions, resized with antialiasing."""
    return np.asarray(ImageOps.fit(Image.fromarray(frame), (width, height), Image.Resampling.BICUBIC))


def fit_map(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """`fit_frame` for a depth map. Values are picked, not blended, so invalid ones do not spread."""
    image = Image.fromarray(np.asarray(values, np.float32))
    return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.NEAREST))


@contextmanager
def open_video(path: Path) -> Iterator["VideoStream"]:
    import av

    try:
        # An absolute path keeps FFmpeg from reading `case:1.mp4` as a protocol.
        with av.open(str(path.absolute()), metadata_errors="replace") as container:
            if not container.streams.video:
                raise ValueError(f"cannot read the video {path}: it has no picture stream")
            yield container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(f"cannot read the video {path}: {error.strerror}") from error


def _read_video(path: Path, pixel_format: str) -> Iterator[np.ndarray]:
    with open_video(path) as stream:
        pixel_shape = stream.sample_aspect_ratio or 1  # recorders often store a wide picture in narrow pixels
        for packet in stream.container.demux(stream):  # type: ignore[attr-defined]
            if packet.is_corrupt:  # decoders paint over such a packet without a word
                raise ValueError(f"cannot read the video {path}: it is cut short or damaged")
            for frame in packet.decode():
                pixels = frame.to_ndarray(format=pixel_format, width=round(frame.width * pixel_shape))
                yield np.rot90(pixels, round(frame.rotation / 90))


def _read_folder(folder: Path) -> Iterator[np.ndarray]:
    paths = clip_files(folder)
    series = list({re.sub(r"\d+", "#", path.stem): path.name for path in paths}.values())
    if len(series) > 1:
        warnings.warn(
            f"{folder} is read as one clip, but has names like both {series[0]} and {series[1]}", stacklevel=2
        )
    first_shape = None
    for path in paths:
        frame = read_image(path)
        first_shape = first_shape or frame.shape
        if frame.shape != first_shape:
            raise ValueError(
                f"{path} is {frame.shape[1]}x{frame.shape[0]}, but the frames before it are "
                f"{first_shape[1]}x{first_shape[0]}; give each clip a folder of its own"
            )
        yield frame


def read_image(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):  # converting these to RGB would clip them to white
                raise ValueError("it has 16 or 32 bits of grey, like a depth map, and frames must be 8-bit")
            return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the frame {path}: {error}") from error
