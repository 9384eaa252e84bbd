"""From a folder to its clips, their classes and their patients, as far as names and tables tell."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from colofast.data.columns import settle_columns
from colofast.data.companions import pair_companions
from colofast.data.finding import (
    FOLDER_ATTRIBUTE,
    GENERATE_FILE,
    Listing,
    as_text,
    find_videos,
    from_table,
    is_frame_folder,
)
from colofast.data.labels import Clip, attributes_of, name_some, read_labels
from colofast.data.layouts import PUBLIC_TABLES, from_public_layout
from colofast.data.patients import from_folders, joined_by_parents, joined_by_paths
from colofast.data.reading import IMAGE_SUFFIXES, VIDEO_SUFFIXES, UnusableClip, clip_files, visible_entries
from colofast.data.spans import with_spans
from colofast.data.stills import with_stills
from colofast.data.survey import is_generated
from colofast.data.tables import TABLE_SUFFIXES
from colofast.options import Layout

LAYOUTS = get_args(Layout)


@dataclass(frozen=True)
class Reading:
    """The options of `open_dataset`."""

    labels: str | None = None
    layout: str = "auto"
    attributes: tuple[str, ...] = ()
    patient: str | None = None
    stills: bool = False
    fps: float | None = None

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f"unknown layout {self.layout!r}; use {' or '.join(LAYOUTS)}")


def list_stored(root: Path, reading: Reading, description: Mapping[str, Any]) -> Listing:
    """Groups and classes that colofast chose are taken as they are. Columns that someone has added since are judged."""
    table = Path(reading.labels) if reading.labels else table_in(root, ("labels.csv",))
    if table is None:
        raise ValueError(f"{root} has a dataset.json but no labels.csv; restore it")
    videos, rows = _some(root, find_videos(root)), read_labels(table)
    chosen = description.get("prepared", {}).get(
        "attributes", attributes_of(rows) if "generator" in description else None
    )
    if chosen is not None and attributes_of(rows).keys() <= set(chosen) and not reading.patient:
        listing = from_table(table, rows, videos)
        return replace(listing, clips=with_spans(listing.clips, root, table, reading.fps, True))
    return _from_table(root, table, videos, replace(reading, attributes=(*reading.attributes, *(chosen or ()))))


def list_one(root: Path, video: str, reading: Reading) -> Listing:
    """A lone video or folder of frames, whose spans a table may label."""
    if reading.labels:
        return _from_table(root, Path(reading.labels), [video], reading)
    return Listing([Clip(video, as_text(video))])


def list_recordings(root: Path, reading: Reading) -> Listing:
    table = Path(reading.labels) if reading.labels else _table_beside(root, reading.layout)
    found = [path.name for path in clip_files(root)] if is_frame_folder(root) else find_videos(root, annotations=True)
    if reading.stills:
        found = with_stills(root, found, every_folder=bool(table and _names_images(table, found)))
    videos, beside = pair_companions(root, _some(root, found))
    generated = [] if table else _generated(root, videos)
    videos = _some(root, sorted(set(videos) - set(generated)))
    if table:
        listing = _from_table(root, table, videos, reading)
    elif reading.layout == "auto" and not reading.patient and (public := from_public_layout(root, videos)):
        listing = public
    else:
        named, splits = FOLDER_ATTRIBUTE in reading.attributes, reading.layout == "auto"
        listing = Listing(joined_by_paths(from_folders(root, videos, reading.patient, named, splits), reading.patient))
    listing.left_out |= beside.left_out | dict.fromkeys(generated, "colofast generated it")
    listing.annotations = beside.annotations | listing.annotations
    return listing


def table_in(root: Path, known: Sequence[str]) -> Path | None:
    beside = {path.name.lower(): path for path in visible_entries(root)}
    return next((beside[name] for name in known if name in beside), None)


def _table_beside(root: Path, layout: str) -> Path | None:
    tables = [path for path in visible_entries(root) if path.suffix.lower() in TABLE_SUFFIXES and path.name[0] != "~"]
    own = [path for path in tables if path.stem.lower() == "labels"]
    if len(own) > 1:
        raise ValueError(f"{root} has both {own[0].name} and {own[1].name}; name the right one with --labels")
    table = own[0] if own else table_in(root, PUBLIC_TABLES if layout == "auto" else ())
    if tables and not table:
        listed = name_some([path.name for path in tables])
        warnings.warn(f"these tables are not read unless --labels names one: {listed}", stacklevel=4)
    return table


def _from_table(root: Path, table: Path, videos: Sequence[str], reading: Reading) -> Listing:
    rows = read_labels(table)
    listing = from_table(table, rows, videos)
    clips = with_spans(listing.clips, root, table, reading.fps, bool(reading.attributes))
    grouped = {row.line for row in rows if row.group != row.video}
    judged = [clip if clip.line in grouped else replace(clip, group=clip.video) for clip in clips]
    settled = settle_columns(judged, table, reading.patient, reading.attributes)
    by_table = any(clip.group != clip.video for clip in settled)
    # A clip that is its own group goes by the name that its row gives it.
    clips = [
        new if new.group != new.video else replace(new, group=old.group)
        for old, new in zip(clips, settled, strict=True)
    ]
    clips = clips if by_table or reading.patient else joined_by_parents(clips)
    return replace(listing, clips=joined_by_paths(clips, reading.patient))


def _names_images(table: Path, folders: Sequence[str]) -> bool:
    rows = read_labels(table)
    return len(rows) > len(folders) or any(Path(row.video).suffix.lower() in IMAGE_SUFFIXES for row in rows)


def _generated(root: Path, videos: Sequence[str]) -> list[str]:
    """Generated clips among real ones. A folder of nothing else is a synthetic set, and is read."""
    generated = []
    for video in videos:
        with suppress(UnusableClip):  # it is named when it is opened
            inside = any((root / folder / GENERATE_FILE).exists() for folder in Path(video).parents)
            if inside or is_generated(root / video):
                generated.append(video)
    return generated if len(generated) < len(videos) else []


def _some(root: Path, videos: list[str]) -> list[str]:
    if not videos:
        raise ValueError(
            f"{root} holds no clips; put videos ({' '.join(VIDEO_SUFFIXES)}) or folders of frames in it, "
            "in one folder per class"
        )
    return videos
