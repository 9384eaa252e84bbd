"""Sampling ColoDiff: labels in, uint8 frames out."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from colofast.models import ColoDiff, FrameCodec
from colofast.models.chunks import is_short_of_memory
from colofast.options import DEFAULT_FPS
from colofast.pipelines.base import Clips, check_guidance, clip_labels, count_clips
from colofast.pipelines.colodiff.denoiser import Denoiser, Workspace
from colofast.pipelines.colodiff.stream import Controls, Stream
from colofast.pipelines.colodiff.windows import count_context_frames, windows
from colofast.pipelines.decoding import Decoding, empty_video
from colofast.pipelines.diffusion import Callback, DiffusionPipeline
from colofast.pipelines.labels import Label
from colofast.progress import progress_bar
from colofast.sampling import Generators, GraphCache, draw_noise, plan_steps
from colofast.specs.colodiff import ColoDiffSampling
from colofast.store import SavedModel

BATCH_TOKENS = 2**15  # fill a GPU. More clips than that go in turn, each decoded while the next is denoised.


class ColoDiffPipeline(DiffusionPipeline):
    """A ColoDiff and its VAE."""

    def __init__(
        self,
        model: ColoDiff,
        codec: FrameCodec,
        fps: float = DEFAULT_FPS,
        *,
        cuda_graphs: bool = True,
        fp8: bool = False,
    ) -> None:
        if model.config.channels != codec.channels:
            raise ValueError(f"the model takes {model.config.channels} channels, and {codec.name} has {codec.channels}")
        self.model, self.codec, self.fps = model, codec, fps
        self.cuda_graphs, self.fp8 = cuda_graphs, fp8
        self._workspace = Workspace()

    @property
    def model_graphs(self) -> GraphCache:
        return self._workspace.model_graphs

    @property
    def decoder_graphs(self) -> GraphCache:
        return self._workspace.decoder_graphs

    @classmethod
    def from_saved(cls, saved: SavedModel) -> Self:
        return cls(saved.model, FrameCodec.load(str(saved.parts["vae"])), saved.fps)

    def part_names(self) -> dict[str, str | None]:
        return {"vae": self.codec.name}

    def _move(self, device: torch.device, dtype: torch.dtype | None) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # a stream may still be decoding with these weights
        self._workspace.clear()
        super()._move(device, dtype)

    def __call__(
        self,
        label: Label | Sequence[Label] = None,
        *,
        height: int | None = None,
        width: int | None = None,
        num_frames: int | None = None,
        num_inference_steps: int = ColoDiffSampling.steps,
        guidance_scale: float = ColoDiffSampling.guidance,
        sampler: str = ColoDiffSampling.sampler,
        num_clips: int | None = None,
        generator: Generators = None,
        latents: Tensor | None = None,
        callback_on_step_end: Callback | None = None,
        progress: bool = True,
    ) -> Clips:
        """Generates clips.

        Args:
            label: A value, a dictionary by attribute, or a list with one of those for each clip.
            height: By default that of `latents`, or else the model's own. So are the next two.
            width: In pixels.
            num_frames: Up to 256.
            num_inference_steps: Denoising steps.
            guidance_scale: Above 1, follows the label harder at twice the work.
            sampler: "dpm++", "ddim" or "ancestral".
            num_clips: By default the length of any list that is given, or else 1.
            generator: One, or one for each clip.
            latents: The starting noise, (clips, frames, channels, h, w).
            callback_on_step_end: Called with `(pipe, index, timestep, {"latents": ...})`; it may return new latents.
            progress: Whether to show a bar in a terminal.

        Example:
            >>> pipe = colofast.load("demo")
            >>> pipe(["polyp", "normal"], num_inference_steps=2).frames.shape
            (2, 16, 64, 64, 3)
        """
        config = self.model.config
        steps = plan_steps(num_inference_steps, sampler, config.prediction)
        check_guidance(guidance_scale)
        num_clips = count_clips(num_clips, label, latents, generator)
        size = self.clip_size(num_frames, height, width, latents)
        shape = self.latent_shape(num_clips, size, latents)
        self.warn_if_untrained(self.clip_size(), size)
        labels = clip_labels(label, num_clips, config.attributes)

        tokens = shape[1] * shape[3] * shape[4] // config.patch_size**2
        at_once = num_clips if callback_on_step_end else max(BATCH_TOKENS // tokens, 1)  # a callback sees every clip
        batches = [slice(first, first + at_once) for first in range(0, num_clips, at_once)]
        video, decodings = empty_video(self.codec, shape), list[Decoding]()

        with (
            self.sampling(),
            progress_bar("Sampling", len(batches) * len(steps), show=progress, lasting=False) as step_done,
        ):
            noise = draw_noise(shape, generator, self.device) if latents is None else latents
            noise = noise.to(self.device, torch.float32)
            for batch in batches:
                current, own = noise[batch], generator[batch] if isinstance(generator, Sequence) else generator
                denoiser = Denoiser(self, self._workspace, current.shape, labels[batch], steps, guidance_scale)
                for index, step in enumerate(steps):
                    current = denoiser.advance(current, index, own)
                    if callback_on_step_end is not None:
                        changes = callback_on_step_end(self, index, step.timestep, {"latents": current})
                        current = (changes or {}).get("latents", current)
                        denoiser.refresh()  # it may have changed the model too
                    step_done()
                decodings.append(self._workspace.decode(self, current, video[batch]))
                if len(decodings) > 1:  # a GPU has this batch's work while the one before is read
                    decodings[-2].frames()
            decodings[-1].frames()
        return Clips(video.numpy(), torch.cat([decoding.latents for decoding in decodings]), self.fps)

    def stream(
        self,
        label: Label = None,
        *,
        height: int | None = None,
        width: int | None = None,
        window_frames: int | None = None,
        context_frames: int | None = None,
        num_inference_steps: int = ColoDiffSampling.steps,
        guidance_scale: float = ColoDiffSampling.guidance,
        sampler: str = ColoDiffSampling.sampler,
        generator: torch.Generator | None = None,
    ) -> Stream:
        """Endless uint8 (height, width, 3) frames, made a window at a time as they are read.

        The other arguments are those of a call.

        Args:
            window_frames: Frames that are denoised together, by default the model's own number.
            context_frames: How many of those repeat the end of the window before. The rest are new.

        Example:
            >>> with colofast.load("demo").stream(label="polyp", num_inference_steps=2) as stream:
            ...     next(stream).shape
            (64, 64, 3)
        """
        config = self.model.config
        controls = Controls(
            config,
            sampler,
            label=label,
            guidance_scale=guidance_scale,
            num_inference_steps=num_inference_steps,
            generator=generator,
        )
        window_frames = max(config.frames, 2) if window_frames is None else window_frames
        context_frames = count_context_frames(config, window_frames, context_frames)
        size = self.clip_size(window_frames, height, width)
        shape = self.latent_shape(1, size)
        self.warn_if_untrained(self.clip_size(), size)
        if is_short_of_memory(self.codec):  # the stream has graphs of its own, and needs the room that these hold
            self._workspace = Workspace()
        return Stream(controls, windows(self, shape, context_frames, controls), *size[1:])
