"""Cuts every recording, side by side, then divides the clips into splits and writes the table."""

import os
import statistics
import threading
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from colofast.data.cache import annotation_digest, content_digest
from colofast.data.dataset import Dataset, open_dataset, warn_of_left_out
from colofast.data.finding import ANNOTATION_KINDS
from colofast.data.framing import Framing, check_crop
from colofast.data.holdout import assign_splits, check_shares
from colofast.data.labels import Clip, name_some
from colofast.data.preparing.cutting import Cut, Cutting, Source, cut, cut_key
from colofast.data.preparing.folder import PreparedFolder
from colofast.data.preparing.summary import Summary, write_reports
from colofast.data.reading import frame_rate, read_frames
from colofast.data.writing import check_fps
from colofast.progress import progress_bar

DEFAULT_SIDE, DEFAULT_FRAMES = 256, 16  # the largest that the three papers train at
MAX_SIDE, MAX_FRAMES, MAX_WORKERS = 4096, 256, 256
_DEFAULT_WORKERS = 16  # at most: beyond that, threads wait for one another in Python


def prepare(
    videos: str | Path,
    output: str | Path,
    *,
    height: int | None = None,
    width: int | None = None,
    frames: int | None = None,
    frame_interval: int = 1,
    fps: float | None = None,
    crop: str = "auto",
    clean: bool = True,
    lossless: bool = False,
    val: float | None = None,
    test: float | None = None,
    labels: str | Path | None = None,
    layout: str = "auto",
    attributes: Sequence[str] = (),
    masks: str | Path | None = None,
    depth: str | Path | None = None,
    inverse_depth: bool = False,
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Summary:
    """Writes a dataset at `output`, or finishes or updates the one that an earlier call wrote there.

    The options are those of `colofast prepare`. `fps` is the rate of folders of frames, which have none of their own.
    """
    limits = {"height": MAX_SIDE, "width": MAX_SIDE, "frames": MAX_FRAMES, "frame_interval": 10_000}
    _check_counts(limits | {"workers": MAX_WORKERS}, (height, width, frames, frame_interval, workers))
    if (height is None) != (width is None):
        raise ValueError("give both height and width, or neither")
    check_crop(crop, clean)
    check_shares(val, test)
    dataset = open_dataset(videos, labels=labels, layout=layout, attributes=attributes)
    for kind, place in ("masks", masks), ("depth", depth):
        dataset = dataset.with_annotations(kind, Path(place)) if place else dataset
    if dataset.root.resolve() == Path(output).resolve():
        raise ValueError(f"{output} is the folder that is being read; name another")
    check_fps((dataset.fps if fps is None else fps) / frame_interval)
    assign_splits(dataset.clips, val, test)  # so that what is wrong with them shows before the slow work

    own_frames, own_height, own_width = _default_shape(dataset, frame_interval)
    clean = dataset.needs_cleaning(clean, crop)
    framing = Framing(height or own_height, width or own_width, frame_interval, clean, crop)
    cutting = Cutting(framing, frames or own_frames, lossless, inverse_depth)
    settings = asdict(cutting)
    settings = settings.pop("framing") | settings | {"fps": fps, "val": val, "test": test}
    folder = PreparedFolder(Path(output), settings, [clip.video for clip in dataset.clips], overwrite)
    folder.begin()
    done, reused, failed = _cut_all(dataset, cutting, fps or dataset.fps, folder, workers, progress)

    short = f"it has no {cutting.frames} frames in a row at this frame interval that are not blank"
    failed |= {video: short for video, each in done.items() if not each.starts}
    sources = [clip for clip in dataset.clips if clip.video not in failed]
    if not sources:
        folder.abandon()
        raise ValueError("no video gave a clip; {} was left out because {}".format(*min(failed.items())))
    warn_of_left_out(dict(sorted(failed.items())))
    cuts = [(source, done[source.video]) for source in _with_splits(sources, done, val, test)]
    for message in (message for _, each in cuts for message in each.warnings):
        warnings.warn(message, stacklevel=2)
    rows = [replace(source, video=video) for source, each in cuts for video in each.videos]
    left_out = dict(sorted({**dataset.left_out, **failed}.items()))
    write_reports(folder.path, cuts, left_out)
    description = _description(dataset, cutting, [each for _, each in cuts])
    folder.finish(rows, description, {each.key for each in done.values()}, [source.video for source in sources])
    return Summary(rows, left_out, len(cuts), reused, sum(each.blank_frames for each in done.values()))


def _check_counts(limits: Mapping[str, int], values: Sequence[int | None]) -> None:
    for (name, most), value in zip(limits.items(), values, strict=True):
        if value is not None and not 1 <= value <= most:
            raise ValueError(f"{name} must be from 1 to {most}, got {value}")


def _default_shape(dataset: Dataset, frame_interval: int) -> tuple[int, int, int]:
    """Frames, height and width. A prepared or synthetic dataset keeps those of its first clip that can be read."""
    for clip in dataset.clips if dataset.is_clean else ():
        try:
            shapes = [frame.shape for frame in read_frames(dataset.path(clip))][::frame_interval]
        except ValueError:
            continue  # it is named when its turn comes
        return min(len(shapes), MAX_FRAMES), shapes[0][0], shapes[0][1]
    return DEFAULT_FRAMES, DEFAULT_SIDE, DEFAULT_SIDE


def _cut_all(
    dataset: Dataset, cutting: Cutting, fps: float, folder: PreparedFolder, workers: int | None, progress: bool
) -> tuple[dict[str, Cut], int, dict[str, str]]:
    """Returns each video's cut, how many were done before, and why others failed. Decoding releases the GIL."""
    stop = threading.Event()

    def work(clip: Clip) -> tuple[Cut, bool]:
        path = dataset.path(clip)
        annotations = {kind: found for kind in ANNOTATION_KINDS if (found := dataset.annotation(clip, kind))}
        source = Source(path, annotations, frame_rate(path) or fps, bool(dataset.description.get("synthetic")))
        check_fps(source.fps / cutting.framing.frame_interval)
        content = content_digest(path)
        digests = {kind: annotation_digest(found) for kind, found in annotations.items()}
        key = cut_key(clip.video, content, digests, source.fps, source.synthetic, cutting)
        if earlier := folder.finished_cut(key):
            return earlier, True
        folder.keep_cut(result := cut(source, content, key, cutting, folder.path, stop))
        return result, False

    done, reused, failed = {}, 0, {}
    pool = ThreadPoolExecutor(workers or min(os.cpu_count() or 1, _DEFAULT_WORKERS))
    try:
        longest_first = sorted(dataset.clips, key=lambda clip: -dataset.path(clip).lstat().st_size)
        jobs = {pool.submit(work, clip): clip.video for clip in longest_first}
        with progress_bar("Preparing", len(jobs), show=progress) as advance:
            for job in as_completed(jobs):
                try:
                    done[jobs[job]], was_done = job.result()
                    reused += was_done
                except ValueError as error:
                    failed[jobs[job]] = str(error)
                advance(f"{len(failed)} left out" if failed else "")
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    return done, reused, failed


def _with_splits(sources: Sequence[Clip], done: Mapping[str, Cut], val: float | None, test: float | None) -> list[Clip]:
    """Groups that hold copies of one recording count as one, or a copy would be tested on."""
    holders = defaultdict(set)
    for source in sources:
        holders[done[source.video].content].add(source.group)
    joined: dict[str, set[str]] = {}
    for groups in (groups for groups in holders.values() if len(groups) > 1):
        together = groups.union(*(joined.get(group, ()) for group in groups))
        joined |= dict.fromkeys(together, together)
    if joined:
        names = name_some(sorted(joined))
        warnings.warn(f"groups that hold copies of one recording are kept in one split: {names}", stacklevel=3)
    merged = [replace(source, group=min(joined.get(source.group, [source.group]))) for source in sources]
    trained = {source.group for source in merged if source.split == "train"}
    merged = [replace(source, split="train") if source.group in trained else source for source in merged]
    splits = (source.split for source in assign_splits(merged, val, test))
    return [replace(source, split=split) for source, split in zip(sources, splits, strict=True)]


def _description(dataset: Dataset, cutting: Cutting, cuts: Sequence[Cut]) -> dict[str, Any]:
    """What the input's own description says, such as which generator made it, stays."""
    framing = cutting.framing
    interval = framing.frame_interval * dataset.description.get("prepared", {}).get("frame_interval", 1)
    return {
        **dataset.description,
        "fps": statistics.median_low(each.fps for each in cuts),
        "synthetic": all(each.synthetic for each in cuts),
        "prepared": {"height": framing.height, "width": framing.width, "frames": cutting.frames}
        | {"frame_interval": interval},
    }
