"""Reads a clip, which is a video file, a folder of frames or a still, one frame at a time."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.video.stream import VideoStream

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".mpg", ".mpeg", ".m4v", ".wmv", ".mts", ".ts", ".gif")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_COLOUR_FRAME = re.compile(r"\d+_color|FrameBuffer_\d+", re.IGNORECASE)  # C3VD's and SimCol3D's, among other images
_DEPTH_FRAME = re.compile(r"\d+_depth|Depth_\d+", re.IGNORECASE)
_MASK_FRAME = re.compile(r"(?<![a-z])(mask|gt|seg)(?![a-z])", re.IGNORECASE)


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


def is_video(clip: Path) -> bool:
    return not clip.is_dir() and clip.suffix.lower() not in IMAGE_SUFFIXES


def clip_files(clip: Path) -> list[Path]:
    """The files that a clip is read from, in order."""
    if not clip.is_dir():
        return [clip]
    images = _images_in(clip)
    frames = [path for path in images if _COLOUR_FRAME.fullmatch(path.stem)]
    return frames or [path for path in images if not _MASK_FRAME.search(path.stem)] or images


def mask_files(clip: Path) -> list[Path]:
    """The images in a folder that are named as masks, such as `7_mask.png` beside `7.png`; or else all its frames."""
    if has_masks_inside(clip):
        return [path for path in _images_in(clip) if _MASK_FRAME.search(path.stem)]
    return clip_files(clip)


def has_masks_inside(clip: Path) -> bool:
    return clip.is_dir() and len({bool(_MASK_FRAME.search(path.stem)) for path in _images_in(clip)}) == 2


def is_colour_beside_depth(clip: Path) -> bool:
    """Whether it is a folder that holds its own depth, as C3VD's and SimCol3D's do."""
    stems = [path.stem for path in _images_in(clip)] if clip.is_dir() else []
    return any(map(_COLOUR_FRAME.fullmatch, stems)) and any(map(_DEPTH_FRAME.fullmatch, stems))


def read_frames(clip: str | Path, video_format: str = "rgb24") -> Iterator[np.ndarray]:
    """Yields a clip's upright frames, each uint8 (height, width, 3). A damaged or empty clip raises ValueError.

    Args:
        clip: A video file, or a folder of frames.
        video_format: The PyAV pixel format that a video is decoded to.

    Example:
        >>> from colofast.data import save_clips
        >>> [path] = save_clips(np.zeros((4, 16, 16, 3), np.uint8), "black.mp4")
        >>> np.stack(list(read_frames(path))).shape
        (4, 16, 16, 3)
    """
    clip = Path(clip)
    frames = _read_video(clip, video_format) if is_video(clip) else map(np.asarray, folder_images(clip))
    first = next(frames, None)
    if first is None:
        raise UnusableClip(f"{clip} holds no frames; a clip is a video or a folder of PNG or JPEG frames")
    yield first
    yield from frames


def frame_rate(clip: str | Path) -> float | None:
    """Frames per second, or None where the clip does not say, as in a folder of frames."""
    clip = Path(clip)
    if not is_video(clip):
        return None
    with open_video(clip) as stream:
        return _rate(stream)


def duration(video: Path) -> float | None:
    """In seconds, where the file says."""
    with open_video(video) as stream:
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        return (stream.container.duration or 0) / 1e6 or None  # type: ignore[attr-defined]


def fit_frame(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    """The largest centre crop with the given proportions, resized with antialiasing."""
    return np.asarray(ImageOps.fit(Image.fromarray(frame), (width, height), Image.Resampling.BICUBIC))


@contextmanager
def open_video(path: Path) -> Iterator["VideoStream"]:
    import av

    try:
        # An absolute path keeps FFmpeg from reading `case:1.mp4` as a protocol.
        with av.open(str(path.absolute())) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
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


def numbered_frames(
    stream: "VideoStream", path: Path, span: tuple[float, float] | None = None
) -> Iterator[tuple[int, "VideoFrame"]]:
    """Each frame after its number in the video. Of a span in seconds, the first's number is reckoned from its time."""
    import av

    if span is None:
        yield from enumerate(decoded_frames(stream, path))
        return
    rate, unit, origin = _rate(stream) or 1, float(stream.time_base or 1), stream.start_time or 0
    start, end = (bound - 0.25 / rate for bound in span)  # times are rounded, in tables and in files

    def timed(source: "VideoStream") -> Iterator[tuple[float, "VideoFrame"]]:
        for count, frame in enumerate(decoded_frames(source, path)):
            yield count / rate if frame.pts is None else (frame.pts - origin) * unit, frame

    def within(frames: Iterator[tuple[float, "VideoFrame"]]) -> Iterator[tuple[int, "VideoFrame"]]:
        number = None
        for time, frame in itertools.takewhile(lambda pair: pair[0] < end, frames):
            if time >= start or number is not None:
                number = round(time * rate) if number is None else number + 1
                yield number, frame

    found = None
    for lead in (0, 5) if start > 0 else ():  # seconds; a file with no index lands after the time that is asked for
        with suppress(UnusableClip, av.FFmpegError):
            stream.container.seek(origin + int(max(start - lead, 0) / unit), stream=stream)  # type: ignore[attr-defined]
            first = next(frames := timed(stream), None)
            if first and first[1].pts is not None and first[1].key_frame and first[0] < start + 1 / rate:
                found = itertools.chain([first], frames)
                break
    if found:
        yield from within(found)
        return
    with open_video(path) as again:
        yield from within(timed(again))


def _rate(stream: "VideoStream") -> float | None:
    rate = stream.guessed_rate or stream.average_rate
    return float(rate) if rate else None


def _images_in(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def upright_pixels(frame: "VideoFrame", stream: "VideoStream", pixel_format: str = "rgb24") -> np.ndarray:
    pixel_shape = stream.sample_aspect_ratio or 1  # recorders often store a wide picture in narrow pixels
    pixels = frame.to_ndarray(format=pixel_format, width=round(frame.width * pixel_shape))
    return np.rot90(pixels, round(frame.rotation / 90))


def _read_video(path: Path, pixel_format: str) -> Iterator[np.ndarray]:
    with open_video(path) as stream:
        for frame in decoded_frames(stream, path):
            yield upright_pixels(frame, stream, pixel_format)


def folder_images(folder: Path, shrink: float = 1, part: slice = slice(None)) -> Iterator[Image.Image]:
    """A folder's frames as Pillow has them, for a caller that makes arrays only once they are small.

    A JPEG may come up to `shrink` times smaller on each side, which is quicker to decode.
    """
    first_size = None
    for path in clip_files(folder)[part]:
        image, size = _upright_rgb(path, shrink)
        first_size = first_size or size
        if size != first_size:
            raise UnusableClip(
                f"{path} is {size[0]}x{size[1]}, but the frames before it are "
                f"{first_size[0]}x{first_size[1]}; give each clip a folder of its own, or use --frames 1 for stills"
            )
        yield image


def read_image(path: Path) -> np.ndarray:
    return np.asarray(_upright_rgb(path)[0])


def shrunk_image(path: Path, side: int) -> Image.Image:
    """Perhaps smaller than it is stored, but not below `side`."""
    with open_image(path) as image:
        shrink = max(min(image.size) / side, 1)
    return _upright_rgb(path, shrink)[0]


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        try:
            image: Image.Image = Image.open(path)
        except UnidentifiedImageError:
            if path.suffix.lower() not in (".tif", ".tiff"):
                raise
            image = Image.fromarray(next(_read_video(path, "rgb24")))  # such as CVC-ClinicDB's, whose tags disagree
        with image:
            yield image
    except (OSError, SyntaxError, ValueError, EOFError, StopIteration, Image.DecompressionBombError) as error:
        raise UnusableClip(f"cannot read the frame {path}: {error}") from error


def _upright_rgb(path: Path, shrink: float = 1) -> tuple[Image.Image, tuple[int, int]]:
    """The image, and its size before any shrinking."""
    with open_image(path) as image:
        if image.mode.startswith(("I", "F")):  # converting these to RGB would clip them to white
            raise ValueError("it has 16 or 32 bits of grey, like a depth map, and frames must be 8-bit")
        width, height = image.size
        image.draft(None, (math.ceil(width / shrink), math.ceil(height / shrink)))
        stored = image.size
        ImageOps.exif_transpose(image, in_place=True)  # which loads it
        size = (width, height) if image.size == stored else (height, width)
        return image if image.mode == "RGB" else image.convert("RGB"), size
