"""Cuts one recording into clips, with their depth and masks."""

import hashlib
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from colofast.data.dataset import write_annotations
from colofast.data.depth_files import read_depth
from colofast.data.framing import FramedClip, Framing
from colofast.data.labels import Clip, Span
from colofast.data.masks import is_cropped_away, lesion_area, read_masks
from colofast.data.preparing.looks import look, shown_frames
from colofast.data.screening import Dropped
from colofast.data.survey import is_generated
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
    span: Span | None = None


@dataclass(frozen=True)
class Cut:
    """What came of a recording or a span. It is stored once its clips are, and a later run takes it as done."""

    key: str
    suffix: str
    content: str  # the recording's digest
    starts: list[int]  # each clip's first frame, in the recording
    crop: str  # as --crop takes it
    fps: float  # at which its clips play at their true speed
    blank_frames: int
    synthetic: bool
    kept_frames: int = 0  # by screening
    dropped: list[Dropped] = field(default_factory=list)
    looks: list[list[list[float]]] = field(default_factory=list)  # of each clip's `shown_frames`

    @property
    def videos(self) -> list[str]:
        return [clip_name(self.key, number, self.suffix) for number in range(len(self.starts))]


def cut_key(*facts: object) -> str:
    """Names a recording's clips. It changes with all that they depend on, and does not show who was recorded."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def clip_name(key: str, number: int, suffix: str) -> str:
    return f"clips/{key}-{number + 1:04}{suffix}"


def cut(source: Source, content: str, key: str, cutting: Cutting, root: Path, stop: threading.Event) -> Cut:
    """Holds a clip or two in memory at a time. Frames left over before a gap, a cut or the end are dropped."""
    framing = cutting.framing
    framed = FramedClip(source.path, framing, source.span)
    as_frames = cutting.lossless or framing.height % 2 or framing.width % 2  # an mp4 would be padded
    suffix, fps = "" if as_frames else ".mp4", source.fps / framing.frame_interval
    synthetic = source.synthetic or framed.synthetic
    # A model's clip stays marked as one, so that what is trained on it is not taken to have seen only real patients.
    comment = f"{SYNTHETIC_NOTICE} seed=unknown" if is_generated(source.path) else SYNTHETIC_NOTICE * synthetic
    areas: list[tuple[int, int]] = []  # of the lesion, for each frame of the source

    def measured(masks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for mask in masks:
            areas.append(lesion_area(mask, framed.box))
            yield mask

    items: Iterable[tuple] = framed.frames(for_encoder=not as_frames)
    for kind, path in source.annotations.items():
        maps = read_depth(path, cutting.inverse_depth) if kind == "depth" else measured(read_masks(path))
        items = framed.annotated(items, maps, path)

    starts, looks, lost, kept = list[int](), [], [], 0
    for run in framed.runs(items, cutting.frames):
        if stop.is_set():
            raise InterruptedError
        kept += len(run)
        numbers, pictures, *own_maps = zip(*run, strict=True)
        if len(run) < cutting.frames:
            continue
        if areas and is_cropped_away(areas[number] for number in numbers):
            lost.append(Dropped(numbers[0], numbers[-1], len(run), "lesion"))
            continue
        clip = Clip(clip_name(key, len(starts), suffix), "")
        annotations = dict(zip(source.annotations, map(np.stack, own_maps), strict=True))
        _write(root, clip, pictures, annotations, fps, comment)
        starts.append(numbers[0])
        looks.append([look(pictures[number]) for number in shown_frames(len(run))])
    left, top, right, bottom = map(round, framed.box.in_pixels(*framed.size))
    blank = framed.frames_taken - kept - sum(each.frames for each in framed.dropped)
    crop = f"{right - left}x{bottom - top}+{left}+{top}"
    return Cut(key, suffix, content, starts, crop, fps, blank, synthetic, kept, sorted(framed.dropped + lost), looks)


def _write(
    root: Path, clip: Clip, pictures: Iterable[Any], annotations: Mapping[str, np.ndarray], fps: float, comment: str
) -> None:
    path = root / clip.video
    for folder in path, root / "masks" / path.stem:  # left by a run that was stopped
        if folder.is_dir():
            shutil.rmtree(folder)
    (write_mp4_quickly if path.suffix else WRITERS[""])(pictures, path, fps, comment)
    write_annotations(root, clip, annotations.get("depth"), annotations.get("masks"))
