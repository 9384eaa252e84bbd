"""Cuts one recording into clips, with their depth and masks."""

import hashlib
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from colofast.data.dataset import write_annotations
from colofast.data.depth_files import array_frames, read_depth
from colofast.data.framing import FramedClip, Framing
from colofast.data.labels import Clip
from colofast.data.reading import UnusableClip, clip_files
from colofast.data.writing import SYNTHETIC_NOTICE, WRITERS, write_mp4_quickly


@dataclass(frozen=True)
class Cutting:
    """All that decides what comes of a recording."""

    framing: Framing
    frames: int
    lossless: bool = False
    inverse_depth: bool = False


@dataclass(frozen=True)
class Source:
    path: Path
    annotations: Mapping[str, Path]  # by kind
    fps: float
    synthetic: bool


@dataclass(frozen=True)
class Cut:
    """What came of a recording. It is stored once all of its clips are, and a later run then takes it as done."""

    key: str
    suffix: str
    content: str  # the recording's digest
    starts: list[int]  # each clip's first frame, in the recording
    crop: str  # as --crop takes it
    fps: float  # at which its clips play at their true speed
    blank_frames: int
    synthetic: bool
    warnings: list[str]

    @property
    def videos(self) -> list[str]:
        return [clip_name(self.key, number, self.suffix) for number in range(len(self.starts))]


def cut_key(*facts: object) -> str:
    """Names a recording's clips. It changes with all that they depend on, and does not show who was recorded."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def clip_name(key: str, number: int, suffix: str) -> str:
    return f"clips/{key}-{number + 1:04}{suffix}"


def cut(source: Source, content: str, key: str, cutting: Cutting, root: Path, stop: threading.Event) -> Cut:
    """Holds one clip in memory at a time. Frames left over before a blank or the end are dropped."""
    framing = cutting.framing
    framed = FramedClip(source.path, framing)
    as_frames = cutting.lossless or framing.height % 2 or framing.width % 2  # an mp4 would be padded
    suffix, fps = "" if as_frames else ".mp4", source.fps / framing.frame_interval
    synthetic = source.synthetic or framed.synthetic
    items: Iterable[tuple] = framed.frames(for_encoder=not as_frames)
    for kind, path in source.annotations.items():
        maps = read_depth(path, cutting.inverse_depth) if kind == "depth" else read_masks(path)
        items = framed.annotated(items, maps, path)

    starts: list[int] = []
    window: list[tuple] = []
    usable = 0
    for item in items:
        if stop.is_set():
            raise InterruptedError
        usable += 1
        if window and item[0] != window[-1][0] + framing.frame_interval:
            window.clear()
        window.append(item)
        if len(window) == cutting.frames:
            numbers, pictures, *own_maps = zip(*window, strict=True)
            clip = Clip(clip_name(key, len(starts), suffix), "")
            annotations = dict(zip(source.annotations, map(np.stack, own_maps), strict=True))
            _write(root, clip, pictures, annotations, fps, SYNTHETIC_NOTICE if synthetic else "")
            starts.append(numbers[0])
            window.clear()
    left, top, right, bottom = map(round, framed.box.in_pixels(*framed.size))
    blank = len(range(0, framed.source_frames, framing.frame_interval)) - usable
    crop = f"{right - left}x{bottom - top}+{left}+{top}"
    return Cut(key, suffix, content, starts, crop, fps, blank, synthetic, framed.warnings)


def read_masks(path: Path) -> Iterator[np.ndarray]:
    """bool (H, W) from an .npy file or a folder of images, where over half of the highest value is set."""
    try:
        if not path.is_dir():
            yield from (mask != 0 for mask in array_frames(np.lib.format.open_memmap(path, mode="r"), str(path)))
            return
        for file in clip_files(path):
            with Image.open(file) as opened:
                image = ImageOps.exif_transpose(opened)
                values = np.asarray(image) if len(image.getbands()) == 1 else np.asarray(image.convert("RGB")).max(-1)
                yield values > (127 if opened.format == "JPEG" else values.max() // 2)
    except (OSError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UnusableClip(f"cannot read the masks in {path}: {error}") from error


def _write(
    root: Path, clip: Clip, pictures: Iterable[Any], annotations: Mapping[str, np.ndarray], fps: float, comment: str
) -> None:
    path = root / clip.video
    for folder in path, root / "masks" / path.stem:  # left by a run that was stopped
        if folder.is_dir():
            shutil.rmtree(folder)
    (write_mp4_quickly if path.suffix else WRITERS[""])(pictures, path, fps, comment)
    write_annotations(root, clip, annotations.get("depth"), annotations.get("masks"))
