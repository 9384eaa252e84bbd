"""Sampling EndoGen: labels in, uint8 frames out."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from colofast.models import EndoGen, VQTokenizer
from colofast.models.pretrained import recorded_name
from colofast.models.sgp import check_tokenizer, decode_clips, encode_clips
from colofast.pipelines.base import Clips, Pipeline, check_clip_count, clip_labels, count_clips, sampling_bar
from colofast.pipelines.importing import load_tokenizer, open_model
from colofast.pipelines.labels import Label
from colofast.pipelines.storage import save_model
from colofast.sampling import Generators

# (pipeline, index of the call, tokens done in each clip, {}), every few tokens. Raising in it stops the sampling.
Callback = Callable[[Any, int, int, dict[str, Tensor]], object]


class EndoGenPipeline(Pipeline):
    """A model and its tokenizer. `tokenizer_name` is the folder, file or Hub id that `save_pretrained` records."""

    GPU_DTYPE = torch.bfloat16

    def __init__(self, model: EndoGen, tokenizer: VQTokenizer, tokenizer_name: str = "", fps: float = 8.0) -> None:
        check_tokenizer(model.config, tokenizer, tokenizer_name or "given")
        self.model, self.tokenizer, self.tokenizer_name, self.fps = model, tokenizer, tokenizer_name, fps

    @classmethod
    def from_folder(cls, folder: str | Path, tokenizer: str | Path | None = None) -> Self:
        """`folder` may also be a checkpoint file, or the name of a published one."""
        model, recorded, fps = open_model(folder, "EndoGen")
        name = tokenizer or recorded
        return cls(model, load_tokenizer(name), recorded_name(name), fps)

    def _move(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.model.release_cache()
        super()._move(device, dtype)
        # Its convolutions run channels-last, and would lay their weights out again on each call.
        self.tokenizer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def save_pretrained(self, folder: str | Path, overwrite: bool = False) -> None:
        """Save the model in its present dtype. The tokenizer is recorded by name, not copied."""
        if not self.tokenizer_name:
            raise ValueError("the tokenizer has no name to record; save it with `save_model`, and set tokenizer_name")
        save_model(folder, self.model, self.tokenizer_name, self.fps, overwrite)

    def __call__(
        self,
        label: Label | Sequence[Label] = None,
        *,
        height: int | None = None,
        width: int | None = None,
        num_frames: int | None = None,
        guidance_scale: float = 1.0,
        temperature: float = 1.0,
        top_k: int = 2000,
        top_p: float = 1.0,
        num_inference_steps: int | None = None,
        num_clips: int | None = None,
        generator: Generators = None,
        callback_on_step_end: Callback | None = None,
        progress: bool = True,
    ) -> Clips:
        """Generate clips. `label` is a value, a dictionary by attribute, or a list with one of those for each clip.

        The result's `latents` are the tokens. `num_inference_steps` is taken so that one call suits every pipeline.
        """
        config = self.model.config.sized(num_frames, height, width)
        clips = count_clips(num_clips, label, generator)
        check_clip_count(clips, config.frames, config.frame_size, config.frame_size)
        labels = torch.tensor(clip_labels(label, clips, config.attributes), dtype=torch.long)
        if num_inference_steps is not None:
            warnings.warn("EndoGen takes one step for each token, so the number of steps is ignored", stacklevel=2)
        model, trained = self.model, self.model.config
        if config != trained:
            warnings.warn(
                f"this model was trained on {trained.frames} frames of {trained.frame_size}x{trained.frame_size}, so "
                "expect poor video; fine-tune it with `colofast train endogen VIDEOS --init MODEL "
                f"--size {config.frame_size}x{config.frame_size} --frames {config.frames} -o RUN`",
                stacklevel=2,
            )
            model = model.resized(config)

        reports: list[int] = []

        def report(done: int) -> None:
            bar.update(done - bar.n)
            if callback_on_step_end is not None:
                callback_on_step_end(self, len(reports), done, {})
            reports.append(done)

        with sampling_bar(None, progress, "token", config.tokens) as bar:
            tokens = model.generate(labels, guidance_scale, top_k, top_p, temperature, generator, report)
        return Clips(decode_clips(tokens, config, self.tokenizer).numpy(), tokens, self.fps)

    def encode(self, frames: np.ndarray | Tensor) -> Tensor:
        """uint8 (clips, frames, height, width, 3), at the model's own size -> (clips, tokens)."""
        return encode_clips(torch.as_tensor(frames), self.model.config, self.tokenizer)

    def decode(self, tokens: Tensor) -> np.ndarray:
        """(clips, tokens) -> uint8 (clips, frames, height, width, 3)."""
        return decode_clips(tokens, self.model.config, self.tokenizer).numpy()
