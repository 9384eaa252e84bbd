"""What `prepare` leaves for people to check: counts, where each clip came from, what was left out, and a picture."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

from colofast.data.dataset import attributes_of
from colofast.data.finding import as_text
from colofast.data.labels import Clip, write_table
from colofast.data.preparing.cutting import Cut
from colofast.data.reading import read_frames
from colofast.data.writing import SYNTHETIC_NOTICE
from colofast.files import staged

SPLIT_NAMES = ("train", "val", "test")
SHEET_FILE, SOURCES_FILE, LEFT_OUT_FILE = "contact_sheet.png", "sources.csv", "left_out.csv"
_TILE, _CAPTION, _COLUMNS, _MOST_TILES = 128, 26, 12, 384


@dataclass(frozen=True)
class Summary:
    clips: Sequence[Clip]
    left_out: Mapping[str, str]  # names of videos and rows, and why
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


def write_reports(root: Path, cuts: Sequence[tuple[Clip, Cut]], left_out: Mapping[str, str]) -> None:
    """`cuts` pairs each recording's row with what came of it."""
    origins = (
        (video, as_text(source.video), str(start), cut.crop, f"{cut.fps:g}")
        for source, cut in cuts
        for video, start in zip(cut.videos, cut.starts, strict=True)
    )
    with staged(root / SOURCES_FILE, overwrite=True) as temporary:
        write_table(itertools.chain([("video", "source", "first_frame", "crop", "fps")], origins), temporary)
    with staged(root / LEFT_OUT_FILE, overwrite=True) as temporary:
        write_table([("name", "reason"), *((as_text(name), why) for name, why in left_out.items())], temporary)
    notice = PngInfo()
    if any(cut.synthetic for _, cut in cuts):
        notice.add_text("Comment", SYNTHETIC_NOTICE)
    with staged(root / SHEET_FILE, overwrite=True) as temporary:
        _contact_sheet(root, cuts).save(temporary, "PNG", pnginfo=notice, compress_level=1)


def _contact_sheet(root: Path, cuts: Sequence[tuple[Clip, Cut]]) -> Image.Image:
    """A frame from the middle of each recording, since each has a crop of its own to check. Sorted by class."""
    by_class = defaultdict(list)
    for source, cut in cuts:
        by_class[" ".join(source.labels.values())].append(cut.videos[len(cut.starts) // 2])
    in_turn = itertools.zip_longest(*([(label, video) for video in videos] for label, videos in by_class.items()))
    tiles = sorted(itertools.islice(filter(None, itertools.chain.from_iterable(in_turn)), _MOST_TILES))
    width, height = _TILE + 2, _TILE + _CAPTION
    sheet = Image.new("RGB", (min(len(tiles), _COLUMNS) * width, -(-len(tiles) // _COLUMNS) * height), "white")
    for number, (label, video) in enumerate(tiles):
        tile = Image.new("RGB", (_TILE, height), "white")
        with closing(read_frames(root / video)) as frames:  # type: ignore[type-var]
            tile.paste(ImageOps.contain(Image.fromarray(next(frames)), (_TILE, _TILE)))
        ImageDraw.Draw(tile).text((1, _TILE), f"{label[:40]}\n{Path(video).stem}", "black", spacing=1)
        sheet.paste(tile, (number % _COLUMNS * width, number // _COLUMNS * height))
    return sheet
