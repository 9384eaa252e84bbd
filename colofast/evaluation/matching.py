"""Brings the real and the synthetic clips to one length and size, since a score is moved by both."""

import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from colofast.data import Dataset, attributes_of, read_frames
from colofast.data.framing import Framing
from colofast.data.labels import name_some
from colofast.data.reading import UnusableClip
from colofast.evaluation.clips import PAPERS_FRAMES, ClipSet
from colofast.evaluation.naming import Note
from colofast.options.evaluation import EvaluationOptions
from colofast.progress import progress_bar

_SIZE_SAMPLES = 25


def matching_clips(
    real: Dataset, synthetic: Dataset, settings: EvaluationOptions, notes: list[str], progress: bool = False
) -> tuple[ClipSet, ClipSet]:
    """By default at the synthetic clips' size, and at a length that half of each set reaches. Adds to `notes`."""
    size = (settings.height, settings.width) if settings.height and settings.width else _usual_size(synthetic)
    most = settings.frames or PAPERS_FRAMES
    framing = real.framing(*size, settings.frame_interval, settings.clean, settings.crop, settings.screen)
    sets = {
        "real": ClipSet(real, real.clips, most, framing),
        "synthetic": ClipSet(synthetic, synthetic.clips, most, Framing(*size, clean=False)),
    }
    with progress_bar("Measuring clips", len(real.clips) + len(synthetic.clips), show=progress) as step:
        lengths = {kind: _lengths(clips, notes, step) for kind, clips in sets.items()}
    frames = settings.frames or min(statistics.median_high(found.values()) for found in lengths.values())

    for kind, found in lengths.items():
        if max(found.values()) < frames:
            raise ValueError(f"no {kind} clip has {frames} frames; use --frames {max(found.values())} or fewer")
        if short := [video for video, length in found.items() if length < frames]:
            notes.append(Note(f"These {kind} clips have under {frames} frames and are not scored: {{}}.", short))
        rows = [row for row in sets[kind].rows if found.get(row.name, 0) >= frames]
        sets[kind] = replace(sets[kind], rows=rows, frames=frames)
    if not math.isclose(sets["real"].fps, synthetic.fps, rel_tol=0.05):
        notes.append(
            f"The real clips are read at {sets['real'].fps:g} frames a second and the synthetic at "
            f"{synthetic.fps:g}. --frame-interval can bring the real ones in line."
        )
    if lone := sorted(attributes_of(real.clips).keys() ^ attributes_of(synthetic.clips).keys()):
        notes.append(f"Only one of the two sets has these attributes, so they get no scores: {name_some(lone)}.")
    return sets["real"], sets["synthetic"]


def _usual_size(dataset: Dataset) -> tuple[int, int]:
    sizes = []
    for clip in dataset.clips[:: math.ceil(len(dataset.clips) / _SIZE_SAMPLES)]:
        with suppress(UnusableClip):  # it is named when it is measured
            sizes.append(next(read_frames(dataset.path(clip))).shape[:2])
    if not sizes:
        raise ValueError(f"cannot read the clips in {dataset.root}; generate them again")
    return statistics.mode(sizes)


def _lengths(clips: ClipSet, notes: list[str], step: Callable[[], None]) -> dict[str, int]:
    """Of the clips that can be read, counted no further than `clips.frames`."""
    lengths = {}
    for index, row in enumerate(clips.rows):
        with suppress(UnusableClip):
            if length := len(clips[index]):
                lengths[row.name] = length
        step()
    if not lengths:
        raise ValueError(
            f"no clip in {clips.dataset.root} can be used: each is damaged, blank, screened out or smaller than --crop"
        )
    if damaged := [row.name for row in clips.rows if row.name not in lengths]:
        notes.append(
            Note("These clips are damaged, blank, screened out or smaller than --crop, and not scored: {}.", damaged)
        )
    return lengths
