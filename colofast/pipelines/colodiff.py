"""Sampling ColoDiff: labels in, uint8 frames out."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from colofast.models import ColoDiff, FrameCodec, latent_size
from colofast.models.colodiff_fp8 import check_fp8
from colofast.pipelines.base import (
    Clips,
    Pipeline,
    check_clip_count,
    check_guidance,
    clip_labels,
    count_clips,
    explain_out_of_memory,
    sampling_bar,
)
from colofast.pipelines.colodiff_denoiser import Denoiser, Workspace
from colofast.pipelines.colodiff_windows import count_context_frames, windows
from colofast.pipelines.decoding import Decoding, empty_video, one_ahead
from colofast.pipelines.labels import Label
from colofast.pipelines.storage import load_model, save_model
from colofast.pipelines.stream import Controls, Stream
from colofast.sampling import DEFAULT_SAMPLER, SAMPLERS, Generators, GraphCache, draw_noise, plan_steps

MAX_FRAMES = 256
BATCH_TOKENS = 2**15  # fill a GPU. More clips than that go in turn, each decoded while the next is denoised.
# (pipeline, step index, timestep, {"latents": ...}); it may return a dictionary with new latents.
Callback = Callable[[Any, int, int, dict[str, Tensor]], Mapping[str, Tensor] | None]


class ColoDiffPipeline(Pipeline):
    """A model and its VAE. On a GPU, each denoising pass and each decoded chunk replays a CUDA graph."""

    SAMPLERS = SAMPLERS

    def __init__(
        self, model: ColoDiff, codec: FrameCodec, fps: float = 8.0, *, cuda_graphs: bool = True, fp8: bool = False
    ) -> None:
        if model.config.channels != codec.channels:
            raise ValueError(f"the model takes {model.config.channels} channels, and {codec.name} has {codec.channels}")
        self.model, self.codec, self.fps = model, codec, fps
        self.cuda_graphs, self.fp8 = cuda_graphs, fp8
        self._workspace = Workspace()

    @property
    def fp8(self) -> bool:
        """Whether the large linear layers run in fp8, which changes the frames a little. The model is not altered."""
        return self._fp8

    @fp8.setter
    def fp8(self, enabled: bool) -> None:
        if enabled:
            check_fp8(self.model)
        self._fp8 = enabled

    @property
    def model_graphs(self) -> GraphCache:
        return self._workspace.model_graphs

    @property
    def decoder_graphs(self) -> GraphCache:
        return self._workspace.decoder_graphs

    @classmethod
    def from_folder(cls, folder: Path, vae: str | Path | None = None) -> Self:
        model, vae_name, fps = load_model(folder, "ColoDiff")
        return cls(model, FrameCodec.load(vae or vae_name), fps)

    def _move(self, device: torch.device, dtype: torch.dtype | None) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # a stream may still be decoding with these weights
        self._workspace.clear()
        super()._move(device, dtype)

    def save_pretrained(self, folder: str | Path, overwrite: bool = False) -> None:
        """Save the model in its present dtype. The VAE is recorded by name, not copied."""
        save_model(folder, self.model, self.codec.name, self.fps, overwrite)

    def __call__(
        self,
        label: Label | Sequence[Label] = None,
        *,
        height: int | None = None,
        width: int | None = None,
        num_frames: int | None = None,
        num_inference_steps: int = 10,
        guidance_scale: float = 1.0,
        sampler: str = DEFAULT_SAMPLER,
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

        tokens = shape[1] * shape[3] * shape[4] // config.patch_size**2
        at_once = num_clips if callback_on_step_end else max(BATCH_TOKENS // tokens, 1)  # a callback sees every clip
        batches = [slice(first, first + at_once) for first in range(0, num_clips, at_once)]
        video = empty_video(self.codec, shape)

        def start(batch: slice) -> Decoding:
            current, own = noise[batch], generator[batch] if isinstance(generator, Sequence) else generator
            denoiser = Denoiser(self, self._workspace, current.shape, labels[batch], steps, guidance_scale)
            for index, step in enumerate(steps):
                current = denoiser.advance(current, index, own)
                if callback_on_step_end is not None:
                    changes = callback_on_step_end(self, index, step.timestep, {"latents": current})
                    current = (changes or {}).get("latents", current)
                    denoiser.refresh()  # it may have changed the model too
                bar.update()
            return self._workspace.decode(self, current, video[batch])

        with self.sampling(), sampling_bar(None, progress, total=len(batches) * len(steps)) as bar:
            noise = draw_noise(shape, generator, self.device) if latents is None else latents
            noise = noise.to(self.device, torch.float32)
            clean = []
            for decoding in one_ahead(map(start, batches)):
                decoding.frames()
                clean.append(decoding.latents)
            return Clips(video.numpy(), torch.cat(clean), self.fps)

    def stream(
        self,
        label: Label = None,
        *,
        height: int | None = None,
        width: int | None = None,
        window_frames: int | None = None,
        context_frames: int | None = None,
        num_inference_steps: int = 10,
        guidance_scale: float = 1.0,
        sampler: str = DEFAULT_SAMPLER,
        generator: torch.Generator | None = None,
    ) -> Stream:
        """Endless uint8 (height, width, 3) frames, made a window at a time as they are read.

        A window has `window_frames` frames, by default the model's own number. After the first, `context_frames` of
        them repeat the end of the window before, and the rest are new.
        """
        config = self.model.config
        controls = Controls(
            config, sampler,
            label=label, guidance_scale=guidance_scale, num_inference_steps=num_inference_steps, generator=generator,
        )  # fmt: skip
        window_frames = max(config.frames, 2) if window_frames is None else window_frames
        context_frames = count_context_frames(config, window_frames, context_frames)
        shape = self._latent_shape(1, window_frames, height, width, None)
        height, width = (side * self.codec.downscale for side in shape[3:])
        return Stream(controls, windows(self, shape, context_frames, controls), height, width)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """The state that sampling runs in. A caller's autocast would freeze into the graphs."""
        advice = "lower height and width, the number of frames or num_clips, or set guidance_scale to 1"
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), explain_out_of_memory(advice):
            yield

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
                stacklevel=3,
            )
        return shape
