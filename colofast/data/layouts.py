"""Recognises the public datasets as they are downloaded, by the shape of their paths."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from colofast.data.finding import FOLDER_ATTRIBUTE, Listing, as_text
from colofast.data.labels import Clip
from colofast.data.reading import clip_files, is_colour_beside_depth

logger = logging.getLogger(__name__)

PUBLIC_TABLES = ("video-annotations.csv", "hyper-kvasir-video-metadata.csv")


def from_public_layout(root: Path, videos: Sequence[str]) -> Listing | None:
    for name, read in _PUBLIC.items():
        if (listing := read(root, videos)).clips:
            logger.info("Reading %s as %s", root, name)
            used = {root.absolute() / clip.video for clip in listing.clips} | set(listing.annotations.values())
            others = [video for video in videos if root.absolute() / video not in used]
            listing.left_out |= dict.fromkeys(others, f"it is no clip of {name}")
            return listing
    return None


def _matches(pattern: str, root: Path, videos: Sequence[str]) -> dict[str, re.Match[str]]:
    """By the end of each path. The folder's own name counts, so any level of a download can be named."""
    found = (re.search(f"/{pattern}$", as_text(f"/{root.resolve().name}/{video}"), re.IGNORECASE) for video in videos)
    return {video: match for video, match in zip(videos, found, strict=True) if match}


def _hyperkvasir(root: Path, videos: Sequence[str]) -> Listing:
    found = _matches(r"(lower|upper)-gi-tract/[^/]+/([^/]+)/([^/]+)\.\w+", root, videos)
    both_tracts = len({match[1] for match in found.values()}) > 1  # `polyps` is under each
    return Listing(
        [
            Clip(video, match[3], {"finding": match[2]} | ({"tract": match[1]} if both_tracts else {}))
            for video, match in found.items()
        ]
    )


def _sun_seg(root: Path, videos: Sequence[str]) -> Listing:
    @functools.cache
    def classes_in(folder: Path) -> dict[str, str]:
        table = folder / "Classification" / "classification.txt"
        lines = table.read_text("utf-8-sig", errors="backslashreplace").splitlines() if table.is_file() else []
        rows = (line.partition("\t") for line in lines)
        return {PurePosixPath(name.strip()).stem: label.strip() for name, _, label in rows}

    listing = Listing([])
    for video, match in _matches(r"(?:(Train|Test\w+)Dataset/(?:\w+/)?)?Frame/(case\d+)(_\d+)?", root, videos).items():
        folder = root / video
        places = folder.absolute().parents[1:4]  # the table lies beside Frame, or up to two levels above
        names = [folder.name, *(path.stem for path in clip_files(folder))]
        label = next((classes_in(place)[name] for place in places for name in names if name in classes_in(place)), None)
        split = "test" if (match[1] or "").lower().startswith("test") else "train"
        listing.clips.append(Clip(video, match[2], {FOLDER_ATTRIBUTE: label} if label else {}, split))
        if (masks := folder.absolute().parents[1] / "GT" / folder.name).is_dir():
            listing.annotations[video, "masks"] = masks
    trained = {clip.group for clip in listing.clips if clip.split == "train"}
    if seen := sum(clip.split == "test" and clip.group in trained for clip in listing.clips):
        logger.info("%d of SUN-SEG's test cases show a patient of its training set, and go to training", seen)
    listing.clips = [replace(clip, split="train") if clip.group in trained else clip for clip in listing.clips]
    return listing


def _colonoscopic(root: Path, videos: Sequence[str]) -> Listing:
    found = _matches(r"([^/]+)/([^/]+)/videos/(WL|NBI)\.\w+", root, videos)
    return Listing(
        [
            Clip(video, f"{match[1]}/{match[2]}", {"disease": match[1], "modality": match[3].upper()})
            for video, match in found.items()
        ]
    )


def _surgvisdom(root: Path, videos: Sequence[str]) -> Listing:
    found = _matches(r"train(?:_\d)?/Porcine/([^/]+)/([^/]+)", root, videos)
    return Listing(
        [Clip(video, f"{match[1]}/{match[2]}", {FOLDER_ATTRIBUTE: match[1]}) for video, match in found.items()]
    )


def _depth_sequences(root: Path, videos: Sequence[str]) -> Listing:
    """Folders above SimCol3D's `Frames_*` name a colon, not a class."""
    if not all(is_colour_beside_depth(root / video) for video in videos):
        return Listing([])
    if not all("/" not in video or PurePosixPath(video).name.startswith("Frames_") for video in videos):
        return Listing([])
    return Listing([Clip(video, as_text(video)) for video in videos])


_PUBLIC: dict[str, Callable[[Path, Sequence[str]], Listing]] = {
    "HyperKvasir's labelled videos": _hyperkvasir,
    "SUN-SEG": _sun_seg,
    "the Colonoscopic dataset": _colonoscopic,
    "SurgVisdom's porcine videos": _surgvisdom,
    "C3VD or SimCol3D": _depth_sequences,
}
