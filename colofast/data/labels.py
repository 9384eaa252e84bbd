"""Reads and writes `labels.csv`: `video`, optional `group` and `split`, and one column per attribute."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from colofast.data.reading import natural_key
from colofast.data.tables import read_rows, write_table

RESERVED_COLUMNS = ("video", "group", "split")
SPLIT_NAMES = ("train", "val", "test")  # the nearest to training first
SPLITS = {
    "": "train",
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_SUM = re.compile(r"(grand |sub)?(totals?|sum|count|average|mean|gesamt|summe)\b[\w :]*", re.IGNORECASE)


class Span(NamedTuple):
    """Part of a recording, without its end: in seconds of a video, and in frames of a folder."""

    start: float
    end: float
    text: str = ""  # as its table gives it


@dataclass(frozen=True)
class Clip:
    """One row of a label table."""

    video: str  # a video file, frame folder or still, relative to the dataset, with forward slashes
    group: str  # the patient or source video; a group is never divided between training and held-out clips
    labels: Mapping[str, str] = field(default_factory=dict)  # attribute -> value; an unknown value is left out
    split: str = "train"  # or "val", "test"
    span: Span | None = None
    line: int = field(default=0, compare=False, repr=False)  # in its table

    @property
    def name(self) -> str:
        """Unlike `video`, it tells a recording's spans apart."""
        return f"{self.video} ({self.span.text})" if self.span else self.video


def name_some(names: Sequence[str], limit: int = 5) -> str:
    """A list that is short enough for a one-line message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def attributes_of(clips: Iterable[Clip]) -> dict[str, tuple[str, ...]]:
    """Each attribute with its values. Both are sorted, so the order of a table's rows and columns does not matter."""
    values = defaultdict(set)
    for clip in clips:
        for name, value in clip.labels.items():
            values[name].add(value)
    return {name: tuple(sorted(values[name], key=natural_key)) for name in sorted(values)}


def read_labels(path: str | Path) -> list[Clip]:
    """Reads a CSV file or a workbook, with any usual delimiter, padding, title rows or empty rows and columns.

    Every other column is returned as a label. `open_dataset` then sets apart those that identify people.
    """
    path = Path(path)
    rows = read_rows(path)
    while rows and _SUM.fullmatch(rows[-1][1].get("video") or next(iter(rows[-1][1].values()))):
        rows.pop()
    if not rows:
        raise ValueError(f"{path} has a header but no rows; add one row per clip")
    _unify_spelling([row for _, row in rows])
    clips = []
    for line, row in rows:
        video, group, split = (row.pop(column, "") for column in RESERVED_COLUMNS)
        if not video:
            raise ValueError(f"{path}, line {line}: the video column is empty; name a clip or delete the row")
        if split.casefold() not in SPLITS:
            raise ValueError(f"{path}, line {line}: the split is {split!r}; use train, val or test")
        video = video.replace("\\", "/").removeprefix("./").rstrip("/")
        clips.append(Clip(video, group or video, row, SPLITS[split.casefold()], line=line))
    return clips


def write_labels(clips: Sequence[Clip], path: Path) -> None:
    attributes = list(dict.fromkeys(name for clip in clips for name in clip.labels))
    if taken := [name for name in attributes if name.casefold() in RESERVED_COLUMNS]:
        raise ValueError(f"an attribute cannot be called {taken[0]!r}; {', '.join(RESERVED_COLUMNS)} are taken")
    rows = [[*RESERVED_COLUMNS, *attributes]]
    rows += [
        [clip.video, clip.group, clip.split, *(clip.labels.get(name, "") for name in attributes)] for clip in clips
    ]
    write_table(rows, path)


def _unify_spelling(rows: Sequence[dict[str, str]]) -> None:
    """Keeps a typing habit from making a new class or group: `2.0` is `2`, and `Polyp` takes the commonest case."""
    cells = [(row, column) for row in rows for column in row if column != "video"]
    for row, column in cells:
        row[column] = re.sub(r"^(\d+)\.0+$", r"\1", " ".join(row[column].split()))
    counts = Counter((column, row[column]) for row, column in cells)
    commonest = {(column, cell.casefold()): cell for column, cell in sorted(counts, key=lambda key: (counts[key], key))}
    for row, column in cells:
        row[column] = commonest[column, row[column].casefold()]
