"""From a batch of templates to frames, for a pipeline that takes labels and for one that takes depth."""

import warnings
from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch

from colofast.data import Clip, Dataset, attributes_of
from colofast.data.depth_direction import check_depth_direction
from colofast.data.depth_files import read_depth
from colofast.data.framing import FramedClip
from colofast.data.reading import UnusableClip
from colofast.models.depthpilot.depth_estimator import DepthEstimator
from colofast.options import MAX_FRAMES
from colofast.pipelines import Pipeline
from colofast.pipelines.depthpilot.inputs import estimate_depth
from colofast.pipelines.depthpilot.pipeline import DepthPilotPipeline
from colofast.specs import Attributes
from colofast.synthesis.plan import Template


class FromDepth:
    def __init__(
        self,
        pipe: DepthPilotPipeline,
        dataset: Dataset,
        depth_model: str | None = None,
        inverse_depth: bool | None = None,
        **sampling: Any,
    ) -> None:
        config = pipe.model.config
        frames, *size = pipe.clip_size(sampling.get("num_frames"), sampling.get("height"), sampling.get("width"))
        self._frames, self._dataset, self._inverse = frames, dataset, inverse_depth
        self._pipe = pipe
        self._sampling: dict[str, Any] = sampling | {"num_frames": self._frames}

        interval = dataset.fps / pipe.fps  # a whole number, if the model was trained on these clips
        interval = max(round(interval), 1) if abs(interval - round(interval)) < 0.01 else 1
        self._framing = dataset.framing(size[0], size[1], interval)
        self._estimator = DepthEstimator.load(depth_model).to(pipe.device) if depth_model and config.pda else None
        self._reads_depth = config.pda and self._estimator is None
        if self._reads_depth and not any(dataset.annotation(clip, "depth") for clip in dataset.clips):
            raise ValueError(f"{dataset.root} has no depth; put it in its folder depth, or give --depth-model")
        if self._reads_depth and not dataset.is_clean:
            check_depth_direction(dataset, dataset.clips, inverse_depth)

    def frozen_parts(self) -> dict[str, torch.nn.Module]:
        return {"depth_model": self._estimator} if self._estimator else {}

    def is_usable(self, clip: Clip) -> bool:
        """Reads it, so that a bad clip is passed over now and does not stop the work hours in."""
        try:
            self._read(clip)
        except ValueError as error:
            warnings.warn(f"left out, because {error}", stacklevel=2)
            return False
        return True

    def __call__(self, templates: Sequence[Template], generators: list[torch.Generator]) -> np.ndarray:
        images: list[Any] = []
        depths: list[Any] = []
        for frames, depth in (self._read(template.source) for template in templates if template.source):
            images.append(frames[0])
            depths.append(depth if self._estimator is None else estimate_depth(self._estimator, frames, self._inverse))
        given = depths if self._pipe.model.config.pda else None
        return self._pipe(given, images, generator=generators, progress=False, **self._sampling).frames

    def _read(self, clip: Clip) -> tuple[np.ndarray, np.ndarray | None]:
        framed = FramedClip(self._dataset.path(clip), self._framing, clip.span)
        items: Any = framed.frames()
        if self._reads_depth:
            if (path := self._dataset.annotation(clip, "depth")) is None:
                raise UnusableClip(f"{framed.path} has no depth")
            items = framed.annotated(items, read_depth(path, bool(self._inverse)), path)
        if not (start := next((run for run in framed.runs(items, self._frames) if len(run) == self._frames), None)):
            raise UnusableClip(f"{framed.path} has no {self._frames} usable frames in a row, which a clip takes")
        _, frames, *depth = map(np.stack, zip(*start, strict=True))
        return frames, depth[0] if depth else None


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
