"""A quick look at a recording before it is cut: a few small frames from all over it, for little decoding."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from colofast.data.blank import is_empty, is_frozen, plane_values, thumbnail
from colofast.data.reading import UnusableClip, clip_files, is_video, open_video, read_frames, read_image, whole_packets
from colofast.data.writing import SYNTHETIC_NOTICE
from colofast.files import once_for_each_file

_SAMPLES = 12
_LONG_SIDE = 256
_WIDEST_STRIDE = 3  # frames between the samples that follow one key frame


@dataclass
class Survey:
    width: int = 0  # upright, in square pixels
    height: int = 0
    interlaced: bool = False
    samples: list[np.ndarray] = field(default_factory=list)  # uint8 (h, w, 3), none of them blank

    def measure(self, width: int, height: int, plane: np.ndarray) -> tuple[int, int]:
        """Notes a frame's size, and whether a channel of it is combed. Returns the size that samples have."""
        self.width, self.height = self.width or width, self.height or height
        self.interlaced |= _is_combed(plane)
        scale = min(_LONG_SIDE / max(self.width, self.height), 1)
        return max(round(self.width * scale), 1), max(round(self.height * scale), 1)


def survey(clip: Path) -> Survey:
    """Goes through the whole clip only if the frames that are cheap to reach are blank or still, as a title is."""
    found = Survey()
    if not is_video(clip):
        found.samples = list(_informative(_shrunk(map(read_image, _spread(clip_files(clip), _SAMPLES)), found)))
    for places in (
        (_SAMPLES, 2) if is_video(clip) else ()
    ):  # key frames may all be alike where the frames between differ
        if len(found.samples) < _SAMPLES // 2:
            found.samples = list(_informative(_from_keys(clip, places, found)))
    if len(found.samples) < _SAMPLES // 2:
        kept, stride = [], 1
        for number, sample in enumerate(_informative(_shrunk(read_frames(clip), found))):
            if number % stride == 0:
                kept.append(sample)
            if len(kept) == 2 * _SAMPLES:
                kept, stride = kept[::2], 2 * stride
        found.samples = kept
    return found


remembered_survey = once_for_each_file(survey)  # for a recording that has many spans


def is_synthetic(clip: Path) -> bool:
    """Whether colofast made it, by the notice that it leaves in each file."""
    return SYNTHETIC_NOTICE in _comment(clip)


def is_generated(clip: Path) -> bool:
    """Whether a model made it, which may have learnt from patients. The phantom's notice has no seed."""
    return bool(re.search(f"{re.escape(SYNTHETIC_NOTICE)} .*seed=", _comment(clip)))


def _comment(clip: Path) -> str:
    if is_video(clip) and clip.suffix.lower() != ".gif":
        with open_video(clip) as stream:
            return stream.container.metadata.get("comment", "")
    try:
        with clip_files(clip)[0].open("rb") as file:
            return file.read(2048).decode("latin-1")
    except OSError as error:
        raise UnusableClip(f"cannot read {clip}: {error.strerror}") from error


def _spread(items: list, most: int) -> list:
    count = min(len(items), most)
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]


def _informative(samples: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    previous = None
    for sample in samples:
        pixels = thumbnail(sample)
        if not is_empty(pixels, share=0.93) and not is_frozen(pixels, previous):  # the border is still around it
            previous = pixels
            yield sample


def _shrunk(frames: Iterable[np.ndarray], found: Survey) -> Iterator[np.ndarray]:
    for frame in frames:
        size = found.measure(frame.shape[1], frame.shape[0], frame[..., 1])
        yield np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BOX))


def _from_keys(path: Path, places: int, found: Survey) -> Iterator[np.ndarray]:
    """Samples at or just after some key frames. It reads past packets, as files with no index seek badly."""
    from av.video.reformatter import VideoReformatter

    with open_video(path) as stream:
        is_key = [packet.is_keyframe for packet in whole_packets(stream, path) if packet.size]
    keys = _spread([number for number, key in enumerate(is_key) if key], places)
    each = math.ceil(_SAMPLES / max(len(keys), 1))
    stride = min(max(len(is_key) // _SAMPLES, 1), _WIDEST_STRIDE)
    reformatter, left, decoded = VideoReformatter(), 0, 0
    with open_video(path) as stream:
        pixel_shape = stream.sample_aspect_ratio or 1
        for number, packet in enumerate(packet for packet in whole_packets(stream, path) if packet.size):
            if number in keys:
                left = (each - 1) * stride + 1
            if not left:
                continue
            left -= 1
            frames = packet.decode()
            if not left or number == len(is_key) - 1:
                frames += stream.codec_context.decode(None)
                stream.codec_context.flush_buffers()
            for frame in frames:
                decoded += 1
                if each > 1 and (decoded - 1) % stride:
                    continue
                turns = round(frame.rotation / 90)
                upright = slice(None, None, -1 if turns % 2 else 1)
                width, height = [round(frame.width * pixel_shape), frame.height][upright]
                width, height = list(found.measure(width, height, plane_values(frame.planes[0])))[upright]
                found.interlaced |= frame.interlaced_frame
                small = reformatter.reformat(frame, width, height, "rgb24", interpolation="AREA", threads=1)
                yield np.rot90(small.to_ndarray(), turns)


def _is_combed(plane: np.ndarray) -> bool:
    """Two fields that moved apart make neighbouring rows differ more than rows two apart. Files seldom say so."""
    columns = plane[:, :: max(plane.shape[1] // 64, 1)].astype(np.int16)
    near, far = (np.abs(columns[gap:] - columns[:-gap]).sum() for gap in (1, 2))
    return bool(len(plane) >= 64 and near > 1.25 * far + 0.25 * columns.size)
