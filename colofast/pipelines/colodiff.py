"""Sampling ColoDiff: labels in, uint8 frames out."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from colofast.models import ColoDiff, FrameCodec, latent_size
from colofast.pipelines.base import (
    Clips,
    Pipeline,
    check_clip_count,
    check_guidance,
    clip_labels,
    count_clips,
    sampling_bar,
)
from colofast.pipelines.labels import Label
from colofast.pipelines.storage import load_model, save_model
from colofast.sampling import Generators, GraphCache, Step, draw_noise, guided, plan_steps

MAX_FRAMES = 256
# (pipeline, step index, timestep, {"latents": ...}); it may return a dictionary with new latents.
Callback = Callable[[Any, int, int, dict[str, Tensor]], Mapping[str, Tensor] | None]


class ColoDiffPipeline(Pipeline):
    """A model and its VAE. On a GPU, each denoising pass and each decoded chunk replays a CUDA graph."""

    def __init__(self, model: ColoDiff, codec: FrameCodec, fps: float = 8.0, *, cuda_graphs: bool = True) -> None:
        if model.config.channels != codec.channels:
            raise ValueError(f"the model takes {model.config.channels} channels, and {codec.name} has {codec.channels}")
        self.model, self.codec, self.fps = model, codec, fps
        self.cuda_graphs = cuda_graphs
        self.model_graphs, self.decoder_graphs = GraphCache(), GraphCache()

    @classmethod
    def from_folder(cls, folder: Path, vae: str | Path | None = None) -> Self:
        model, vae_name, fps = load_model(folder, "ColoDiff")
        return cls(model, FrameCodec.load(vae or vae_name), fps)

    def _move(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.model_graphs.clear()
        self.decoder_graphs.clear()
        super()._move(device, dtype)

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
        check_guidance(guidance_scale)
        num_clips = count_clips(num_clips, label, latents, generator)
        shape = self._latent_shape(num_clips, num_frames, height, width, latents)
        labels = clip_labels(label, num_clips, config.attributes)

        start = draw_noise(shape, generator, self.device) if latents is None else latents.to(self.device, torch.float32)
        bar = sampling_bar(steps, progress)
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
        check_clip_count(clips, frames, height, width)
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
