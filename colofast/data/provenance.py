"""Whose video a model has learnt from, in a form that can be shared.

Each recording is stood for by a seal: an HMAC whose key is the SHA-256 of the recording's bytes. That key stays
with the recordings and the prepared folder, so no name can be read from a seal, or guessed and then confirmed by it.
"""

import hashlib
import hmac
import json
import secrets
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from colofast.data.cache import content_digest, default_cache_folder
from colofast.data.dataset import FORMAT_NAME, FORMAT_VERSION, Dataset, open_listed
from colofast.data.earlier import list_as_before
from colofast.data.labels import Clip
from colofast.data.preparing.folder import key_of, read_cut
from colofast.data.reading import UnusableClip
from colofast.data.survey import is_generated
from colofast.files import read_versioned_json, staged, write_versioned_json
from colofast.workers import map_in_threads

_NOTE_FORMAT, _NOTE_VERSION = "colofast-generator-note", 1
_SHARED_READING = ("prepared", "layout", "attributes", "stills", "holdout", "frame_interval", "crop", "clean", "screen")
_PRIVATE_READING = ("labels", "patient")


@dataclass(frozen=True)
class Learnt:
    """Two accounts of the same video. Each says whether it is whole."""

    seals: frozenset[str] = frozenset()
    all_seals: bool = False
    groups: frozenset[str] = frozenset()  # names, which never leave this machine
    all_groups: bool = False

    def __or__(self, other: "Learnt") -> "Learnt":
        seals, groups = self.seals | other.seals, self.groups | other.groups
        return Learnt(seals, self.all_seals and other.all_seals, groups, self.all_groups and other.all_groups)


NOTHING = Learnt(all_seals=True, all_groups=True)


class Seen(NamedTuple):
    groups: list[str]  # of a real dataset, those that a generator saw
    complete: bool  # whether it can have seen no other of them


def learnt_from(dataset: Dataset, clips: Sequence[Clip]) -> Learnt:
    """Training on generated clips passes on what their generator saw."""
    if "generator" in dataset.description:
        record = dataset.description["generator"].get("recordings") or {}
        return Learnt(frozenset(record.get("seals", ())), bool(record.get("complete")))
    known = True
    for video in dict.fromkeys(clip.video for clip in clips):
        with suppress(UnusableClip):
            known &= not is_generated(dataset.root / video)
    return Learnt(frozenset(_seals(dataset, clips).values()), known, frozenset(clip.group for clip in clips), known)


def generator_record(model: str, job: str, learnt: Learnt, reading: Mapping[str, Any]) -> dict[str, Any]:
    """The "generator" entry of dataset.json. `job` is a digest of the settings, and `reading` those of the run."""
    recordings = {"seals": sorted(learnt.seals), "complete": learnt.all_seals} if learnt.seals else None
    shared = {name: reading[name] for name in _SHARED_READING if name in reading}
    return {
        "model": model,
        "job": job,
        "recordings": recordings,
        "reading": shared | {"needs": [name for name in _PRIVATE_READING if reading.get(name)]},
    }


def keep_private_note(record: Mapping[str, Any], learnt: Learnt, reading: Mapping[str, Any]) -> None:
    """Keeps beside the latent cache what `evaluate` can use and a shared dataset must not hold. It is never needed."""
    salt = secrets.token_hex(16)
    groups = {
        "salt": salt,
        "scrypt": sorted(_hash(group, salt) for group in learnt.groups),
        "complete": learnt.all_groups,
    }
    fields = {"training_groups": groups, **{name: reading.get(name) for name in _PRIVATE_READING}}
    with suppress(OSError):
        (path := _note_path(record)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with staged(path, overwrite=True) as temporary:
            write_versioned_json(temporary, _NOTE_FORMAT, _NOTE_VERSION, fields)


def recorded_reading(synthetic: Dataset) -> dict[str, Any]:
    """How the generator's run read its data, as far as that is known here."""
    record = _full_record(synthetic.root)
    return dict(record.get("reading") or {}) | {name: record[name] for name in _PRIVATE_READING if record.get(name)}


def groups_seen_by_generator(folder: str | Path, real: Dataset) -> Seen:
    """Finds the patients that the generator of a synthetic dataset was trained or conditioned on.

    Args:
        folder: The synthetic dataset.
        real: The real clips, from `open_dataset`.

    Returns:
        The `groups` of `real` that it saw, and whether that list is known to be `complete`.
    """
    record, seen, complete = _full_record(Path(folder)), set(), False
    try:
        if recordings := record.get("recordings"):
            recorded, own = set(recordings["seals"]), _seals(real, real.clips)
            seen = {clip.group for clip in real.clips if own.get(clip.video) in recorded}
            # A recording that is not here could be another of a patient who is.
            complete = recordings["complete"] and recorded <= set(own.values())
        if (named := record.get("training_groups")) and named["scrypt"]:
            hashes, groups = set(named["scrypt"]), _groups_by_name(real)
            seen |= {group for name in groups if _hash(name, named["salt"]) in hashes for group in groups[name]}
            # A record that holds none of them may only spell the same patients differently.
            complete |= bool(seen) and named["complete"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"the record of the generator in {Path(folder, 'dataset.json')} is damaged: {error}"
        ) from error
    return Seen(sorted(seen), complete)


def _seals(dataset: Dataset, clips: Iterable[Clip]) -> dict[str, str]:
    """By video. A prepared clip has the seal of its recording, so raw and prepared data know each other."""

    def seal(video: str) -> str | None:
        try:
            content = read_cut(dataset.root, key_of(video)).content if "prepared" in dataset.description else None
        except (ValueError, TypeError):
            content = None
        with suppress(UnusableClip):
            key = (content or content_digest(dataset.root / video)).encode()
            return hmac.new(key, b"colofast: a generator saw this recording", "sha256").hexdigest()[:32]
        return None

    videos = list(dict.fromkeys(clip.video for clip in clips))
    return {video: found for video, found in zip(videos, map_in_threads(seal, videos), strict=True) if found}


def _groups_by_name(real: Dataset) -> dict[str, set[str]]:
    """Under their own names, and under those that release 0.2 gave them."""
    groups = {clip.group: {clip.group} for clip in real.clips}
    now = {clip.video: clip.group for clip in real.clips}
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        before = open_listed(real.opened or real.root, replace(real.reading, attributes=()), list_as_before)
        for clip in (clip for clip in before.clips if clip.video in now):
            groups.setdefault(clip.group, set()).add(now[clip.video])
    return groups


def _full_record(folder: Path) -> dict[str, Any]:
    path = folder / "dataset.json"
    record = (read_versioned_json(path, FORMAT_NAME, FORMAT_VERSION) if path.exists() else {}).get("generator") or {}
    if not isinstance(record, dict):
        raise ValueError(f"the record of the generator in {path} is damaged")
    with suppress(ValueError):
        return record | read_versioned_json(_note_path(record), _NOTE_FORMAT, _NOTE_VERSION)
    return record


def _note_path(record: Mapping[str, Any]) -> Path:
    name = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
    return default_cache_folder().with_name("generators") / f"{name}.json"


def _hash(group: str, salt: str) -> str:
    name = unicodedata.normalize("NFC", group).casefold().encode()  # label tables ignore case too
    return hashlib.scrypt(name, salt=bytes.fromhex(salt), n=2**12, r=8, p=1, dklen=16).hex()
