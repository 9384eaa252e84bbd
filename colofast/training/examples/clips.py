"""From a dataset to the encoded clips that a run trains on."""

import hashlib
import json
import logging
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object

from colofast.data import Clip, Dataset, EncodedClip, LatentCache, attributes_of
from colofast.data.cache import ScreenedOut
from colofast.data.dataset import warn_of_left_out
from colofast.data.labels import name_some
from colofast.data.reading import UnusableClip
from colofast.data.screening import Dropped, as_left_out, check_most_stay
from colofast.progress import progress_bar

logger = logging.getLogger(__name__)

EncodedClips = list[tuple[Clip, EncodedClip]]  # a clip with gaps or cuts in it has an entry for each unbroken part


@dataclass(frozen=True)
class TrainingClips:
    training: EncodedClips
    held_out: EncodedClips

    @property
    def attributes(self) -> dict[str, tuple[str, ...]]:
        return attributes_of(clip for clip, _ in self.training)

    def sample_labels(self, count: int) -> list[dict[str, str]]:
        """Labels for sample clips: the commonest combinations in turn."""
        commonest = Counter(tuple(clip.labels.items()) for clip, _ in self.training).most_common(count)
        return [dict(commonest[number % len(commonest)][0]) for number in range(count)]

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps, to tell whether it resumes on the same data, and whose data that was."""
        contents = json.dumps([(encoded.content, clip.labels) for clip, encoded in self.training], sort_keys=True)
        return {
            "clips": hashlib.sha256(contents.encode()).hexdigest(),
            "training_groups": sorted({clip.group for clip, _ in self.training}),
            "held_out_groups": sorted({clip.group for clip, _ in self.held_out}),
        }

    def describe(self) -> None:
        training, held_out = ({clip.name: clip for clip, _ in part} for part in (self.training, self.held_out))
        logger.info("%d training clips, %d held out", len(training), len(held_out))
        for name, values in self.attributes.items():
            counts = Counter(clip.labels.get(name) for clip in training.values())
            logger.info("%s: %s", name, name_some([f"{value} ({counts[value]})" for value in values], limit=12))


def encode_clips(
    dataset: Dataset,
    training: Sequence[Clip],
    held_out: Sequence[Clip],
    cache: LatentCache,
    frames: int,
    accelerator: Accelerator,
    progress: bool,
) -> TrainingClips:
    """Encodes what the cache lacks. Leaves out damaged clips, and those with fewer than `frames` frames in a row."""
    # Each machine may have a cache of its own, so its processes share all the clips between them.
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if accelerator.num_processes > 1 else 1
    own = [*training, *held_out][accelerator.local_process_index % local_processes :: local_processes]
    results = gather_object(list(_encode_each(dataset, own, cache, progress)))
    outcomes, dropped = ({result[0]: result[place] for result in results} for place in (1, 2))
    kept_frames = sum(outcome.frames for outcome in outcomes.values() if not isinstance(outcome, str))
    check_most_stay((each for own in dropped.values() for each in own), kept_frames)
    failed = {video: outcome for video, outcome in outcomes.items() if isinstance(outcome, str)}
    parts = {
        video: replace(outcome, path=cache.folder / outcome.path.name).unbroken_parts()
        for video, outcome in outcomes.items()
        if video not in failed
    }
    longest = max((part.frames for clip in training for part in parts.get(clip.name, ())), default=0)
    if not longest:
        raise ValueError(f"no training clip can be used: {failed[training[0].name]}")
    if longest < frames:
        raise ValueError(f"no training clip gives {frames} frames; the longest gives {longest}, so lower --frames")
    warn_of_left_out({name: why for name, why in failed.items() if not dropped[name]} | as_left_out(dropped))
    if short := [video for video, each in parts.items() if max(part.frames for part in each) < frames]:
        warnings.warn(f"left out clips with fewer than {frames} frames: {name_some(short)}", stacklevel=2)

    def long_enough(clips: Sequence[Clip]) -> EncodedClips:
        return [(clip, part) for clip in clips for part in parts.get(clip.name, ()) if part.frames >= frames]

    return TrainingClips(long_enough(training), long_enough(held_out))


def _encode_each(
    dataset: Dataset, clips: Sequence[Clip], cache: LatentCache, progress: bool
) -> Iterator[tuple[str, EncodedClip | str, Sequence[Dropped]]]:
    """Each clip's name with its encoding, or with why it has none, and the frames that screening dropped."""
    frames_encoded = 0
    with progress_bar("Encoding", len(clips), show=progress) as advance:

        def encode_and_count(chunk: np.ndarray, *depth: np.ndarray) -> Any:  # one long video can take most of the time
            nonlocal frames_encoded
            frames_encoded += len(chunk)
            advance(f"{frames_encoded} new frames", items=0)
            return cache.encode(chunk, *depth)

        for clip in clips:
            depth = dataset.annotation(clip, "depth") if cache.read_depth else None
            masks = dataset.annotation(clip, "masks") if cache.framing.scenes else None  # only raw clips are cropped
            try:
                encoded = replace(cache, encode=encode_and_count).get(dataset.path(clip), depth, clip.span, masks)
                yield clip.name, encoded, encoded.dropped
            except UnusableClip as error:
                yield clip.name, str(error), error.dropped if isinstance(error, ScreenedOut) else ()
            advance(f"{frames_encoded} new frames")
