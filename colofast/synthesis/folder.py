"""The folder of a synthetic dataset, and what lets a stopped run continue.

generate.json    what the clips depend on, and which were flagged as copies; written first
clips/000001.mp4 each is renamed into place, so one that has such a name is whole
manifest.csv, labels.csv
dataset.json     written last: without it the folder is unfinished
"""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from colofast.data.dataset import FORMAT_NAME, FORMAT_VERSION
from colofast.data.finding import GENERATE_FILE
from colofast.data.labels import Clip, name_some, write_labels
from colofast.data.reading import visible_entries
from colofast.data.tables import write_table
from colofast.data.writing import SYNTHETIC_NOTICE, WRITERS, write_mp4_quickly
from colofast.files import read_versioned_json, staged, write_versioned_json
from colofast.outputs import check_writable

_JOB_FORMAT, _JOB_VERSION = "colofast-generate", 2
_TABLES = ("dataset.json", "labels.csv", "manifest.csv")
_OWN_CLIP = re.compile(r"\d{6,}(\.mp4)?")


class SyntheticFolder:
    """Checks at once that nothing would be lost unasked, but writes nothing before `begin`."""

    def __init__(self, path: str | Path, overwrite: bool = False) -> None:
        self.path = Path(path)
        if self.path.suffix.lower() in filter(None, WRITERS):
            raise ValueError(f"a dataset is a folder, and {path} is named as a file; leave off the suffix")
        check_writable(self.path)
        is_ours = (self.path / GENERATE_FILE).exists()
        if not is_ours and self.path.exists() and visible_entries(self.path):
            raise ValueError(f"{path} holds files that `generate` did not write as a dataset; name a new folder")
        self.earlier: dict[str, Any] = {}  # the job that is being continued
        if is_ours and not overwrite:
            self.earlier = read_versioned_json(self.path / GENERATE_FILE, _JOB_FORMAT, _JOB_VERSION)
        self.attempts = {int(index): count for index, count in self.earlier.pop("flagged", {}).items()}

    def check_same(self, job: Mapping[str, Any]) -> None:
        changed = [name for name in {**self.earlier, **job} if self.earlier.get(name) != job.get(name)]
        if self.earlier and changed:
            raise ValueError(
                f"{self.path} was begun with other settings ({name_some(changed)}), which its {GENERATE_FILE} records; "
                "give the same, name another folder, or add --overwrite"
            )

    def has(self, video: str) -> bool:
        path = self.path / video
        return bool(self.earlier) and (path.is_dir() or (path.exists() and path.stat().st_size > 0))

    def begin(self, job: Mapping[str, Any]) -> None:
        """Clears what a killed run left half written, and for a new job any older one's files."""
        clips = self.path / "clips"
        unwanted = [*self.path.glob(".partial-*"), *clips.glob(".partial-*")]
        if not self.earlier:
            unwanted += [self.path / name for name in _TABLES]
            unwanted += [path for path in clips.glob("*") if _OWN_CLIP.fullmatch(path.name)]
        for path in unwanted:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self._write_job(job, self.attempts)

    def discard(self, videos: Iterable[str], job: Mapping[str, Any], attempts: Mapping[int, int]) -> None:
        """In this order, a kill between the two only has the same clips made and flagged again."""
        for path in (self.path / video for video in videos):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._write_job(job, attempts)

    def _write_job(self, job: Mapping[str, Any], attempts: Mapping[int, int]) -> None:
        with staged(self.path / GENERATE_FILE, overwrite=True) as temporary:
            write_versioned_json(
                temporary, _JOB_FORMAT, _JOB_VERSION, {**job, "flagged": dict(sorted(attempts.items()))}
            )

    def write_clip(self, video: str, frames: np.ndarray, fps: float, details: str) -> None:
        """Compressed as `prepare` does it, or a classifier could tell real from synthetic by that alone."""
        with staged(self.path / video, overwrite=True) as temporary:
            write = write_mp4_quickly if temporary.suffix else WRITERS[""]
            write(frames, temporary, fps, f"{SYNTHETIC_NOTICE} {details}")

    @property
    def is_finished(self) -> bool:
        return (self.path / "dataset.json").exists()

    def finish(self, rows: Sequence[Clip], manifest: Iterable[Sequence[str]], description: Mapping[str, Any]) -> None:
        with staged(self.path / "manifest.csv", overwrite=True) as temporary:
            write_table(manifest, temporary)
        with staged(self.path / "labels.csv", overwrite=True) as temporary:
            write_labels(rows, temporary)
        with staged(self.path / "dataset.json", overwrite=True) as temporary:
            write_versioned_json(temporary, FORMAT_NAME, FORMAT_VERSION, description)
