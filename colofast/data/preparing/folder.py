"""The folder that `prepare` writes, and what lets a stopped run continue.

    prepare.json        the settings, what the last finished run wrote, and every split that was ever made
    .cut/<key>.json     one for each recording that is done
    dataset.json        written last: without it the folder is unfinished

A clip's name holds its recording's key, so new work never replaces a clip that the present labels.csv names.
"""

import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from colofast.data.cache import content_digest
from colofast.data.dataset import FORMAT_NAME, FORMAT_VERSION
from colofast.data.finding import ANNOTATION_KINDS, PREPARE_FILE, as_text
from colofast.data.labels import Clip, name_some, read_labels, write_labels
from colofast.data.preparing.cutting import Cut, cut_key
from colofast.data.preparing.splits import marks
from colofast.data.preparing.summary import SOURCES_FILE, span_text
from colofast.data.reading import visible_entries
from colofast.data.screening import Dropped
from colofast.data.tables import read_table
from colofast.files import read_versioned_json, staged, write_versioned_json
from colofast.outputs import check_writable

_JOB_FORMAT, _CUT_FORMAT, _VERSION = "colofast-prepare", "colofast-cut", 2
_OWN_NAME = re.compile(r"([0-9a-f]{16})(-\d{4,}(\.mp4|\.npy)?|\.json)")


def read_cut(folder: Path, key: str) -> Cut:
    fields = read_versioned_json(folder / ".cut" / f"{key}.json", _CUT_FORMAT, _VERSION)
    fields.pop("warnings", None)  # version 1's
    fields["dropped"] = [Dropped(*each) for each in fields.get("dropped", ())]
    return Cut(**fields)


def key_of(video: str) -> str:
    return Path(video).name.split("-")[0]


class PreparedFolder:
    """Checks at once that nothing would be lost unasked, but writes nothing before `begin`."""

    def __init__(self, path: Path, settings: Mapping[str, Any], sources: Sequence[str], overwrite: bool) -> None:
        check_writable(path)
        self.path, self._settings = path, dict(settings)
        self._in_use: set[str] = set()  # keys of records that stand for clips of another key
        self._is_new = not (path / PREPARE_FILE).exists()
        if self._is_new:
            if path.exists() and visible_entries(path):
                raise ValueError(f"{path} holds files that `prepare` did not write; name a new folder")
        elif not overwrite:
            self._check_continuable(self._record(), sources)

    def earlier_splits(self) -> dict[str, str]:
        """By `marks`. None where other shares are asked for, which takes --overwrite."""
        try:
            record = self._record()
            if any(record["settings"].get(name) != self._settings[name] for name in ("val", "test")):
                return {}
            if "splits" in record:
                return record["splits"]
            rows = {clip.video: clip for clip in read_labels(self.path / "labels.csv")}  # version 1 has only its tables
            return {
                mark: clip.split
                for row in read_table(self.path / SOURCES_FILE)
                if (clip := rows.get(row["video"]))
                for mark in marks(replace(clip, video=row["source"]), None)
            }
        except (ValueError, FileNotFoundError, KeyError):
            return {}

    def begin(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self._is_new:
            self._write_json(PREPARE_FILE, _JOB_FORMAT, {"settings": self._settings})
        for name in "clips", ".cut":
            (self.path / name).mkdir(exist_ok=True)

    def abandon(self) -> None:
        """Takes back a first run that gave no clip."""
        if self._is_new:
            for name in "clips", ".cut", *ANNOTATION_KINDS:
                shutil.rmtree(self.path / name, ignore_errors=True)
            (self.path / PREPARE_FILE).unlink()

    def finished_cut(self, key: str) -> Cut | None:
        try:
            cut = read_cut(self.path, key)
            self._in_use |= {key} - {cut.key}
            return cut if all((self.path / video).stat().st_size for video in cut.videos) else None
        except (ValueError, TypeError, FileNotFoundError):
            return None

    def earlier_cuts(self, sources: Collection[Clip]) -> dict[str, Cut]:
        """What the last finished run made of those recordings or spans, by name, if it had the same settings."""
        try:
            if not sources or {"screen": self._settings["screen"]} | self._record()["settings"] != self._settings:
                return {}
            keys = {
                (row["source"], row.get("span", "")): key_of(row["video"])
                for row in read_table(self.path / SOURCES_FILE)
            }
        except (ValueError, FileNotFoundError, KeyError):
            return {}
        own = {source.name: keys.get((as_text(source.video), span_text(source))) for source in sources}
        return {name: cut for name, key in own.items() if key and (cut := self.finished_cut(key))}

    def keep_cut(self, key: str, cut: Cut) -> None:
        self._write_json(f".cut/{key}.json", _CUT_FORMAT, asdict(cut))
        self._in_use |= {key} - {cut.key}

    def finish(
        self,
        rows: Sequence[Clip],
        description: Mapping[str, Any],
        keys: Collection[str],
        sources: Sequence[str],
        splits: Mapping[str, str],
    ) -> None:
        """Writes the table, and deletes the clips of changed recordings and of other settings."""
        (self.path / "dataset.json").unlink(missing_ok=True)
        with staged(self.path / "labels.csv", overwrite=True) as temporary:
            write_labels(rows, temporary)
        for name in "clips", ".cut", *ANNOTATION_KINDS:
            for path in list((self.path / name).glob("*")):
                if (
                    (match := _OWN_NAME.fullmatch(path.name))
                    and match[1] not in keys
                    and not (name == ".cut" and match[1] in self._in_use)
                ):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        labels = content_digest(self.path / "labels.csv")
        record = {"settings": self._settings, "labels": labels, "sources": sorted(map(cut_key, sources))}
        self._write_json(PREPARE_FILE, _JOB_FORMAT, record | {"splits": dict(sorted(splits.items()))})
        self._write_json("dataset.json", FORMAT_NAME, description, FORMAT_VERSION)

    def _check_continuable(self, record: Mapping[str, Any], sources: Sequence[str]) -> None:
        advice = "name another folder, or add --overwrite"
        before = {"screen": self._settings["screen"]} | record.get("settings", {})  # version 1 did not screen
        if changed := [f"{name} {before.get(name)}" for name, now in self._settings.items() if before.get(name) != now]:
            raise ValueError(f"{self.path} was prepared with {name_some(changed)}; {advice}")
        if gone := set(record.get("sources", [])) - set(map(cut_key, sources)):
            raise ValueError(f"{self.path} holds clips of {len(gone)} videos that are not among these; {advice}")
        table = self.path / "labels.csv"
        if (self.path / "dataset.json").exists() and table.exists() and content_digest(table) != record.get("labels"):
            raise ValueError(f"{table} has been edited, and would be replaced; {advice}")

    def _record(self) -> dict[str, Any]:
        return read_versioned_json(self.path / PREPARE_FILE, _JOB_FORMAT, _VERSION)

    def _write_json(self, name: str, kind: str, fields: Mapping[str, Any], version: int = _VERSION) -> None:
        with staged(self.path / name, overwrite=True) as temporary:
            write_versioned_json(temporary, kind, version, fields)
