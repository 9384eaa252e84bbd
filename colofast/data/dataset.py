"""A folder of labelled clips: class folders, a label table beside the clips, or the stored dataset format."""

import os
import statistics
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from colofast.data.labels import Clip, read_labels, write_labels
from colofast.data.reading import VIDEO_SUFFIXES, clip_files, frame_rate, natural_key, visible_entries
from colofast.data.writing import SYNTHETIC_NOTICE, WRITERS, check_fps
from colofast.files import read_versioned_json, staged, write_versioned_json

FORMAT_NAME, FORMAT_VERSION = "colofast-dataset", 1
DEFAULT_FPS = 8.0
FOLDER_ATTRIBUTE = "label"  # the attribute whose values are the class folders' names
_ANNOTATION_FOLDERS = ("depth", "masks")


@dataclass(frozen=True)
class Dataset:
    root: Path
    clips: tuple[Clip, ...]  # in numeric order of their names
    fps: float

    def path(self, clip: Clip) -> Path:
        return self.root / clip.video

    def annotation(self, clip: Clip, kind: str) -> Path | None:
        """The clip's "depth" or "masks", as a .npy file or a folder of images. None if it has none."""
        stem = self.root / annotation_name(clip, kind)
        return next((path for path in (Path(f"{stem}.npy"), stem) if path.exists()), None)


class Annotated(NamedTuple):
    """A clip to write, with its depth and its bool masks, each (frames, height, width)."""

    clip: Clip
    frames: Iterable[np.ndarray]
    depth: np.ndarray | None = None
    masks: Iterable[np.ndarray] | None = None


def annotation_name(clip: Clip, kind: str) -> PurePosixPath:
    """`clips/0001.mp4` has its depth at `depth/0001`, and `polyp/a.mp4` at `depth/polyp/a`."""
    name = PurePosixPath(clip.video.removeprefix("clips/"))
    return kind / (name.with_suffix("") if name.suffix.lower() in VIDEO_SUFFIXES else name)


def open_dataset(path: str | Path) -> Dataset:
    """Finds the clips under a folder and their labels. Opens each video's header, so a wrong file shows at once."""
    path = Path(path)
    if not path.exists():
        raise ValueError(f"{path} does not exist; name a folder of class folders, or one with a labels.csv")
    if path.is_file() or _is_frame_folder(path):
        root, clips = path.absolute().parent, [Clip(path.absolute().name, _as_text(path.absolute().name))]
    else:
        root, clips = path, _labelled_clips(path)
    rates = [rate for clip in clips if (rate := frame_rate(root / clip.video))]
    fps = statistics.median_low(rates) if rates else DEFAULT_FPS
    if (path / "dataset.json").exists():
        fps = _stored_fps(path / "dataset.json")
    return Dataset(root, tuple(sorted(clips, key=lambda clip: natural_key(clip.video))), fps)


def write_dataset(
    folder: str | Path,
    clips: Iterable[Annotated | tuple[Clip, Iterable[np.ndarray]]],
    *,
    fps: float,
    synthetic: bool,
) -> None:
    """Writes a new dataset from rows and their uint8 (height, width, 3) frames, one clip at a time.

    Each row's `video` names its file, such as `clips/0001.mp4`; with no suffix it is a folder of lossless PNG frames.
    """
    check_fps(fps)
    rows = []
    with staged(Path(folder)) as temporary:
        temporary.mkdir()
        for clip, frames, depth, masks in (Annotated(*item) for item in clips):
            name = PurePosixPath(clip.video)
            if name.is_absolute() or ".." in name.parts or name.suffix not in ("", ".mp4"):
                raise ValueError(f"cannot store a clip as {clip.video!r}; name an .mp4 or a folder inside the dataset")
            if (temporary / name).exists():
                raise ValueError(f"two clips are called {clip.video!r}; give each its own name")
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            WRITERS[name.suffix](frames, temporary / name, fps, SYNTHETIC_NOTICE if synthetic else "")
            _write_annotations(temporary, clip, depth, masks)
            rows.append(clip)
        write_labels(rows, temporary / "labels.csv")
        write_versioned_json(
            temporary / "dataset.json", FORMAT_NAME, FORMAT_VERSION, {"fps": fps, "synthetic": synthetic}
        )


def _write_annotations(root: Path, clip: Clip, depth: np.ndarray | None, masks: Iterable[np.ndarray] | None) -> None:
    if depth is not None:
        path = root / f"{annotation_name(clip, 'depth')}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, depth)
    if masks is not None:
        path = root / annotation_name(clip, "masks")
        path.parent.mkdir(parents=True, exist_ok=True)
        WRITERS[""]((mask.astype(np.uint8) * 255 for mask in masks), path, DEFAULT_FPS, "")


def attributes_of(clips: Iterable[Clip]) -> dict[str, tuple[str, ...]]:
    """Each attribute with its values. Both are sorted, so the order of a table's rows and columns does not matter."""
    values = defaultdict(set)
    for clip in clips:
        for name, value in clip.labels.items():
            values[name].add(value)
    return {name: tuple(sorted(values[name], key=natural_key)) for name in sorted(values)}


def name_some(names: Sequence[str], limit: int = 5) -> str:
    """A list that is short enough for a one-line message."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _stored_fps(path: Path) -> float:
    fps = read_versioned_json(path, FORMAT_NAME, FORMAT_VERSION).get("fps")
    if not isinstance(fps, int | float):
        raise ValueError(f"{path} gives the fps as {fps!r}; it must be a number")
    check_fps(fps)
    return float(fps)


def _labelled_clips(root: Path) -> list[Clip]:
    videos = [path.relative_to(root).as_posix() for path in _find_clips(root, frozenset())]
    if not videos:
        raise ValueError(
            f"{root} holds no clips; put videos ({' '.join(VIDEO_SUFFIXES)}) or folders of frames in it, "
            "in one folder per class"
        )
    tables = [path for path in visible_entries(root) if path.name.lower() == "labels.csv"]
    if not tables and (root / "dataset.json").exists():
        raise ValueError(f"{root} has a dataset.json but no labels.csv; restore it")
    return _clips_from_table(tables[0], videos) if tables else _clips_from_folders(root, videos)


def _as_text(name: str) -> str:
    """A file's name as someone would type it. Bytes that are not UTF-8, as old archives leave, are spelled out."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.is_dir() and path.name.lower() not in _ANNOTATION_FOLDERS]


def _is_frame_folder(folder: Path) -> bool:
    """Images with no clip beside them. Beside a clip, an image is a thumbnail or a figure."""
    return bool(clip_files(folder)) and not any(_find_clips(folder, frozenset()))


def _find_clips(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in ancestors:  # a link back up the tree
        return
    yield from filter(_is_video, visible_entries(folder))
    for subfolder in _subfolders(folder):
        if inner := list(_find_clips(subfolder, ancestors | {folder.resolve()})):
            yield from inner
        elif clip_files(subfolder):
            yield subfolder


def _clips_from_folders(root: Path, videos: Sequence[str]) -> list[Clip]:
    """`<class>/<clip>`, or `<class>/<group>/.../<clip>`. With no class folders at all, the clips have no labels."""
    loose = [video for video in videos if "/" not in video]
    if len(loose) == len(videos):
        return [Clip(video, _as_text(video)) for video in videos]
    if loose:
        raise ValueError(f"{root} has class folders, but these clips are in none: {name_some(loose)}; move them")
    parts = [_as_text(video).split("/") for video in videos]
    return [
        Clip(video, "/".join(part[:2]), {FOLDER_ATTRIBUTE: part[0]}) for video, part in zip(videos, parts, strict=True)
    ]


def _clips_from_table(table: Path, videos: Sequence[str]) -> list[Clip]:
    """Matches rows to clips by path, or by bare name where that is unique, with or without the suffix."""
    by_path, by_short_name = defaultdict(list), defaultdict(list)
    for video in videos:
        path = PurePosixPath(_as_text(video))
        by_path[str(path)].append(video)
        for name in {str(path), str(path.with_suffix("")), path.name, path.stem}:
            by_short_name[name.casefold()].append(video)

    clips, missing = [], []
    for row in read_labels(table):
        matches = by_path[row.video] or by_short_name[row.video.casefold()]
        if len(matches) > 1:
            raise ValueError(f"{table}: {row.video!r} could be any of {name_some(matches)}; give its whole path")
        if matches:
            clips.append(replace(row, video=matches[0]))
        else:
            missing.append(row.video)
    if missing:
        raise ValueError(f"{table} names clips that are not in its folder: {name_some(missing)}")
    counts = Counter(clip.video for clip in clips)
    if repeated := [video for video, count in counts.items() if count > 1]:
        raise ValueError(f"{table} has several rows for {name_some(repeated)}; keep one row per clip")
    if unlisted := [video for video in videos if video not in counts]:
        warnings.warn(f"left out clips that have no row in {table}: {name_some(unlisted)}", stacklevel=2)
    return clips
