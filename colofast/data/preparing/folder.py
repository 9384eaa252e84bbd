"""The folder that `prepare` writes, and what lets a stopped run continue.

    prepare.json        the settings, and what the last finished run wrote
    .cut/<key>.json     one for each recording that is done
    dataset.json        written last: without it the folder is unfinished

A clip's name holds its recording's key, so new work never replaces a clip that the present labels.csv names.
"""

import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from colofast.data.cache import content_digest
from colofast.data.dataset import FORMAT_NAME, FORMAT_VERSION
from colofast.data.finding import ANNOTATION_KINDS, PREPARE_FILE
from colofast.data.labels import Clip, name_some, write_labels
from colofast.data.preparing.cutting import Cut, cut_key
from colofast.data.reading import visible_entries
from colofast.data.writing import check_writable
from colofast.files import read_versioned_json, staged, write_versioned_json

_JOB_FORMAT, _CUT_FORMAT, _VERSION = "colofast-prepare", "colofast-cut", 1
_OWN_NAME = re.compile(r"([0-9a-f]{16})(-\d{4,}(\.mp4|\.npy)?|\.json)")


class PreparedFolder:
    """Checks at once that nothing would be lost unasked, but writes nothing before `begin`."""

    def __init__(self, path: Path, settings: Mapping[str, Any], sources: Sequence[str], overwrite: bool) -> None:
        check_writable(path)
        self.path, self._settings = path, dict(settings)
        self._is_new, self._existed = not (path / PREPARE_FILE).exists(), path.exists()
        if self._is_new:
            if self._existed and visible_entries(path):
                raise ValueError(f"{path} holds files that `prepare` did not write; name a new folder")
        elif not overwrite:
            self._check_continuable(read_versioned_json(path / PREPARE_FILE, _JOB_FORMAT, _VERSION), sources)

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
            if not self._existed:
                self.path.rmdir()

    def finished_cut(self, key: str) -> Cut | None:
        try:
            cut = Cut(**read_versioned_json(self.path / ".cut" / f"{key}.json", _CUT_FORMAT, _VERSION))
            return cut if all((self.path / video).stat().st_size for video in cut.videos) else None
        except (ValueError, TypeError, FileNotFoundError):
            return None

    def keep_cut(self, cut: Cut) -> None:
        self._write_json(f".cut/{cut.key}.json", _CUT_FORMAT, asdict(cut))

    def finish(
        self, rows: Sequence[Clip], description: Mapping[str, Any], keys: Collection[str], sources: Sequence[str]
    ) -> None:
        """Writes the table, and deletes the clips of damaged recordings and of other settings."""
        (self.path / "dataset.json").unlink(missing_ok=True)
        with staged(self.path / "labels.csv", overwrite=True) as temporary:
            write_labels(rows, temporary)
        for name in "clips", ".cut", *ANNOTATION_KINDS:
            for path in list((self.path / name).glob("*")):
                if (match := _OWN_NAME.fullmatch(path.name)) and match[1] not in keys:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        labels = content_digest(self.path / "labels.csv")
        record = {"settings": self._settings, "labels": labels, "sources": sorted(map(cut_key, sources))}
        self._write_json(PREPARE_FILE, _JOB_FORMAT, record)
        self._write_json("dataset.json", FORMAT_NAME, description, FORMAT_VERSION)

    def _check_continuable(self, record: Mapping[str, Any], sources: Sequence[str]) -> None:
        advice = "name another folder, or add --overwrite"
        before = record.get("settings", {})
        if changed := [f"{name} {before.get(name)}" for name, now in self._settings.items() if before.get(name) != now]:
            raise ValueError(f"{self.path} was prepared with {name_some(changed)}; {advice}")
        if gone := set(record.get("sources", [])) - set(map(cut_key, sources)):
            raise ValueError(f"{self.path} holds clips of {len(gone)} videos that are not among these; {advice}")
        table = self.path / "labels.csv"
        if (self.path / "dataset.json").exists() and table.exists() and content_digest(table) != record.get("labels"):
            raise ValueError(f"{table} has been edited, and would be replaced; {advice}")

    def _write_json(self, name: str, kind: str, fields: Mapping[str, Any], version: int = _VERSION) -> None:
        with staged(self.path / name, overwrite=True) as temporary:
            write_versioned_json(temporary, kind, version, fields)
