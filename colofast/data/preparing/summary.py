"""What `prepare` leaves for people to check: counts, where each clip came from, what was left out, and a picture.

That is the contact sheet: the most unusual clips first, each with its mask and depth beside it.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

from colofast.data.dataset import annotation_name
from colofast.data.depth import normalise_depth
from colofast.data.finding import as_text
from colofast.data.labels import SPLIT_NAMES, Clip, attributes_of
from colofast.data.masks import read_masks
from colofast.data.preparing.cutting import Cut
from colofast.data.preparing.looks import shown_frames, strangeness
from colofast.data.reading import read_frames
from colofast.data.tables import write_table
from colofast.data.writing import SYNTHETIC_NOTICE
from colofast.files import staged

SHEET_FILE, SOURCES_FILE, LEFT_OUT_FILE = "contact_sheet.png", "sources.csv", "left_out.csv"
_SIDE, _CAPTION, _COLUMNS, _MOST_TILES = 128, 26, 12, 384
_ANY_CLIPS = 12  # so many come first whatever recording they are of. Then each has one, as each has its own crop


class Tile(NamedTuple):
    video: str
    frame: int
    label: str
    recording: str


def choose_tiles(cuts: Sequence[tuple[Clip, Cut]], frames: int) -> list[Tile]:
    tiles, looks, unmeasured = [], [], []
    for source, cut in cuts:
        label = " ".join(source.labels.values())
        unmeasured += [] if cut.looks else [Tile(cut.videos[0], 0, label, source.video)]
        for video, own in zip(cut.videos, cut.looks, strict=False):
            tiles += [Tile(video, frame, label, source.video) for frame in shown_frames(frames)]
            looks += own
    order = np.argsort(-strangeness(np.array(looks)), kind="stable") if looks else ()
    chosen: dict[str, Tile] = {}
    counts = Counter[str]()
    for tile in (*(tiles[number] for number in order), *unmeasured):
        if tile.video not in chosen and counts[tile.recording] < (3 if len(chosen) < _ANY_CLIPS else 1):
            chosen[tile.video] = tile
            counts[tile.recording] += 1
    return list(chosen.values())[:_MOST_TILES]


def draw_sheet(root: Path, tiles: Sequence[Tile]) -> Image.Image:
    pictures = [[ImageOps.contain(each, (_SIDE, _SIDE)) for each in _pictures(root, tile)] for tile in tiles]
    across = max(map(len, pictures))
    columns, width, height = _COLUMNS // across, across * _SIDE + 2, _SIDE + _CAPTION
    sheet = Image.new("RGB", (min(len(tiles), columns) * width, -(-len(tiles) // columns) * height), "white")
    for number, (tile, own) in enumerate(zip(tiles, pictures, strict=True)):
        cell = Image.new("RGB", (width - 2, height), "white")
        for place, picture in enumerate(own):
            cell.paste(picture, (place * _SIDE, 0))
        ImageDraw.Draw(cell).text((1, _SIDE), f"{tile.label[:60]}\n{Path(tile.video).stem}", "black", spacing=1)
        sheet.paste(cell, (number % columns * width, number // columns * height))
    return sheet


def _pictures(root: Path, tile: Tile) -> Iterator[Image.Image]:
    yield Image.fromarray(next(islice(read_frames(root / tile.video), tile.frame, None)))
    masks, depth = (root / annotation_name(Clip(tile.video, ""), kind) for kind in ("masks", "depth"))
    if masks.exists():
        yield Image.fromarray(next(islice(read_masks(masks), tile.frame, None))).convert("L")
    if (depth := Path(f"{depth}.npy")).exists():
        nearness = 127.5 - 127.5 * normalise_depth(np.load(depth, mmap_mode="r")[tile.frame])  # near walls are bright
        yield Image.fromarray(nearness.clip(0, 255).astype(np.uint8))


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
