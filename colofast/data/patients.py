"""Joins groups that are one patient, by the folders that their recordings lie in or by a shared recording."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from colofast.data import names
from colofast.data.columns import FOLDER_PATIENT, NO_PATIENT
from colofast.data.finding import CONTAINERS, FOLDER_ATTRIBUTE, as_text, meaningful_parts
from colofast.data.labels import SPLITS, Clip, name_some
from colofast.data.reading import IMAGE_SUFFIXES, VIDEO_SUFFIXES

# A folder of frames with such a name is one recording, numbered as a file would be.
_BARE_NAME = re.compile(r"(?:(?:[a-oq-z]|seq|sequence|clip|vid|video|frames|rec|recording|part|take|\d{1,4})\b ?)+")
_COLLECTION = re.compile(r"(19|20)\d\d|(site|cent(er|re)|hospital|batch) ?\w{1,3}")  # of many patients


def joined(clips: Sequence[Clip], links: Iterable[tuple[str, Hashable]]) -> list[Clip]:
    """`links` pairs groups with keys. Groups that share a key become one, under the first of their names."""
    parents: dict[str, str] = {}
    holders: dict[Hashable, str] = {}

    def root(group: str) -> str:
        while (parent := parents.get(group, group)) != group:
            parents[group] = parents.get(parent, parent)
            group = parents[group]
        return group

    for group, key in links:
        first, second = sorted((root(group), root(holders.setdefault(key, group))))
        parents[second] = first
    return [replace(clip, group=root(clip.group)) for clip in clips]


def from_folders(root: Path, videos: Sequence[str], patient: str | None, named: bool, splits: bool) -> list[Clip]:
    """`[<split>/]<class>/[<patient>/...]<clip>`. `named` says that the user has called the first folders classes."""
    paths = {video: meaningful_parts(as_text(video)) for video in videos}
    splits = splits and all(len(parts) > 1 and parts[0].lower() in SPLITS for parts in paths.values())
    inner = {video: parts[splits:] for video, parts in paths.items()}
    loose = [video for video, parts in inner.items() if len(parts) == 1]
    tops = {parts[0] for parts in inner.values() if len(parts) > 1}
    named |= patient == NO_PATIENT
    are_patients = patient == FOLDER_PATIENT or (not named and bool(tops) and all(map(names.patient_in, tops)))
    if patient not in (None, NO_PATIENT, FOLDER_PATIENT):
        raise ValueError(f"{root} has no label table with a column {patient!r}; use --patient folder or none")
    if tops and loose and not are_patients:
        raise ValueError(f"{root} has class folders, but these clips are in none: {name_some(loose)}; move them")
    recordings = len({tuple(parts[:2]) for parts in inner.values()})
    if not (are_patients or named) and (names.may_be_people(tops, recordings) or _are_records(tops, recordings)):
        raise ValueError(
            f"cannot tell whether the {len(tops)} folders in {root} are people or classes; "
            f"add --patient folder if each is a patient, or --attributes {FOLDER_ATTRIBUTE} if each is a class"
        )

    clips, links = [], []
    seconds = {parts[1] for parts in inner.values() if len(parts) > 2}
    are_people = len(seconds) > 2 and not names.are_clinical(seconds)  # even one who is called Colon
    for video, parts in inner.items():
        is_class = len(parts) > 1 and (named or not are_patients)
        own = 0 if are_patients or len(parts) == 1 else 1  # the place of the name that stands for the patient
        while own and own + 2 < len(parts) and _COLLECTION.fullmatch(names.plain(parts[own])):
            own += 1
        group = "/".join(paths[video][: splits + own + 1])
        split = SPLITS[paths[video][0].lower()] if splits else "train"
        clips.append(Clip(video, group, {FOLDER_ATTRIBUTE: parts[0]} if is_class else {}, split))
        if patient != NO_PATIENT and (
            (are_people and own + 1 < len(parts)) or _names_someone(parts[own], own == len(parts) - 1)
        ):
            links.append((group, names.plain(parts[own])))
    return joined(clips, links)


def joined_by_parents(clips: Sequence[Clip]) -> list[Clip]:
    """For a table that names no patient: the folders that the clips lie in, if those look like people."""
    paths = {clip.group: meaningful_parts(as_text(clip.video))[:-1] for clip in clips}
    for level in range(max(map(len, paths.values()))):
        own = {group: parts[level] for group, parts in paths.items() if level < len(parts)}
        folders = set(own.values())
        if (
            names.are_full_names(folders)
            or names.may_be_people(folders, len(clips))
            or _are_records(folders, len(clips))
        ):
            return joined(clips, ((group, names.plain(folder)) for group, folder in own.items()))
    return list(clips)


def joined_by_paths(clips: Sequence[Clip], patient: str | None) -> list[Clip]:
    """Paths that say `patient07` or `MRN4000` are one patient's, wherever they lie."""

    owners = {clip.video: names.owner_of_file(PurePosixPath(as_text(clip.video)).name) for clip in clips}
    has_owners = len({*owners.values()} - {None}) > 2  # or it is a recorder's own prefix

    def links() -> Iterator[tuple[str, Hashable]]:
        for clip in clips:
            parts = meaningful_parts(as_text(clip.video))
            if found := next(filter(None, map(names.patient_in, parts)), None):
                yield clip.group, found
            if patient == FOLDER_PATIENT and len(parts := parts[parts[0].lower() in SPLITS :]) > 1:
                yield clip.group, ("folder", names.plain(parts[0]))
            if has_owners and owners[clip.video]:
                yield clip.group, ("file", owners[clip.video])
            yield clip.group, ("video", clip.video)

    return joined(clips, ((clip.group, clip.video) for clip in clips) if patient == NO_PATIENT else links())


def _are_records(tops: set[str], recordings: int) -> bool:
    return (len(tops) > 4 or recordings <= 4 * len(tops)) and (names.are_records(tops) or names.are_dates(tops))


def _names_someone(name: str, is_last: bool) -> bool:
    """A folder does, unless it is a word of endoscopy or a recording's own bare name. A file needs a full name."""
    if is_last and (path := PurePosixPath(name)).suffix.lower() in (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES):
        return names.are_full_names([path.stem])
    if name.casefold() in CONTAINERS:
        return False
    return not names.is_clinical(name) and not (is_last and _BARE_NAME.fullmatch(names.plain(name)))
