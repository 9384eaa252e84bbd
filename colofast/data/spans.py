"""Labels by time span: a table's `start` and `end` columns, checked against each recording's length."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from colofast.data import names
from colofast.data.labels import Clip, Span, attributes_of, name_some
from colofast.data.reading import UnusableClip, clip_files, duration, frame_rate, is_video
from colofast.data.tables import WORKBOOK_SUFFIXES

_START = re.compile(r"\b(start|begin|onset|first (frame|time))\b|^from\b|\bfrom$|^start(time|frame)$|^(time )?in$")
_END = re.compile(r"\b(end|stop|offset|last (frame|time))\b|^to\b|\bto$|^end(time|frame)$|^(time )?out$")
_CLOCK, _LENGTH = re.compile(r"\d+:\d\d[\d:.,]*( ?(-|–|to) ?[\d:.,]+)?"), re.compile("duration|length")
_UNITS = {"ms": 0.001, "min": 60, "mins": 60, "minutes": 60}
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d+)?) ?s?")


def with_spans(clips: Sequence[Clip], root: Path, table: Path, fps: float | None, has_named: bool) -> list[Clip]:
    """Moves the two columns from the labels to `Clip.span`.

    `fps` is the rate of folders of frames. `has_named` says that the classes are named, so a lone bound does no harm.
    """
    values = {name: own for name, own in attributes_of(clips).items() if not names.are_dates(own)}
    timed = [name for name, own in values.items() if any(map(_TIME.fullmatch, own))]
    starts, ends = ([name for name in timed if bound.search(names.plain(name))] for bound in (_START, _END))
    columns = starts + ends if (len(starts), len(ends)) == (1, 1) else []
    if len(timed := starts + ends) == 1 and not has_named:  # its other half may be empty, or mistyped
        other = _END if starts else _START
        columns = sorted(
            [*timed, next((name for name in values if other.search(names.plain(name))), "")],
            reverse=not starts,
            key=lambda name: name not in timed,
        )
    elif timed and not columns and not has_named:
        raise ValueError(f"{table} has the columns {', '.join(timed)}; a span needs one start and one end")
    clocks = [
        name for name, own in values.items() if all(_CLOCK.fullmatch(cell) for cell in own) and not _LENGTH.search(name)
    ]
    if clocks and not columns and not has_named:
        raise ValueError(
            f"{table}: the column {clocks[0]!r} holds times; put a span's in the columns start and end, "
            "or name the classes with --attributes to label whole videos"
        )
    cells = [cell for name in columns for cell in values.get(name, ()) if cell.strip("0:")]
    if (
        table.suffix.lower() in WORKBOOK_SUFFIXES
        and cells
        and all(re.fullmatch(r"\d\d:\d\d:00", cell) for cell in cells)
    ):
        raise ValueError(
            f"{table}: a spreadsheet stores 1:30 as an hour and a half, so {cells[0]} is unclear; write seconds"
        )
    by_video = defaultdict(list)
    for clip in clips:
        labels = {name: value for name, value in clip.labels.items() if name not in columns}
        try:
            span = _span(clip, columns, root / clip.video, fps) if len(labels) < len(clip.labels) else None
        except UnusableClip:
            span = Span(clip.line, clip.line + 1, _text(clip, columns))  # it is left out when it is opened
        except ValueError as error:
            raise ValueError(f"{table}, line {clip.line}: {error}") from error
        by_video[clip.video].append(replace(clip, labels=labels, span=span))
    if repeated := [video for video, own in by_video.items() if len(own) > 1 and not all(clip.span for clip in own)]:
        raise ValueError(
            f"{table} has several rows for {name_some(repeated)}; keep one row per clip, or give each a start and end"
        )
    return [clip for video, own in by_video.items() for clip in _apart(own, root / video, table)]


def _span(clip: Clip, columns: Sequence[str], path: Path, fps: float | None) -> Span:
    cells = [clip.labels.get(name, "") for name in columns]
    if not all(cells):
        raise ValueError("a span needs both its start and its end; rename the columns if they give none")
    unit = _UNITS.get(names.plain(columns[0]).split()[-1], 1)
    start, end = (_number(cell) * (1 if ":" in cell else unit) for cell in cells)
    in_frames, rate = "frame" in columns[0], frame_rate(path) or fps
    end += in_frames  # people name the last frame, not the one after it
    if end <= start:
        raise ValueError(f"the span ends at {cells[1]}, which is not after its start, {cells[0]}")
    if in_frames == is_video(path):
        if not rate:
            raise ValueError(f"{clip.video} has no frame rate; give --fps, or the columns start_frame and end_frame")
        start, end = (start / rate, end / rate) if in_frames else (round(start * rate), round(end * rate))
    length = duration(path) if is_video(path) else len(clip_files(path))
    if length and (start >= length or end > length + 2):
        raise ValueError(
            f"the span {cells[0]} to {cells[1]} does not fit {clip.video}, which has {length:g} "
            f"{'seconds' if is_video(path) else 'frames'}. Write seconds or h:mm:ss (a spreadsheet takes 1:30 for "
            "hours), call the columns start_frame and end_frame, or rename them if they are times of day"
        )
    return Span(start, end, _text(clip, columns))


def _text(clip: Clip, columns: Sequence[str]) -> str:
    return " to ".join(clip.labels.get(name, "") for name in columns)


def _number(cell: str) -> float:
    if not (match := _TIME.fullmatch(cell)):
        raise ValueError(f"cannot read the time {cell!r}; write seconds, mm:ss or h:mm:ss")
    return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3].replace(",", "."))


def _apart(clips: list[Clip], path: Path, table: Path) -> list[Clip]:
    """In order of time. Two spans may name the same frame as their boundary, which goes to the later."""
    clips.sort(key=lambda clip: clip.span or ())
    for number, (clip, later) in enumerate(itertools.pairwise(list(clips))):
        if clip.span and later.span and (overlap := clip.span.end - later.span.start) > 0:
            if overlap > 1.01 / (frame_rate(path) or 1) or later.span.start == clip.span.start:
                raise ValueError(f"{table}: the spans on lines {clip.line} and {later.line} overlap; shorten one")
            clips[number] = replace(clip, span=clip.span._replace(end=later.span.start))
    return clips
