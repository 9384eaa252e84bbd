"""ColoDiff as a sampler sees it: whatever does not depend on the latents is done before the steps."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from colofast.models.colodiff.fp8 import Fp8Weights
from colofast.models.colodiff.model import ColoDiff, Prepared
from colofast.pipelines.decoding import Decoding, empty_video
from colofast.pipelines.diffusion import DiffusionPipeline
from colofast.sampling import Generators, GraphCache, History, Step, draw_noise, guided
from colofast.sampling.noise import send

MAX_MODULATION_VALUES = 2**25  # made at once: 192 steps of one `paper` clip, in 64 MiB


class _Pass(nn.Module):
    """The model on tensor arguments alone, which is what a CUDA graph can hold."""

    def __init__(self, model: ColoDiff, fp8: Fp8Weights | None) -> None:
        super().__init__()
        self.model, self.fp8 = model, fp8

    def forward(self, latents: Tensor, modulation: Tensor, positions: Tensor, frame_codes: Tensor) -> Tensor:
        fp8 = None if self.fp8 is None else self.fp8.blocks()
        return self.model(latents, Prepared(modulation, positions, frame_codes, fp8))


class Workspace:
    """What sampling keeps on the device from one clip to the next. A pipeline has one, and so has each stream."""

    def __init__(self) -> None:
        self.model_graphs, self.decoder_graphs = GraphCache(), GraphCache()
        self._fp8: Fp8Weights | None = None

    def clear(self) -> None:
        self.model_graphs.clear()
        self.decoder_graphs.clear()
        self._fp8 = None

    def bind(self, pipe: DiffusionPipeline) -> Callable[..., Tensor]:
        """A pass of the model as it is now."""
        self._fp8 = (self._fp8 or Fp8Weights()) if pipe.fp8 else None
        if self._fp8 is not None:
            self._fp8.update(pipe.model)  # every time: nothing can tell whether a weight was written to
            if pipe.device.type == "cpu":
                warnings.warn("a CPU only imitates fp8: the error is the same, and it is slower", stacklevel=1)
        whole = _Pass(pipe.model, self._fp8)
        return self.model_graphs.bind(whole) if pipe.cuda_graphs else whole

    def decode(self, pipe: DiffusionPipeline, latents: Tensor, video: Tensor | None = None) -> Decoding:
        video = empty_video(pipe.codec, latents.shape) if video is None else video
        return Decoding(pipe.codec, self.decoder_graphs if pipe.cuda_graphs else None, latents, video)


class Denoiser:
    """One run through `steps`, for latents of `shape` with a row of `labels` for each clip.

    The first `context_frames` of each clip are said to be at `context_timestep`, whatever the step.
    """

    def __init__(
        self,
        pipe: DiffusionPipeline,
        workspace: Workspace,
        shape: Sequence[int],
        labels: list[list[int]],
        steps: Sequence[Step],
        guidance_scale: float,
        context_frames: int = 0,
        context_timestep: int = 0,
    ) -> None:
        config, self._device = pipe.model.config, pipe.device
        self._pipe, self._workspace, self._shape, self._steps = pipe, workspace, shape, steps
        self._guidance_scale, self._context_frames = guidance_scale, context_frames
        self._context_timesteps = [context_timestep] if context_frames else []
        self._is_guided = guidance_scale != 1 and any(own != config.null_labels for own in labels)
        if self._is_guided:  # the null pass shares the batch
            labels = labels + [config.null_labels] * len(labels)
        self._labels = send(torch.tensor(labels, dtype=torch.long, device="cpu"), self._device)
        values_per_step = len(labels) * (6 * config.depth + 2) * config.width
        self._steps_at_once = max(MAX_MODULATION_VALUES // values_per_step, 1)
        self._history = History()
        self.refresh()

    def refresh(self) -> None:
        """Take up whatever has changed in the model."""
        self._pass = self._workspace.bind(self._pipe)
        self._codes = self._pipe.model.codes(self._shape)
        self._modulated = range(0)  # the steps that `_modulations` holds

    def advance(self, latents: Tensor, index: int, generator: Generators = None) -> Tensor:
        """The latents after step `index`. Steps are taken in order."""
        step = self._steps[index]
        batch = torch.cat([latents, latents]) if self._is_guided else latents
        output = self._pass(batch, self._modulation(index), *self._codes)
        if self._is_guided:
            conditional, null = output.chunk(2)
            output = guided(conditional, null, self._guidance_scale, latents.shape[2])
        noise = draw_noise(latents.shape, generator, self._device) if step.log_variances else None
        return step.advance(latents, output, noise, self._history)

    def _modulation(self, index: int) -> Tensor:
        if index not in self._modulated:
            self._modulated = range(index, min(index + self._steps_at_once, len(self._steps)))
            timesteps = [self._steps[later].timestep for later in self._modulated] + self._context_timesteps
            table = send(torch.tensor(timesteps, device="cpu"), self._device).expand(len(self._labels), -1)
            self._modulations = self._pipe.model.modulate(table, self._labels)  # (clips, timesteps, 1, values)
        own = self._modulations[:, index - self._modulated.start, None]
        if not self._context_frames:
            return own
        context = self._modulations[:, -1:].expand(-1, self._context_frames, -1, -1)
        return torch.cat([context, own.expand(-1, self._shape[1] - self._context_frames, -1, -1)], 1)
