"""The groups and classes that release 0.2 gave a folder. Its runs resume on these, and its records name them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from colofast.data.finding import FOLDER_ATTRIBUTE, Listing, as_text, find_videos, from_table
from colofast.data.labels import SPLITS, Clip, read_labels
from colofast.data.layouts import PUBLIC_TABLES, from_public_layout
from colofast.data.listing import Reading, table_in

_PATIENT_COLUMN = re.compile(r"patient([ _-]?(id|no|number))?")


def list_as_before(root: Path, reading: Reading) -> Listing:
    videos, auto = find_videos(root), reading.layout == "auto"
    if table := Path(reading.labels) if reading.labels else table_in(root, ("labels.csv", *PUBLIC_TABLES * auto)):
        listing = from_table(table, read_labels(table), videos)
        return replace(listing, clips=list(map(_by_patient, listing.clips))) if auto else listing
    return (auto and from_public_layout(root, videos)) or _from_folders(videos, auto)


def _by_patient(clip: Clip) -> Clip:
    column = next(filter(_PATIENT_COLUMN.fullmatch, clip.labels), None)
    labels = {name: value for name, value in clip.labels.items() if name != column}
    return replace(clip, group=f"patient {clip.labels[column]}", labels=labels) if column else clip


def _from_folders(videos: Sequence[str], splits: bool) -> Listing:
    paths = {video: as_text(video).split("/") for video in videos}
    splits = splits and all(len(parts) > 1 and parts[0].lower() in SPLITS for parts in paths.values())
    clips = []
    for video, parts in paths.items():
        labels = {FOLDER_ATTRIBUTE: parts[splits]} if len(parts) > splits + 1 else {}
        clips.append(Clip(video, "/".join(parts[: splits + 2]), labels, SPLITS[parts[0].lower() if splits else ""]))
    return Listing(clips)
