"""Folders of unrelated images, where each image is a clip of one frame."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from colofast.data.companions import pair_companions
from colofast.data.likeness import continuity
from colofast.data.reading import UnusableClip, clip_files, read_image

_PAIRS = 5
_RELATED = 0.62  # of `continuity`


def with_stills(root: Path, videos: Sequence[str], every_folder: bool) -> list[str]:
    """`videos`, with each folder of unrelated images replaced by its images. Its masks and depth go as it does."""
    frames, beside = pair_companions(root, videos)
    opened = {video for video in frames if (root / video).is_dir() and (every_folder or are_unrelated(root / video))}
    opened |= {
        path.relative_to(root.absolute()).as_posix()
        for (owner, _), path in beside.annotations.items()
        if owner in opened and path.is_dir()
    }
    return [
        name
        for video in videos
        for name in (
            [str(PurePosixPath(video, path.name)) for path in clip_files(root / video)] if video in opened else [video]
        )
    ]


def are_unrelated(folder: Path) -> bool:
    """Whether neighbouring images differ in size, or mostly do not follow from one another."""
    pairs = list(itertools.pairwise(clip_files(folder)))
    scores = []
    for pair in pairs[:: max(len(pairs) // _PAIRS, 1)]:
        try:
            first, second = map(read_image, pair)
        except UnusableClip:
            continue  # it is named when it is read
        if first.shape != second.shape:
            return True
        # The middle only, since unrelated stills share their border.
        middle = tuple(slice(side // 5, side - side // 5) for side in first.shape[:2])
        scores.append(continuity(first[middle], second[middle]))
    return not scores or statistics.median(scores) < _RELATED
