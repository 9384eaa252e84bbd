"""What every pipeline shares: its result, moving it, and reading the arguments of a call."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from colofast.devices import check_device
from colofast.pipelines.labels import Label, label_indices
from colofast.specs import Attributes, ModelSpec, spec_of
from colofast.store import SavedModel, save_model

MAX_PIXELS = 2**32  # of one call's frames together, which is 12 GiB


@dataclass(frozen=True)
class Clips:
    """What a pipeline returns.

    Attributes:
        frames: uint8 (clips, frames, height, width, 3).
        latents: On the model's device: fp32 (clips, frames, channels, h, w), or EndoGen's (clips, tokens).
        fps: The rate at which the frames play.
    """

    frames: np.ndarray
    latents: Tensor
    fps: float


class Pipeline(ABC):
    """A model with its frozen parts. Calling it gives `Clips`."""

    model: Any
    fps: float
    _fp8 = False

    @classmethod
    @abstractmethod
    def from_saved(cls, saved: SavedModel) -> Self:
        """Loads the frozen parts that `saved` names."""

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Clips:
        """The commands pass `height`, `width`, `num_frames`, `num_clips`, `generator`, `progress`, any `label`, and
        the spec's sampling options."""

    def stream(self, *args: Any, **kwargs: Any) -> Any:
        """Frames without end, from a model that can: see `ColoDiffPipeline.stream`."""
        raise ValueError(f"{self.spec.name} does not stream; call it, or use `colofast generate`, for its clips")

    def part_names(self) -> dict[str, str | None]:
        """The folder or Hub id of each frozen part."""
        return {}

    def save_pretrained(self, folder: str | Path, overwrite: bool = False, *, adapter: bool = False) -> None:
        """Saves the model in its present dtype. Frozen parts are recorded by name, not copied.

        Args:
            folder: Gets config.json and model.safetensors. Its other files are left alone.
            overwrite: Whether a model that is there may be replaced.
            adapter: For DepthPilot, whether to leave out its base's UNet.
        """
        save_model(folder, self.model, self.fps, overwrite, adapter=adapter, **self.part_names())

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.model)

    @property
    def fp8(self) -> bool:
        """Whether the large linear layers run in fp8, which changes the frames a little. The model is not altered."""
        return self._fp8

    @fp8.setter
    def fp8(self, enabled: bool) -> None:
        if enabled and not self.spec.fp8:
            raise ValueError(f"{self.spec.name} does not run in fp8; leave out --fp8 (fp8=True)")
        if enabled:
            self.model.check_fp8()
        self._fp8 = enabled

    def needs_stream(self, frames: int | None) -> bool:
        """Whether a clip of this length is better made a window at a time."""
        return self.spec.streams and (frames or 0) > self.model.config.frames

    def warn_if_untrained(self, trained: tuple[int, ...], asked: tuple[int, ...]) -> None:
        """Both are (frames, height, width)."""
        if asked != trained:
            warnings.warn(
                f"this model was trained on {trained[0]} frames of {trained[2]}x{trained[1]}, so expect poor video; "
                f"fine-tune it with `colofast train {self.spec.command} VIDEOS --init MODEL "
                f"--size {asked[2]}x{asked[1]} --frames {asked[0]} -o RUN`",
                stacklevel=3,
            )

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    def frozen_parts(self) -> dict[str, nn.Module]:
        """The modules besides the model, such as its VAE."""
        held = {name: part for name, part in vars(self).items() if isinstance(part, nn.Module)}
        return {name: part for name, part in held.items() if self.model not in part.modules()}

    def gpu_dtype(self, device: torch.device) -> torch.dtype:
        """The precision that it runs in on that GPU, unless another is asked for."""
        return torch.float16

    def to(self, device: str | torch.device | torch.dtype | None = None, dtype: torch.dtype | None = None) -> Self:
        """Move in place. Unless a dtype is given, a move to a GPU makes it `gpu_dtype` and a move to the CPU fp32."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        device = self.device if device is None else torch.device(device)
        check_device(device)
        if dtype is None and device.type != self.device.type:
            dtype = self.gpu_dtype(device) if device.type == "cuda" else torch.float32
        self._move(device, dtype)
        return self

    def _move(self, device: torch.device, dtype: torch.dtype | None) -> None:
        """Moves each module that the pipeline holds. A subclass with CUDA graphs drops them here too."""
        for part in vars(self).values():
            if isinstance(part, nn.Module):
                part.to(device, dtype)


def count_clips(num_clips: int | None, *arguments: Any) -> int:
    """`num_clips`, or else the length of the first argument that has an entry for each clip, or else 1."""
    if num_clips is not None:
        return num_clips
    return next((len(x) for x in arguments if isinstance(x, Sequence | Tensor) and not isinstance(x, str)), 1)


def check_clip_count(clips: int, frames: int, height: int, width: int) -> None:
    most = MAX_PIXELS // (frames * height * width)
    if not 1 <= clips <= most:
        raise ValueError(f"one call makes from 1 to {most} clips of this size, not {clips}")


def check_guidance(guidance_scale: float) -> None:
    if not math.isfinite(guidance_scale):
        raise ValueError(f"guidance_scale must be a finite number, not {guidance_scale}")


def clip_labels(label: Label | Sequence[Label], clips: int, attributes: Attributes) -> list[list[int]]:
    """Each clip's indices, from one label for all or from a list with one for each."""
    each: Sequence[Any] = label if isinstance(label, list | tuple) else [label] * clips
    if len(each) != clips:
        raise ValueError(f"got {len(each)} labels for {clips} clips; give one, or one for each")
    return [label_indices(own, attributes) for own in each]
