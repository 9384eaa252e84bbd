"""Sampling ColoDiff: labels in, uint8 frames out."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from colofast.models import ColoDiff, FrameCodec, latent_size
from colofast.pipelines.labels import Label, label_indices
from colofast.pipelines.storage import save_model
from colofast.sampling import Generators, GraphCache, Step, draw_noise, guided, plan_steps

MAX_FRAMES = 256
MAX_PIXELS = 2**32  # of one call's frames together, which is 12 GiB
# (pipeline, step index, timestep, {"latents": ...}); it may return a dictionary with new latents.
Callback = Callable[[Any, int, int, dict[str, Tensor]], Mapping[str, Tensor] | None]


@dataclass(frozen=True)
class Clips:
    frames: np.ndarray  # uint8 (clips, frames, height, width, 3)
    latents: Tensor  # fp32 (clips, frames, channels, h, w), on the model's device
    fps: float


class ColoDiffPipeline:
    """A model and its VAE. On a GPU, each denoising pass and each decoded chunk replays a CUDA graph."""

    def __init__(self, model: ColoDiff, codec: FrameCodec, fps: float = 8.0, *, cuda_graphs: bool = True) -> None:
        if model.config.channels != codec.channels:
            raise ValueError(f"the model takes {model.config.channels} channels, and {codec.name} has {codec.channels}")
        self.model, self.codec, self.fps = model, codec, fps
        self.cuda_graphs = cuda_graphs
        self.model_graphs, self.decoder_graphs = GraphCache(), GraphCache()

    @property
    def device(self) -> torch.device:
        return self.model.pos_embed.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.pos_embed.dtype

    def to(self, device: str | torch.device | torch.dtype | None = None, dtype: torch.dtype | None = None) -> Self:
        """Move in place. Unless a dtype is given, a move to a GPU makes it fp16 and a move to the CPU fp32."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        device = self.device if device is None else torch.device(device)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"cannot use {device}: PyTorch finds no CUDA device")
        if dtype is None and device.type != self.device.type:
            dtype = torch.float16 if device.type == "cuda" else torch.float32
        for module, graphs in (self.model, self.model_graphs), (self.codec, self.decoder_graphs):
            graphs.clear()
            module.to(device, dtype)
        return self

    def save_pretrained(self, folder: str | Path, overwrite: bool = False) -> None:
        """Save the model in its present dtype. The VAE is recorded by name, not copied."""
        save_model(folder, self.model, self.codec.name, self.fps, overwrite)

    @torch.no_grad()
    def __call__(
        self,
        label: Label | Sequence[Label] = None,
        *,
        height: int | None = None,
        width: int | None = None,
        num_frames: int | None = None,
        num_inference_steps: int = 10,
        guidance_scale: float = 1.0,
        sampler: str = "ddim",
        num_clips: int | None = None,
        generator: Generators = None,
        latents: Tensor | None = None,
        callback_on_step_end: Callback | None = None,
        progress: bool = True,
    ) -> Clips:
        """Generate clips. `label` is a value, a dictionary by attribute, or a list with one of those for each clip.

        The size and the number of frames default to those of `latents`, the starting noise, or else to the model's own.
        """
        config = self.model.config
        steps = plan_steps(num_inference_steps, sampler, config.prediction)
        if not math.isfinite(guidance_scale):
            raise ValueError(f"guidance_scale must be a finite number, not {guidance_scale}")
        per_clip = list(label) if isinstance(label, list | tuple) else None
        if num_clips is None:
            sized = (x for x in (per_clip, latents, generator) if isinstance(x, Sequence | Tensor))
            num_clips = next(map(len, sized), 1)
        shape = self._latent_shape(num_clips, num_frames, height, width, latents)
        if per_clip is not None and len(per_clip) != num_clips:
            raise ValueError(f"got {len(per_clip)} labels for {num_clips} clips; give one, or one for each")
        labels = [label_indices(own, config.attributes) for own in per_clip or [label] * num_clips]  # type: ignore[list-item]

        start = draw_noise(shape, generator, self.device) if latents is None else latents.to(self.device, torch.float32)
        bar = tqdm(steps, desc="Sampling", unit="step", leave=False, disable=None if progress else True)
        with torch.autocast(self.device.type, enabled=False), bar:  # a caller's autocast would freeze into the graphs
            clean = self._denoise(start, labels, bar, guidance_scale, generator, callback_on_step_end)
            frames = self._decode(clean)
        if not clean.isfinite().all():
            raise ValueError(f"sampling gave NaN or infinity: the weights are damaged, or overflow {self.dtype}")
        return Clips(frames, clean, self.fps)

    def _latent_shape(
        self, clips: int, frames: int | None, height: int | None, width: int | None, latents: Tensor | None
    ) -> tuple[int, ...]:
        config, scale = self.model.config, self.codec.downscale
        trained = (config.frames, config.latent_size[0] * scale, config.latent_size[1] * scale)
        default = trained
        if latents is not None and latents.ndim == 5:
            default = (latents.shape[1], latents.shape[3] * scale, latents.shape[4] * scale)
        frames, height, width = (d if x is None else x for x, d in zip((frames, height, width), default, strict=True))

        shape = (clips, frames, config.channels, *latent_size(height, width, scale, config.patch_size))
        if not 1 <= frames <= MAX_FRAMES:
            raise ValueError(f"the number of frames must be from 1 to {MAX_FRAMES}, not {frames}")
        if not 1 <= clips <= (most := MAX_PIXELS // (frames * height * width)):
            raise ValueError(f"one call makes from 1 to {most} clips of this size, not {clips}")
        if latents is not None and latents.shape != shape:
            raise ValueError(f"latents must be shaped {shape}, not {tuple(latents.shape)}")
        if (frames, height, width) != trained:
            warnings.warn(
                f"this model was trained on {trained[0]} frames of {trained[2]}x{trained[1]}, so expect poor video; "
                "fine-tune it with "
                f"`colofast train colodiff VIDEOS --init MODEL --size {width}x{height} --frames {frames} -o RUN`",
                stacklevel=4,
            )
        return shape

    def _denoise(
        self,
        latents: Tensor,
        labels: list[list[int]],
        steps: Sequence[Step],
        guidance_scale: float,
        generator: Generators,
        callback: Callback | None,
    ) -> Tensor:
        config = self.model.config
        denoiser = self.model_graphs.bind(self.model) if self.cuda_graphs else self.model
        is_guided = guidance_scale != 1 and any(own != config.null_labels for own in labels)
        if is_guided:  # the null pass shares the batch
            labels = labels + [config.null_labels] * len(labels)
        indices = torch.tensor(labels, dtype=torch.long, device=self.device)

        for index, step in enumerate(steps):
            timesteps = torch.full((len(labels),), step.timestep, device=self.device)
            output = denoiser(torch.cat([latents, latents]) if is_guided else latents, timesteps, indices)
            if is_guided:
                conditional, null = output.chunk(2)
                output = guided(conditional, null, guidance_scale, config.channels)
            noise = draw_noise(latents.shape, generator, self.device) if step.log_variances else None
            latents = step.advance(latents, output, noise)
            if callback is not None:
                latents = (callback(self, index, step.timestep, {"latents": latents}) or {}).get("latents", latents)
                if self.cuda_graphs:  # it may have changed the model too
                    denoiser = self.model_graphs.bind(self.model)
        return latents

    def _decode(self, latents: Tensor) -> np.ndarray:
        decoder = self.decoder_graphs.bind(self.codec) if self.cuda_graphs else self.codec
        clips, frames, _, height, width = latents.shape
        size = (height * self.codec.downscale, width * self.codec.downscale, 3)
        video = torch.empty((clips * frames, *size), dtype=torch.uint8, device="cpu")
        chunks = self.codec.split(latents.flatten(0, 1))
        for chunk, destination in zip(chunks, video.split(len(chunks[0])), strict=True):
            destination.copy_(decoder(chunk))
        return video.unflatten(0, (clips, frames)).numpy()
