"""Joins the groups that hold one recording, copied or encoded again, by a second or two from the middle of each."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from colofast.data.labels import SPLIT_NAMES, Clip, name_some
from colofast.data.likeness import Neighbours, detail, is_flat, small_grey
from colofast.data.patients import joined
from colofast.data.reading import (
    UnusableClip,
    clip_files,
    duration,
    frame_rate,
    is_video,
    numbered_frames,
    open_video,
    shrunk_image,
)
from colofast.workers import map_in_threads

_FRAMES, _SIDE = 40, 24
_STILL, _SAME = 0.97, 0.9  # correlations: with the frame before, and with a frame of a duplicate


class _Signature(NamedTuple):
    prints: np.ndarray  # fp16 (distinct frames, _SIDE²), of unit length
    length: float  # of the recording, in frames


def join_duplicates(clips: Sequence[Clip], root: Path) -> list[Clip]:
    """Where the input put copies in different splits, all go to the one nearest to training."""
    groups = {clip.video: clip.group for clip in clips}
    if len(set(groups.values())) < 2:
        return list(clips)
    signatures = dict(zip(groups, map_in_threads(lambda video: _signature(root / video), groups), strict=True))
    pairs = [pair for pair in _duplicates(signatures) if groups[pair[0]] != groups[pair[1]]]
    if not pairs:
        return list(clips)
    listed = name_some([f"{first} and {second}" for first, second in pairs])
    warnings.warn(f"these are copies of one recording, so they count as one patient's: {listed}", stacklevel=3)
    merged = joined(clips, ((groups[video], pair) for pair in pairs for video in pair))
    # A group that has two splits of its own keeps them, so that a patient whom the input divides is still refused.
    own, splits = defaultdict(set), defaultdict(set)
    for before, after in zip(clips, merged, strict=True):
        own[before.group].add(before.split)
        splits[after.group].add(before.split)
    return [
        replace(after, split=min(splits[after.group], key=SPLIT_NAMES.index)) if len(own[before.group]) == 1 else after
        for before, after in zip(clips, merged, strict=True)
    ]


def _duplicates(signatures: dict[str, _Signature]) -> list[tuple[str, str]]:
    videos = [video for video, signature in signatures.items() if len(signature.prints)]
    if len(videos) < 2:
        return []
    owners = np.repeat(np.arange(len(videos)), [len(signatures[video].prints) for video in videos])
    index = Neighbours(np.concatenate([signatures[video].prints for video in videos]))
    found = set()
    for video in videos:
        own = signatures[video]
        probes = own.prints[:: max(len(own.prints) // 5, 1)]
        for other in {videos[owner] for owner in owners[index.search(probes, 8, checks=128)].flat} - {video}:
            if _are_one(own, signatures[other]):
                found.add((min(video, other), max(video, other)))
    return sorted(found)


def _are_one(first: _Signature, second: _Signature) -> bool:
    """One shared picture, such as a title, is not enough unless it is all that both show."""
    first, second = sorted((first, second), key=lambda signature: len(signature.prints))
    if len(first.prints) < 3 and (abs(first.length - second.length) > 1.5 or len(second.prints) > 4):
        return False
    nearest = np.einsum("ad,bd->ab", first.prints.astype(np.float32), second.prints.astype(np.float32)).max(1)
    return bool((nearest > _SAME).mean() > 0.5)


def _signature(path: Path) -> _Signature:
    prints: list[np.ndarray] = []
    try:
        length = (duration(path) or 0) * (frame_rate(path) or 0) if is_video(path) else len(clip_files(path))
        for grey in (_middle_frames if is_video(path) else _middle_images)(path, length):
            height, width = grey.shape  # the middle only, since recordings from one room share their border
            middle = grey[height // 6 : height - height // 6, width // 6 : width - width // 6]
            if not is_flat(levelled := detail(small_grey(middle, _SIDE, _SIDE), 0.7).ravel()):
                levelled -= levelled.mean()
                levelled /= np.linalg.norm(levelled)
                if not prints or levelled @ prints[-1] < _STILL:
                    prints.append(levelled)
    except UnusableClip:  # it is named when it is read
        length, prints = 0, []
    return _Signature(np.array(prints, np.float16).reshape(-1, _SIDE**2), length)


def _middle_frames(path: Path, length: float) -> Iterator[np.ndarray]:
    from av.video.reformatter import VideoReformatter

    first = max(round(length - _FRAMES) // 2, 0)
    with open_video(path) as stream:
        reformatter, span = VideoReformatter(), (first / (frame_rate(path) or 1), np.inf)
        for _, frame in itertools.islice(numbered_frames(stream, path, span), _FRAMES):
            small = reformatter.reformat(frame, 4 * _SIDE, 4 * _SIDE, "gray", interpolation="AREA", threads=1)
            yield np.rot90(small.to_ndarray(), round(frame.rotation / 90))


def _middle_images(path: Path, length: float) -> Iterator[np.ndarray]:
    for file in clip_files(path)[max(round(length - _FRAMES) // 2, 0) :][:_FRAMES]:
        yield small_grey(np.asarray(shrunk_image(file, 4 * _SIDE)), 4 * _SIDE, 4 * _SIDE)
