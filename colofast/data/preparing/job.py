"""Cuts every recording, side by side, then divides the clips into splits and writes the table."""

import functools
import statistics
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from colofast.data.cache import annotation_digest, content_digest
from colofast.data.dataset import Dataset, open_dataset, warn_of_left_out
from colofast.data.depth_direction import check_depth_direction
from colofast.data.finding import ANNOTATION_KINDS
from colofast.data.holdout import check_shares
from colofast.data.labels import Clip, attributes_of, name_some
from colofast.data.preparing.cutting import Cut, Cutting, Source, cut, cut_key
from colofast.data.preparing.folder import PreparedFolder
from colofast.data.preparing.splits import lasting_splits, marks
from colofast.data.preparing.summary import Summary, write_reports
from colofast.data.reading import frame_rate, natural_key, read_frames
from colofast.data.screening import as_left_out, check_most_stay
from colofast.data.writing import check_fps
from colofast.options import MAX_FRAMES, PrepareOptions
from colofast.outputs import check_apart, holding_output
from colofast.progress import progress_bar
from colofast.workers import default_workers

DEFAULT_SIDE, DEFAULT_FRAMES = 256, 16  # the largest that the three papers train at


@holding_output
def prepare(
    videos: str | Path,
    output: str | Path,
    *,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Summary:
    """Cuts recordings into a dataset at `output`, or finishes or updates the one that an earlier call wrote there.

    Args:
        videos: Class folders, videos with a label table, or a public dataset.
        output: The dataset's folder.
        overwrite: Whether to replace what other settings gave.
        progress: Whether to show a progress bar.
        **options: Those of `colofast prepare`, with underscores, and `height` and `width` for `--size`.

    Returns:
        The clips, and what was left out.
    """
    asked = PrepareOptions(**options)
    fps, val, test, interval = asked.fps, asked.val, asked.test, asked.frame_interval
    check_shares(val, test)
    dataset = open_dataset(videos, **asked.for_opening(), stills=asked.frames == 1, fps=fps)
    for kind, place in ("masks", asked.masks), ("depth", asked.depth):
        dataset = dataset.with_annotations(kind, Path(place)) if place else dataset
    recordings = [*dataset.clips, *dataset.unreadable]
    check_apart(output, [dataset.root, asked.labels, asked.masks, asked.depth, *map(dataset.path, recordings)])
    check_fps((dataset.fps if fps is None else fps) / interval)
    if not dataset.description:  # stored depth has been turned the right way
        check_depth_direction(dataset, dataset.clips, asked.inverse_depth)

    frames, height, width = _default_shape(dataset, interval)
    size = asked.height or height, asked.width or width
    framing = dataset.framing(*size, interval, asked.clean, asked.crop, asked.screen)
    cutting = Cutting(framing, asked.frames or frames, asked.lossless, bool(asked.inverse_depth))
    settings = asdict(cutting)
    settings = settings.pop("framing") | settings | {"fps": fps, "val": val, "test": test}
    del settings["scenes"]  # it follows from `clean`
    folder = PreparedFolder(Path(output), settings, [clip.video for clip in recordings], overwrite)
    earlier = folder.earlier_splits()
    lasting_splits(dataset.clips, {}, earlier, val, test)  # so that what is wrong with them shows before the slow work
    folder.begin()
    done, reused, failed = _cut_all(dataset, cutting, fps or dataset.fps, folder, asked.workers, progress)
    try:
        dropped = {clip.name: done[clip.name].dropped for clip in dataset.clips if clip.name in done}
        check_most_stay(
            (each for own in dropped.values() for each in own), sum(each.kept_frames for each in done.values())
        )
        sources, left_out = _gather(dataset, cutting, folder, done, failed, overwrite)
    except ValueError:
        folder.abandon()
        raise
    warn_of_left_out({name: why for name, why in left_out.items() if name not in dataset.left_out})

    contents = {source.video: done[source.name].content for source in sources}
    cuts = [(source, done[source.name]) for source in lasting_splits(sources, contents, earlier, val, test)]
    splits = earlier | {mark: source.split for source, each in cuts for mark in marks(source, each.content)}
    rows = [replace(source, video=video, span=None) for source, each in cuts for video in each.videos]
    write_reports(folder.path, cuts, left_out, cutting.frames)
    description = _description(dataset, cutting, [each for _, each in cuts])
    description["prepared"]["attributes"] = list(attributes_of(rows))
    folder.finish(rows, description, {each.key for each in done.values()}, list(contents), splits)
    return Summary(rows, left_out, len(contents), reused, sum(each.blank_frames for each in done.values()))


def _gather(
    dataset: Dataset,
    cutting: Cutting,
    folder: PreparedFolder,
    done: dict[str, Cut],
    failed: Mapping[str, str],
    overwrite: bool,
) -> tuple[list[Clip], dict[str, str]]:
    """The recordings that have clips, and all that is left out. Adds to `done` the earlier cuts of those gone bad."""
    recordings = [*dataset.clips, *dataset.unreadable]
    short = f"it has no {cutting.frames} usable frames in a row, in one scene, at this frame interval"
    dropped = {name: each.dropped for name, each in done.items()}
    failed = {**failed, **{name: short for name, each in done.items() if not each.starts}}
    failed |= {clip.name: dataset.left_out[clip.video] for clip in dataset.unreadable}
    # What screening has emptied did not go bad: its earlier clips are what must not be kept.
    if kept := folder.earlier_cuts([clip for clip in recordings if clip.name in failed and not dropped.get(clip.name)]):
        warnings.warn(
            f"these videos give no clips now, so their earlier ones stay: {name_some(sorted(kept))}", stacklevel=3
        )
    earlier = {} if overwrite else folder.earlier_cuts([clip for clip in dataset.clips if clip.name not in failed])
    if longer := {name: each for name, each in earlier.items() if _is_cut_short(done[name], each)}:
        listed = name_some(sorted(longer))
        warnings.warn(f"these videos now end early, so their clips stay unless you --overwrite: {listed}", stacklevel=3)
    done |= kept | longer
    emptied = {name for name, each in done.items() if each.dropped and not each.kept_frames}  # listed by its frames
    left_out = {**dataset.left_out, **failed, **as_left_out(dropped)}
    left_out = {name: left_out[name] for name in sorted(left_out.keys() - kept.keys() - emptied)}
    sources = [clip for clip in recordings if clip.name in kept or clip.name not in failed]
    if not sources:
        name = min(as_left_out(dropped) or failed)
        raise ValueError(f"no video gave a clip; {name} was left out because {left_out[name]}")
    return sorted(sources, key=lambda clip: natural_key(clip.video)), left_out


def _is_cut_short(now: Cut, before: Cut) -> bool:
    """Whether it is another file, which begins as the earlier did and gives fewer clips."""
    same_start = not before.looks or np.allclose(now.looks[0], before.looks[0], atol=0.01)
    return now.content != before.content and len(now.starts) < len(before.starts) and same_start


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
    stop, framing = threading.Event(), cutting.framing
    content_of, annotation_of = map(functools.cache, (content_digest, annotation_digest))  # once for all spans

    def work(clip: Clip) -> tuple[Cut, bool]:
        path = dataset.path(clip)
        annotations = {kind: found for kind in ANNOTATION_KINDS if (found := dataset.annotation(clip, kind))}
        synthetic = bool(dataset.description.get("synthetic"))
        source = Source(path, annotations, frame_rate(path) or fps, synthetic, clip.span)
        check_fps(source.fps / framing.frame_interval)
        content = content_of(path)
        digests = {kind: annotation_of(found) for kind, found in annotations.items()}
        key = unscreened = cut_key(clip.video, content, digests, source.fps, source.synthetic, cutting)
        if framing.scenes or framing.screen != "none" or clip.span:
            key = cut_key(unscreened, framing.screen, framing.scenes, clip.span)
        if earlier := folder.finished_cut(key):
            return earlier, True
        result = cut(source, content, key, cutting, folder.path, stop)
        # Clips that screening leaves as they were keep their names, so that a run on them can still resume.
        earlier = folder.finished_cut(unscreened) if key != unscreened else None
        if is_same := bool(earlier and (earlier.starts, earlier.crop) == (result.starts, result.crop)):
            result = replace(result, key=unscreened)
        folder.keep_cut(key, result)
        return result, is_same

    done, reused, failed = {}, 0, {}
    pool = ThreadPoolExecutor(workers or default_workers())
    try:
        longest_first = sorted(dataset.clips, key=lambda clip: -dataset.path(clip).lstat().st_size)
        jobs = {pool.submit(work, clip): clip.name for clip in longest_first}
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


def _description(dataset: Dataset, cutting: Cutting, cuts: Sequence[Cut]) -> dict[str, Any]:
    """What the input's own description says, such as which generator made it, stays."""
    framing = cutting.framing
    interval = framing.frame_interval * dataset.description.get("prepared", {}).get("frame_interval", 1)
    return {
        **dataset.description,
        "fps": statistics.median_low(each.fps for each in cuts),
        "synthetic": all(each.synthetic for each in cuts),
        "prepared": {"height": framing.height, "width": framing.width, "frames": cutting.frames}
        | {"frame_interval": interval, "screen": dataset.description.get("prepared", {}).get("screen", framing.screen)},
    }
