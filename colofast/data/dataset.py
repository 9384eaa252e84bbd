"""A folder of labelled clips: class folders, a label table beside the clips, or the stored dataset format."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from colofast.data.duplicates import join_duplicates
from colofast.data.finding import GENERATE_FILE, PREPARE_FILE, Listing, as_text, is_frame_folder
from colofast.data.framing import Framing
from colofast.data.labels import Clip, attributes_of, name_some, write_labels
from colofast.data.listing import Reading, list_one, list_recordings, list_stored
from colofast.data.reading import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    UnusableClip,
    frame_rate,
    has_masks_inside,
    is_colour_beside_depth,
    natural_key,
)
from colofast.data.stills import are_unrelated
from colofast.data.writing import SYNTHETIC_NOTICE, WRITERS, check_fps
from colofast.files import read_versioned_json, staged, write_versioned_json
from colofast.options import DEFAULT_FPS

FORMAT_NAME, FORMAT_VERSION = "colofast-dataset", 1


@dataclass(frozen=True)
class Dataset:
    """The clips under a folder, with their labels and patients. `dataset.path(clip)` is where a clip lies."""

    root: Path
    clips: tuple[Clip, ...]  # in numeric order of their names
    fps: float
    description: Mapping[str, Any] = field(default_factory=dict)  # dataset.json, if it is in the stored format
    left_out: Mapping[str, str] = field(default_factory=dict)  # names of videos and rows, and why
    annotations: Mapping[tuple[str, str], Path] = field(default_factory=dict)  # those outside depth/ and masks/
    unreadable: tuple[Clip, ...] = ()  # of those left out, the videos that have labels and do not open
    opened: Path | None = field(default=None, compare=False)  # this and `reading` are what it was opened with
    reading: Reading = field(default=Reading(), compare=False)

    @property
    def is_clean(self) -> bool:
        """Prepared or synthetic: it has no border to crop."""
        return bool(self.description.get("synthetic") or self.description.get("prepared"))

    def framing(
        self,
        height: int,
        width: int,
        interval: int = 1,
        clean: bool = True,
        crop: str = "auto",
        screen: str | None = None,
    ) -> Framing:
        """From the options. What `prepare` has done is not done again, unless `crop` or `screen` asks for it."""
        is_screened = self.description.get("synthetic") or "screen" in self.description.get("prepared", {})
        crops = clean and not (self.is_clean and crop in ("auto", "none"))
        screen = (screen or ("none" if is_screened else "all")) if clean else "none"
        return Framing(height, width, interval, crops, crop, screen, scenes=clean and not self.is_clean)

    def path(self, clip: Clip) -> Path:
        return self.root / clip.video

    def annotation(self, clip: Clip, kind: str) -> Path | None:
        """The clip's "depth" or "masks", as a .npy file or a folder of images. None if it has none."""
        stem = self.root / annotation_name(clip, kind)
        found = self.annotations.get((clip.video, kind)) or _with_or_without_suffix(stem)
        holds_its_own = is_colour_beside_depth if kind == "depth" else has_masks_inside
        return found or (self.path(clip) if holds_its_own(self.path(clip)) else None)

    def with_annotations(self, kind: str, folder: Path) -> "Dataset":
        """With "depth" or "masks" from another folder, where each clip's go by its path or its bare name."""
        found: dict[Path, str] = {}
        for clip in self.clips:
            name = annotation_name(clip, kind).relative_to(kind)
            if path := _with_or_without_suffix(folder / name) or _with_or_without_suffix(folder / name.name):
                if found.get(path, clip.video) != clip.video:
                    raise ValueError(f"{path} could be the {kind} of {found[path]} or {clip.video}; add their folders")
                found[path] = clip.video
        if not found:
            example = folder / annotation_name(self.clips[0], kind).name
            raise ValueError(f"{folder} holds no clip's {kind}; those of {self.clips[0].video} would be in {example}")
        return replace(self, annotations={**self.annotations, **{(video, kind): path for path, video in found.items()}})


class Annotated(NamedTuple):
    """A clip to write, with its depth and its bool masks, each (frames, height, width)."""

    clip: Clip
    frames: Iterable[np.ndarray]
    depth: np.ndarray | None = None
    masks: Iterable[np.ndarray] | None = None


def annotation_name(clip: Clip, kind: str) -> PurePosixPath:
    """`clips/0001.mp4` has its depth at `depth/0001`, and `polyp/a.mp4` at `depth/polyp/a`."""
    name = PurePosixPath(clip.video.removeprefix("clips/"))
    return kind / (name.with_suffix("") if name.suffix.lower() in (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES) else name)


def open_dataset(
    path: str | Path,
    *,
    labels: str | Path | None = None,
    layout: str = "auto",
    attributes: Sequence[str] = (),
    patient: str | None = None,
    stills: bool = False,
    fps: float | None = None,
) -> Dataset:
    """Finds the clips under a folder, their labels and their patients, and warns of what it leaves out.

    A second or two of each raw recording is decoded, in order to join copies of one recording.

    Args:
        path: Class folders, videos with a label table, a public dataset or a stored dataset.
        labels: A label table in any place. By default it is the one at the top of the folder.
        layout: "plain" recognises no public dataset and no split folders.
        attributes: The only columns to keep as classes.
        patient: The column that names the patient, "folder" or "none". By default it is found.
        stills: Whether unrelated images are each a clip.
        fps: The rate of folders of frames.

    Example:
        >>> rows = [(Clip("clips/1", "patient1"), np.zeros((2, 8, 8, 3), np.uint8))]
        >>> write_dataset("tiny", rows, fps=8, synthetic=True)
        >>> [clip.group for clip in open_dataset("tiny").clips]
        ['patient1']
    """
    named = tuple(" ".join(name.lower().split()) for name in attributes)
    reading = Reading(str(labels) if labels else None, layout, named, patient, stills, fps)
    dataset = open_listed(path, reading, list_recordings)
    if dataset.description.get("synthetic") or _is_settled(dataset.description):
        return dataset
    return replace(dataset, clips=tuple(join_duplicates(dataset.clips, dataset.root)))


def open_listed(path: str | Path, reading: Reading, list_clips: Callable[[Path, Reading], Listing]) -> Dataset:
    """`open_dataset` with a given way of listing a folder, and with no frame decoded."""
    path = Path(path)
    if not path.exists():
        raise ValueError(f"{path} does not exist; name a folder of class folders, or one with a labels.csv")
    if reading.labels and not Path(reading.labels).is_file():
        raise ValueError(f"there is no label table {reading.labels}; name a CSV or .xlsx file")
    description = _read_description(path)
    if path.is_file() or (is_frame_folder(path) and not (reading.stills and are_unrelated(path))):
        root, name = path.absolute().parent, path.absolute().name
        listing = list_one(root, name, reading)
    elif description and list_clips is list_recordings:
        root, listing = path, list_stored(path, reading, description)
    else:
        root, listing = path, list_clips(path, reading)
    fps = float(description["fps"]) if description else _median_rate(root, listing)
    listed = sorted(_only(reading.attributes, listing.clips), key=lambda clip: natural_key(clip.video))
    clips = tuple(clip for clip in listed if clip.video not in listing.left_out)
    unreadable = tuple(clip for clip in listed if clip.video in listing.left_out)
    warn_of_left_out(listing.left_out)
    return Dataset(root, clips, fps, description, listing.left_out, listing.annotations, unreadable, path, reading)


def is_clean_folder(path: Path) -> bool:
    """`Dataset.is_clean`, without opening it."""
    return Dataset(path, (), DEFAULT_FPS, _read_description(path)).is_clean


def _is_settled(description: Mapping[str, Any]) -> bool:
    """Whether this release's `prepare` or any `generate` chose its groups and classes."""
    return "generator" in description or "screen" in description.get("prepared", {})


def warn_of_left_out(left_out: Mapping[str, str]) -> None:
    by_reason = defaultdict(list)
    for name, reason in left_out.items():
        by_reason[reason].append(as_text(name))
    for reason, names in by_reason.items():
        warnings.warn(f"left out, because {reason}: {name_some(names)}", stacklevel=3)


def write_dataset(
    folder: str | Path,
    clips: Iterable[Annotated | tuple[Clip, Iterable[np.ndarray]]],
    *,
    fps: float,
    synthetic: bool,
) -> None:
    """Writes a new dataset in the stored format, one clip at a time.

    Args:
        folder: Where to write it.
        clips: Pairs of a row and its uint8 (height, width, 3) frames, or `Annotated` clips with depth and masks. A
            row's `video` names its file, such as `clips/0001.mp4`. With no suffix it is a folder of PNG frames.
        fps: The rate at which the frames play.
        synthetic: Whether to mark the dataset and its files as synthetic.

    Example:
        >>> row = Clip("clips/0001.mp4", group="patient1", labels={"finding": "polyp"})
        >>> write_dataset("dataset", [(row, np.zeros((4, 16, 16, 3), np.uint8))], fps=12.5, synthetic=False)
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
            write_annotations(temporary, clip, depth, masks)
            rows.append(clip)
        write_labels(rows, temporary / "labels.csv")
        write_versioned_json(
            temporary / "dataset.json", FORMAT_NAME, FORMAT_VERSION, {"fps": fps, "synthetic": synthetic}
        )


def write_annotations(root: Path, clip: Clip, depth: np.ndarray | None, masks: Iterable[np.ndarray] | None) -> None:
    if depth is not None:
        path = root / f"{annotation_name(clip, 'depth')}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, depth)
    if masks is not None:
        path = root / annotation_name(clip, "masks")
        path.parent.mkdir(parents=True, exist_ok=True)
        WRITERS[""]((mask.astype(np.uint8) * 255 for mask in masks), path, DEFAULT_FPS, "")


def _with_or_without_suffix(stem: Path) -> Path | None:
    paths = (Path(f"{stem}{suffix}") for suffix in (".npy", *reversed(IMAGE_SUFFIXES), ""))
    return next((path for path in paths if path.exists()), None)


def _read_description(root: Path) -> dict[str, Any]:
    path = root / "dataset.json"
    if not path.exists():
        for command, marker in ("prepare", PREPARE_FILE), ("generate", GENERATE_FILE):
            if (root / marker).exists():
                raise ValueError(f"{root} is not finished; run the same `colofast {command}` again, and it continues")
        return {}
    description = read_versioned_json(path, FORMAT_NAME, FORMAT_VERSION)
    if not isinstance(fps := description.get("fps"), int | float):
        raise ValueError(f"{path} gives the fps as {fps!r}; it must be a number")
    check_fps(fps)
    return description


def _median_rate(root: Path, listing: Listing) -> float:
    """Adds the videos that do not open to those left out."""
    rates, errors = [], []
    for video in dict.fromkeys(clip.video for clip in listing.clips):
        try:
            rates.append(frame_rate(root / video))
        except UnusableClip as error:
            listing.left_out[video] = str(error)
            errors.append(error)
    if not rates:
        raise errors[0]
    return statistics.median_low([rate for rate in rates if rate] or [DEFAULT_FPS])


def _only(attributes: Sequence[str], clips: list[Clip]) -> list[Clip]:
    if not attributes:
        return clips
    known, wanted = attributes_of(clips), set(attributes)
    if unknown := sorted(wanted - known.keys()):
        raise ValueError(f"the clips have no attribute {unknown[0]!r}; they have {', '.join(known) or 'none'}")
    return [replace(clip, labels={name: clip.labels[name] for name in clip.labels if name in wanted}) for clip in clips]
