"""From a batch of templates to frames, for a pipeline that takes labels and for one that takes depth."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch

from colofast.data import Clip, Dataset, attributes_of
from colofast.options.reading import MAX_FRAMES
from colofast.pipelines import Pipeline
from colofast.specs.config import Attributes
from colofast.synthesis.from_depth import FromDepth
from colofast.synthesis.plan import Template


class Maker(Protocol):
    def is_usable(self, clip: Clip) -> bool: ...

    def frozen_parts(self) -> dict[str, torch.nn.Module]:
        """Those that it uses beside the pipeline's."""

    def __call__(self, templates: Sequence[Template], generators: list[torch.Generator]) -> np.ndarray:
        """uint8 (clips, frames, height, width, 3)."""


class FromLabels:
    def __init__(self, pipe: Pipeline, num_frames: int | None = None, **sampling: Any) -> None:
        if num_frames is not None and not 1 <= num_frames <= MAX_FRAMES:
            raise ValueError(f"a dataset's clips have from 1 to {MAX_FRAMES} frames, not {num_frames}")
        self._pipe, self._frames, self._sampling = pipe, num_frames, sampling

    def is_usable(self, clip: Clip) -> bool:
        return True  # it lends only its labels

    def frozen_parts(self) -> dict[str, torch.nn.Module]:
        return {}

    def __call__(self, templates: Sequence[Template], generators: list[torch.Generator]) -> np.ndarray:
        pipe, labels = self._pipe, [template.labels for template in templates]
        if pipe.needs_stream(self._frames):
            return np.stack(list(map(self._streamed, labels, generators)))
        return pipe(labels, num_frames=self._frames, generator=generators, progress=False, **self._sampling).frames

    def _streamed(self, label: Any, generator: torch.Generator) -> np.ndarray:
        with self._pipe.stream(label, generator=generator, **self._sampling) as stream:
            return np.stack(list(islice(stream, self._frames)))


def label_attributes(pipe: Pipeline, source: Dataset | None) -> Attributes:
    """The labels that a dataset from this pipeline can have. DepthPilot has none of its own."""
    if not pipe.spec.follows_depth:
        return pipe.model.config.classes
    if source is None:
        raise ValueError("DepthPilot takes depth, a reference frame and labels from real clips; give --source DATASET")
    return attributes_of(source.clips)


def maker_for(pipe: Any, source: Dataset | None, **sampling: Any) -> Maker:
    if source is None or not pipe.spec.follows_depth:
        return FromLabels(pipe, **sampling)
    return FromDepth(pipe, source, **sampling)
