"""What `prepare` leaves for people to check: counts, where each clip came from, what was left out, and a picture."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from colofast.data.finding import as_text
from colofast.data.labels import SPLIT_NAMES, Clip, attributes_of
from colofast.data.preparing.cutting import Cut
from colofast.data.preparing.sheet import choose_tiles, draw_sheet
from colofast.data.tables import write_table
from colofast.data.writing import SYNTHETIC_NOTICE
from colofast.files import staged

SHEET_FILE, SOURCES_FILE, LEFT_OUT_FILE = "contact_sheet.png", "sources.csv", "left_out.csv"


@dataclass(frozen=True)
class Summary:
    clips: Sequence[Clip]
    left_out: Mapping[str, str]  # names of videos, frames and rows, and why
    videos: int  # that gave clips
    reused: int  # of all the videos, those that an earlier run had cut
    blank_frames: int

    def counts(self) -> Iterator[tuple[str, list[int]]]:
        """Clips in each of `SPLIT_NAMES`: for each class, then for all, and then the groups."""
        clips = Counter((label, clip.split) for clip in self.clips for label in [*clip.labels.items(), None])
        for name, values in attributes_of(self.clips).items():
            for value in values:
                yield f"{name}={value}", [clips[(name, value), split] for split in SPLIT_NAMES]
        yield "all clips", [clips[None, split] for split in SPLIT_NAMES]
        yield "groups", [len({clip.group for clip in self.clips if clip.split == split}) for split in SPLIT_NAMES]


def span_text(source: Clip) -> str:
    return source.name.removeprefix(source.video).strip(" ()")


def write_reports(root: Path, cuts: Sequence[tuple[Clip, Cut]], left_out: Mapping[str, str], frames: int) -> None:
    """`cuts` pairs each recording's row with what came of it."""
    origins = (
        (video, as_text(source.video), str(start), cut.crop, f"{cut.fps:g}", span_text(source))
        for source, cut in cuts
        for video, start in zip(cut.videos, cut.starts, strict=True)
    )
    with staged(root / SOURCES_FILE, overwrite=True) as temporary:
        write_table(itertools.chain([("video", "source", "first_frame", "crop", "fps", "span")], origins), temporary)
    with staged(root / LEFT_OUT_FILE, overwrite=True) as temporary:
        write_table([("name", "reason"), *((as_text(name), why) for name, why in left_out.items())], temporary)
    notice = PngInfo()
    if any(cut.synthetic for _, cut in cuts):
        notice.add_text("Comment", SYNTHETIC_NOTICE)
    with staged(root / SHEET_FILE, overwrite=True) as temporary:
        draw_sheet(root, choose_tiles(cuts, frames)).save(temporary, "PNG", pnginfo=notice, compress_level=1)
