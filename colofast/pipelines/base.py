"""What every pipeline shares: its result, moving it, and reading the arguments of a call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from colofast.pipelines.labels import Attributes, Label, label_indices

MAX_PIXELS = 2**32  # of one call's frames together, which is 12 GiB


@dataclass(frozen=True)
class Clips:
    frames: np.ndarray  # uint8 (clips, frames, height, width, 3)
    latents: Tensor  # on the model's device: fp32 (clips, frames, channels, h, w), or EndoGen's (clips, tokens)
    fps: float


class Pipeline(ABC):
    """A model with its frozen parts. Calling it gives `Clips`."""

    GPU_DTYPE: ClassVar = torch.float16
    SAMPLERS: ClassVar[tuple[str, ...]] = ()  # what a call takes as `sampler`, the default first
    model: Any
    fps: float

    @classmethod
    @abstractmethod
    def from_folder(cls, folder: Path) -> Self:
        """In fp32 on the CPU. A subclass takes a keyword for each frozen part that `load` may replace."""

    @abstractmethod
    def save_pretrained(self, folder: str | Path, overwrite: bool = False) -> None: ...

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Clips: ...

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

    def to(self, device: str | torch.device | torch.dtype | None = None, dtype: torch.dtype | None = None) -> Self:
        """Move in place. Unless a dtype is given, a move to a GPU makes it `GPU_DTYPE` and a move to the CPU fp32."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        device = self.device if device is None else torch.device(device)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"cannot use {device}: PyTorch finds no CUDA device")
        if dtype is None and device.type != self.device.type:
            dtype = self.GPU_DTYPE if device.type == "cuda" else torch.float32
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


def sampling_bar(steps: Iterable[Any] | None, show: bool, unit: str = "step", total: int | None = None) -> tqdm:
    """A progress bar that shows only on a terminal."""
    return tqdm(steps, total=total, desc="Sampling", unit=unit, leave=False, disable=None if show else True)


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Puts `advice`, on which arguments to lower, ahead of torch's account of running out of GPU memory."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.args = (f"out of memory on the GPU; {advice}. {error}",)
        raise
