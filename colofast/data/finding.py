"""Finds the clips under a folder, and matches a table's rows to them."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from colofast.data.labels import SPLITS, Clip, name_some
from colofast.data.names import is_clinical
from colofast.data.reading import VIDEO_SUFFIXES, clip_files, visible_entries

FOLDER_ATTRIBUTE = "label"  # the attribute whose values are the class folders' names
ANNOTATION_KINDS = ("depth", "masks")
CONTAINERS = (
    "images",
    "image",
    "imgs",
    "img",
    "jpegimages",
    "frames",
    "frame",
    "videos",
    "video",
    "clips",
    "rgb",
    "original",
)
PREPARE_FILE = "prepare.json"  # marks a folder that `prepare` writes in
GENERATE_FILE = "generate.json"  # and one that `generate` writes a dataset in


@dataclass
class Listing:
    clips: list[Clip]
    left_out: dict[str, str] = field(default_factory=dict)  # name -> why
    annotations: dict[tuple[str, str], Path] = field(default_factory=dict)  # by video and kind, in a layout's own place


def find_videos(root: Path, annotations: bool = False) -> list[str]:
    """Videos and folders of frames, relative to `root`. With `annotations`, also those under `depth` and `masks`."""
    return [path.relative_to(root).as_posix() for path in _find_clips(root, frozenset(), annotations)]


def is_frame_folder(folder: Path) -> bool:
    """Images with no clip beside them. Beside a clip, an image is a thumbnail or a figure."""
    return bool(clip_files(folder)) and not any(_find_clips(folder, frozenset()))


def as_text(name: str) -> str:
    """A file's name as someone would type it. Bytes that are not UTF-8, as old archives leave, are spelled out."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def meaningful_parts(video: str) -> list[str]:
    """A path's names, less those of folders such as `images` that are neither a class nor a patient."""
    parts = video.split("/")
    kept = [part for parent, part in itertools.pairwise(["", *parts]) if not _is_container(part, parent)]
    # In `polyp/images` and `test/images` it is the clip itself.
    is_the_clip = not kept or (parts[-1] != kept[-1] and (kept[-1].lower() in SPLITS or is_clinical(kept[-1])))
    return kept + parts[-1:] * is_the_clip


def _is_container(name: str, parent: str) -> bool:
    """Such as `images`, or PolypGen's `images_seq1` in `seq1`."""
    return name.casefold().removesuffix(f"_{parent.casefold()}") in CONTAINERS


def from_table(table: Path, rows: Sequence[Clip], videos: Sequence[str]) -> Listing:
    """Matches rows to clips by path, or by bare name where that is unique, with or without the suffix."""
    by_path, by_short_name, by_number = defaultdict(list), defaultdict(list), defaultdict(list)
    for video in videos:
        path = PurePosixPath(as_text(video))
        by_path[str(path)].append(video)
        for name in {str(path), str(path.with_suffix("")), path.name, path.stem}:
            by_short_name[name.casefold()].append(video)
        if number := _as_number(path.stem):
            by_number[number].append(video)

    listing = Listing([])
    for row in rows:
        matches = by_path[row.video] or by_short_name[row.video.casefold()]
        if not matches and (matches := by_number[_as_number(row.video)]) and row.group == row.video:
            row = replace(row, group=PurePosixPath(matches[0]).stem)
        if len(matches) > 1:
            raise ValueError(f"{table}: {row.video!r} could be any of {name_some(matches)}; give its whole path")
        if matches:
            listing.clips.append(replace(row, video=matches[0]))
        else:
            listing.left_out[row.video] = f"it has a row in {table.name}, but no video"
    if not listing.clips:
        raise ValueError(f"{table} names only clips that are not in its folder: {name_some(list(listing.left_out))}")
    listed = {clip.video for clip in listing.clips}
    listing.left_out |= {video: f"it has no row in {table.name}" for video in videos if video not in listed}
    return listing


def _as_number(name: str) -> str:
    """A spreadsheet saves the name `0012` as `12` or `12.0`. Empty for a name that is no number."""
    match = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", name)
    return match[1] if match else ""


def _find_clips(folder: Path, ancestors: frozenset[Path], annotations: bool = False) -> Iterator[Path]:
    if folder.resolve() in ancestors:  # a link back up the tree
        return
    entries = visible_entries(folder)
    subfolders = {path: None for path in entries if path.is_dir()}
    yield from (path for path in entries if path.suffix.lower() in VIDEO_SUFFIXES and path not in subfolders)
    for subfolder in subfolders:
        if (subfolder.name.lower() in ANNOTATION_KINDS and not annotations) or (subfolder / PREPARE_FILE).exists():
            continue
        inner = list(_find_clips(subfolder, ancestors | {folder.resolve()}, annotations))
        yield from inner
        only_annotations = all(path.relative_to(subfolder).parts[0].lower() in ANNOTATION_KINDS for path in inner)
        if only_annotations and clip_files(subfolder):
            yield subfolder
