"""Reads and writes `labels.csv`: `video`, optional `group` and `split`, and one column per attribute."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

RESERVED_COLUMNS = ("video", "group", "split")
SPLITS = {
    "": "train",
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}
# HyperKvasir's two tables. The second describes each file too, which is nothing to condition on.
# These are compared without spaces, hyphens and underscores.
_VIDEO_COLUMNS = ("video", "videoid", "filename")
_FILE_COLUMNS = ("width", "height", "numberofframes", "fps", "length", "kilobytes")
_DELIMITERS = ",;\t|"
# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@]")


@dataclass(frozen=True)
class Clip:
    """One row of a label table."""

    video: str  # a video file or frame folder, relative to the dataset, with forward slashes
    group: str  # the patient or source video; a group is never divided between training and held-out clips
    labels: Mapping[str, str] = field(default_factory=dict)  # attribute -> value; an unknown value is left out
    split: str = "train"  # or "val", "test"


def name_some(names: Sequence[str], limit: int = 5) -> str:
    """A list that is short enough for a one-line message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def read_labels(path: str | Path) -> list[Clip]:
    """Reads a table with any usual delimiter, line ending, padding, title rows or empty rows and columns."""
    path = Path(path)
    rows = list(_read_rows(path))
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
        clips.append(Clip(video, group or video, row, SPLITS[split.casefold()]))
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


def write_table(rows: Iterable[Sequence[str]], path: Path) -> None:
    """A CSV file whose cells stay text in a spreadsheet."""
    # Excel needs the mark to see UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows([f"'{cell}" if _FORMULA.match(cell) else cell for cell in row] for row in rows)


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's line number and its filled cells by column name."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text; save the table as 'CSV UTF-8'") from error
    lines = io.StringIO(text).readlines()
    header_line, delimiter, header = _find_header(lines, path)
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(f"{path}, line {header_line}: two columns are called {repeated[0]!r}; rename or delete one")
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            line, cells = header_line + reader.line_num, [_clean(cell) for cell in raw_cells]
            if any("\n" in cell and delimiter in cell for cell in raw_cells):
                raise csv.Error("a quotation mark on an earlier line is never closed")
            if any(cells[len(header) :]):
                raise csv.Error(f"there are more cells than columns; put quotes round a value that holds {delimiter!r}")
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}
            if row and _bare(row.get("video", "")) not in _VIDEO_COLUMNS:  # joined tables repeat the header
                yield line, row
    except csv.Error as error:
        raise ValueError(f"{path}, line {header_line + reader.line_num}: {error}") from error


def _find_header(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """The first line with a cell `video`: its number, the delimiter that shows that cell, and the column names."""
    for number, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            names = [_clean(cell).lower() for cell in cells]
            if column := next((name for known in _VIDEO_COLUMNS for name in names if _bare(name) == known), None):
                unused = _FILE_COLUMNS if _bare(column) == "filename" else ()
                return number, delimiter, ["video" if n == column else "" if _bare(n) in unused else n for n in names]
    raise ValueError(f"{path} has no column called 'video'; its header should read like video,group,finding")


def _bare(name: str) -> str:
    return re.sub(r"[ _-]", "", name.casefold())


def _clean(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip()
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _unify_spelling(rows: Sequence[dict[str, str]]) -> None:
    """Keeps a typing habit from making a new class or group: `2.0` is `2`, and `Polyp` takes the commonest case."""
    cells = [(row, column) for row in rows for column in row if column != "video"]
    for row, column in cells:
        row[column] = re.sub(r"^(\d+)\.0+$", r"\1", " ".join(row[column].split()))
    counts = Counter((column, row[column]) for row, column in cells)
    commonest = {(column, cell.casefold()): cell for column, cell in sorted(counts, key=lambda key: (counts[key], key))}
    for row, column in cells:
        row[column] = commonest[column, row[column].casefold()]
