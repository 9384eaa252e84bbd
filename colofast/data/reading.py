"""Reads a clip, which is a video file or a folder of frames, one frame at a time."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.video.stream import VideoStream

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".mpg", ".mpeg", ".m4v", ".wmv", ".mts", ".ts", ".gif")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_COLOUR_FRAME = re.compile(r"\d+_color|FrameBuffer_\d+", re.IGNORECASE)  # C3VD's and SimCol3D's, among other images
_DEPTH_FRAME = re.compile(r"\d+_depth|Depth_\d+", re.IGNORECASE)


class UnusableClip(ValueError):
    """One clip is at fault, so the others can go on without it."""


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
    images = _images_in(clip)
    return [path for path in images if _COLOUR_FRAME.fullmatch(path.stem)] or images


def is_colour_beside_depth(clip: Path) -> bool:
    """Whether it is a folder that holds its own depth, as C3VD's and SimCol3D's do."""
    stems = [path.stem for path in _images_in(clip)] if clip.is_dir() else []
    return any(map(_COLOUR_FRAME.fullmatch, stems)) and any(map(_DEPTH_FRAME.fullmatch, stems))


def read_frames(clip: str | Path, video_format: str = "rgb24") -> Iterator[np.ndarray]:
    """Yields upright RGB frames, uint8 (height, width, 3). Raises ValueError for a clip that is damaged or empty."""
    clip = Path(clip)
    frames = map(np.asarray, folder_images(clip)) if clip.is_dir() else _read_video(clip, video_format)
    first = next(frames, None)
    if first is None:
        raise UnusableClip(f"{clip} holds no frames; a clip is a video or a folder of PNG or JPEG frames")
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


@contextmanager
def open_video(path: Path) -> Iterator["VideoStream"]:
    import av

    try:
        # An absolute path keeps FFmpeg from reading `case:1.mp4` as a protocol.
        with av.open(str(path.absolute())) as container:
            if not container.streams.video or container.streams.video[0].cctx is None:
                raise UnusableClip(f"cannot read the video {path}: it has no picture stream in a known format")
            yield container.streams.video[0]
    except av.FFmpegError as error:
        raise UnusableClip(f"cannot read the video {path}: {error.strerror}") from error


def whole_packets(stream: "VideoStream", path: Path) -> Iterator["Packet[VideoStream]"]:
    for packet in stream.container.demux(stream):  # type: ignore[attr-defined]
        if packet.is_corrupt:  # decoders paint over such a packet without a word
            raise UnusableClip(f"cannot read the video {path}: it is cut short or damaged")
        yield packet


def decoded_frames(stream: "VideoStream", path: Path) -> Iterator["VideoFrame"]:
    for packet in whole_packets(stream, path):
        yield from packet.decode()


def _images_in(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def _read_video(path: Path, pixel_format: str) -> Iterator[np.ndarray]:
    with open_video(path) as stream:
        pixel_shape = stream.sample_aspect_ratio or 1  # recorders often store a wide picture in narrow pixels
        for frame in decoded_frames(stream, path):
            pixels = frame.to_ndarray(format=pixel_format, width=round(frame.width * pixel_shape))
            yield np.rot90(pixels, round(frame.rotation / 90))


def folder_images(folder: Path, shrink: float = 1) -> Iterator[Image.Image]:
    """A folder's frames as Pillow has them, for a caller that makes arrays only once they are small.

    A JPEG may come up to `shrink` times smaller on each side, which is quicker to decode.
    """
    paths = clip_files(folder)
    series = list({re.sub(r"\d+", "#", path.stem): path.name for path in paths}.values())
    if len(series) > 1:
        warnings.warn(
            f"{folder} is read as one clip, but has names like both {series[0]} and {series[1]}", stacklevel=2
        )
    first_size = None
    for path in paths:
        image, size = _upright_rgb(path, shrink)
        first_size = first_size or size
        if size != first_size:
            raise UnusableClip(
                f"{path} is {size[0]}x{size[1]}, but the frames before it are "
                f"{first_size[0]}x{first_size[1]}; give each clip a folder of its own"
            )
        yield image


def read_image(path: Path) -> np.ndarray:
    return np.asarray(_upright_rgb(path)[0])


def _upright_rgb(path: Path, shrink: float = 1) -> tuple[Image.Image, tuple[int, int]]:
    """The image, and its size before any shrinking."""
    try:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):  # converting these to RGB would clip them to white
                raise ValueError("it has 16 or 32 bits of grey, like a depth map, and frames must be 8-bit")
            width, height = image.size
            image.draft(None, (math.ceil(width / shrink), math.ceil(height / shrink)))
            stored = image.size
            ImageOps.exif_transpose(image, in_place=True)  # which loads it
            size = (width, height) if image.size == stored else (height, width)
            return image if image.mode == "RGB" else image.convert("RGB"), size
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnusableClip(f"cannot read the frame {path}: {error}") from error
