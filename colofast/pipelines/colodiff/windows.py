"""A stream's windows: clips that each begin with the last frames of the one before."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from colofast.models import ColoDiffConfig
from colofast.pipelines.colodiff.denoiser import Denoiser, Workspace
from colofast.pipelines.colodiff.stream import Controls, Windows, WindowSettings
from colofast.pipelines.decoding import Decoding, overlaps
from colofast.pipelines.diffusion import DiffusionPipeline
from colofast.sampling import NoiseSchedule, draw_noise, plan_steps

UNTRAINED_CONTEXT_FRAMES = 4
MAX_RELABEL_STEPS = 5  # of two clips each. On the demo model, ten look no different.


def continues_clips(config: ColoDiffConfig) -> bool:
    """Whether training gave the model context frames, at a timestep of their own."""
    return config.context_share > 0 and config.max_context_frames > 0 and config.frames > 1


def count_context_frames(config: ColoDiffConfig, window_frames: int, asked: int | None) -> int:
    """`asked`, or else as many as training gave, so long as half of a window is new."""
    if window_frames < 2:
        raise ValueError(f"a stream's window needs 2 or more frames, not {window_frames}")
    if asked is None:
        usual = config.max_context_frames if continues_clips(config) else UNTRAINED_CONTEXT_FRAMES
        return min(usual, window_frames // 2)
    most = min(config.max_context_frames, window_frames - 1) if continues_clips(config) else window_frames - 1
    if not 1 <= asked <= most:
        raise ValueError(f"context_frames must be from 1 to {most} for this model and window, not {asked}")
    return asked


def _noised(clean: Tensor, noise: Tensor, timestep: int) -> Tensor:
    return NoiseSchedule().add_noise(clean, noise, torch.full((len(clean),), timestep, device=clean.device))


class _Continuation:
    """Remembers the last window, and makes the next."""

    def __init__(self, pipe: DiffusionPipeline, shape: Sequence[int], context_frames: int, controls: Controls) -> None:
        self._pipe, self._shape, self._context_frames, self._controls = pipe, shape, context_frames, controls
        self._workspace = Workspace()  # its own, so that its graphs' memory goes when it does
        self._last: tuple[Tensor, list[int]] | None = None  # the window's latents and labels

    def __call__(self) -> tuple[Decoding, int]:
        pipe, settings = self._pipe, self._controls.settings
        with pipe.sampling():
            context = None
            if self._last is not None:
                previous, labels = self._last[0].to(pipe.device), self._last[1]
                if labels != settings.labels:
                    previous = self._relabelled(previous, labels, settings)
                context = previous[:, -self._context_frames :]
            window = self._sample(context, settings)
            self._last = window, settings.labels
            new = window if context is None else window[:, self._context_frames :]
            return self._workspace.decode(pipe, new), settings.revision

    def _sample(self, context: Tensor | None, settings: WindowSettings) -> Tensor:
        config, count = self._pipe.model.config, self._context_frames
        latents = draw_noise(self._shape, settings.generator, self._pipe.device)
        noise = latents[:, :count].clone()
        is_told = context is not None and continues_clips(config)
        level = config.context_noise // 2  # the middle of what training gave
        denoiser = Denoiser(
            self._pipe,
            self._workspace,
            self._shape,
            [settings.labels],
            settings.steps,
            settings.guidance_scale,
            context_frames=count if is_told else 0,
            context_timestep=level,
        )
        given = _noised(context, noise, level) if context is not None and is_told and level else context
        for index, step in enumerate(settings.steps):
            self._controls.check_open()
            if given is not None:  # a model that cannot be told of context must find it as noisy as the rest
                latents[:, :count] = given if is_told else _noised(given, noise, step.timestep)
            latents = denoiser.advance(latents, index, settings.generator)
        if context is not None:
            latents[:, :count] = context
        return latents

    def _relabelled(self, window: Tensor, old_labels: list[int], settings: WindowSettings) -> Tensor:
        """The window as it would have looked under the new label. A model believes its context over its label.

        Each step denoises the window under the old label, and the window plus the edit so far under the new one, with
        the same noise. Their difference is the next edit, so what the labels agree on, such as the geometry, stays.
        The steps are DDIM's under any sampler: each starts from the window again, so there is no slope to follow.
        """
        steps = plan_steps(min(len(settings.steps), MAX_RELABEL_STEPS), "ddim", self._pipe.model.config.prediction)
        labels = [old_labels, settings.labels]
        denoiser = Denoiser(self._pipe, self._workspace, (2, *window.shape[1:]), labels, steps, settings.guidance_scale)
        noise, edit = draw_noise(window.shape, settings.generator, window.device), torch.zeros_like(window)
        for index, step in enumerate(steps):
            self._controls.check_open()
            noised = _noised(window, noise, step.timestep)
            old, new = denoiser.advance(torch.cat([noised, noised + edit]), index).chunk(2)
            edit = new - old
        return window + edit


def _one_ahead(started: Windows) -> Windows:
    """Each window once the next has been started, so that the GPU has work while the caller waits and reads."""
    waiting: deque[tuple[Decoding, int]] = deque()
    try:
        for item in started:
            waiting.append(item)
            if len(waiting) > 1:
                yield waiting.popleft()
    except Exception:  # what was started before the failure is still good
        yield from waiting
        raise
    yield from waiting


def windows(pipe: DiffusionPipeline, shape: Sequence[int], context_frames: int, controls: Controls) -> Windows:
    started = iter(_Continuation(pipe, shape, context_frames, controls), None)
    return _one_ahead(started) if overlaps(pipe.device) else started
