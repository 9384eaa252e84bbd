"""From a dataset to the encoded clips that a run trains on."""

import hashlib
import json
import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from colofast.data import Clip, Dataset, EncodedClip, LatentCache, attributes_of
from colofast.data.dataset import name_some
from colofast.training.progress import progress_bar

logger = logging.getLogger(__name__)

EncodedClips = list[tuple[Clip, EncodedClip]]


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
        logger.info("%d training clips, %d held out", len(self.training), len(self.held_out))
        for name, values in self.attributes.items():
            counts = Counter(clip.labels.get(name) for clip, _ in self.training)
            logger.info("%s: %s", name, name_some([f"{value} ({counts[value]})" for value in values], limit=12))


def encode_clips(
    dataset: Dataset,
    training: Sequence[Clip],
    held_out: Sequence[Clip],
    cache: LatentCache,
    frames: int,
    progress: bool,
) -> TrainingClips:
    """Encodes what the cache lacks, and leaves out clips with fewer than `frames` frames."""
    encoded = {}
    frames_encoded = 0
    with progress_bar("Encoding", len(training) + len(held_out), show=progress) as advance:

        def encode_and_count(chunk: np.ndarray, *depth: np.ndarray) -> Any:  # one long video can take most of the time
            nonlocal frames_encoded
            frames_encoded += len(chunk)
            advance(f"{frames_encoded} new frames", items=0)
            return cache.encode(chunk, *depth)

        for clip in (*training, *held_out):
            depth = dataset.annotation(clip, "depth") if cache.read_depth else None
            encoded[clip.video] = replace(cache, encode=encode_and_count).get(dataset.path(clip), depth)
            advance(f"{frames_encoded} new frames")
    longest = max(encoded[clip.video].frames for clip in training)
    if longest < frames:
        raise ValueError(f"no training clip gives {frames} frames; the longest gives {longest}, so lower --frames")
    if short := [video for video, clip in encoded.items() if clip.frames < frames]:
        warnings.warn(f"left out clips with fewer than {frames} frames: {name_some(short)}", stacklevel=2)

    def long_enough(clips: Sequence[Clip]) -> EncodedClips:
        return [(clip, encoded[clip.video]) for clip in clips if encoded[clip.video].frames >= frames]

    return TrainingClips(long_enough(training), long_enough(held_out))
