"""Depth and masks that lie beside the frames, as in `images/` and `masks/`, or `train/` and `train_depth/`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from colofast.data import names
from colofast.data.finding import CONTAINERS, Listing, as_text
from colofast.data.reading import IMAGE_SUFFIXES, VIDEO_SUFFIXES

_KINDS = {
    "depth": re.compile(r"\b(depths?( ?maps?)?|disparity)\b"),
    "masks": re.compile(r"\b(masks?|gt|ground ?truth|segmentations?|annotations?)\b|^labels$"),
}
_CONTAINER = re.compile(rf"\b({'|'.join(CONTAINERS)})\b")


def pair_companions(root: Path, videos: Sequence[str]) -> tuple[list[str], Listing]:
    """The videos that are not depth or masks, and a listing of the others: paired with a video, or left out."""
    kinds = {video: _kind(video) for video in videos}
    by_place = defaultdict(list)
    for video in videos:
        if not kinds[video]:
            by_place[_place(video)].append(video)
    listing, frames = Listing([]), []
    for video, kind in kinds.items():
        owners = by_place.get(_place(video), []) if kind else []
        if kind and len(owners) == 1 and (owners[0], kind) not in listing.annotations:
            listing.annotations[owners[0], kind] = (root / video).absolute()
        elif kind and _kind(video if (root / video).is_dir() else str(PurePosixPath(video).parent)):
            listing.left_out[video] = f"it is named as {kind}, and belongs to no one clip"
        else:  # such as depth_of_invasion.mp4
            frames.append(video)
    return frames, listing


def _kind(video: str) -> str | None:
    """By the deepest name that tells, since all of a dataset may lie in `polyp_segmentation`."""
    parts = _parts(video)
    for depth in reversed(range(len(parts))):
        if kind := next((kind for kind, words in _KINDS.items() if words.search(parts[depth])), None):
            return kind
        if parts[depth] in CONTAINERS and not any(words.fullmatch(part) for words in _KINDS.values() for part in parts):
            break
    return None


def _place(video: str) -> tuple[str, ...]:
    """What is left of a path without the words that say what kind of picture it holds."""
    parts = _parts(video)
    for words in *_KINDS.values(), _CONTAINER:
        parts = [words.sub("", part) for part in parts]
    return tuple(word for part in parts for word in part.split())


def _parts(video: str) -> list[str]:
    path = PurePosixPath(as_text(video))
    is_file = path.suffix.lower() in (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES)
    return [names.plain(part) for part in (path.with_suffix("") if is_file else path).parts]
