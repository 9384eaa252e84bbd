"""Sampling EndoGen: labels in, uint8 frames out."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from colofast.devices import half_dtype
from colofast.models import EndoGen, VQTokenizer
from colofast.models.base import first_line
from colofast.models.pretrained import recorded_name
from colofast.models.sgp import check_tokenizer, decode_clips, encode_clips
from colofast.options import DEFAULT_FPS
from colofast.pipelines.base import Clips, Pipeline, check_clip_count, clip_labels, count_clips
from colofast.pipelines.labels import Label
from colofast.progress import progress_bar
from colofast.sampling import Generators
from colofast.specs.endogen import DEFAULT_TOKENIZER, EndoGenSampling
from colofast.store import SavedModel, load_model

_TOKENIZER_FILE = "vq_ds16_c2i.pt"
# (pipeline, index of the call, tokens done in each clip, {}), every few tokens. Raising in it stops the sampling.
Callback = Callable[[Any, int, int, dict[str, Tensor]], object]


def load_tokenizer(name: str | Path = DEFAULT_TOKENIZER) -> VQTokenizer:
    """Opens a tokenizer, in fp32 on the CPU.

    Args:
        name: A folder that `colofast train tokenizer` wrote, a Hub id or a LlamaGen file. By default, LlamaGen's.
    """
    try:
        return load_model(_published_tokenizer() if name == DEFAULT_TOKENIZER else name, "VQTokenizer").model
    except ValueError as error:
        raise ValueError(
            f"cannot load the tokenizer {name}: {error}. --tokenizer names another, such as a copy of LlamaGen's "
            f"{_TOKENIZER_FILE} or a folder from `colofast train tokenizer`"
        ) from error


def _published_tokenizer() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(DEFAULT_TOKENIZER, _TOKENIZER_FILE))
    except Exception as error:  # the Hub's errors share no base class
        raise ValueError(f"it could not be downloaded: {first_line(error)}") from error


class EndoGenPipeline(Pipeline):
    """A model and its tokenizer. `tokenizer_name` is the folder, file or Hub id that `save_pretrained` records."""

    def __init__(
        self, model: EndoGen, tokenizer: VQTokenizer, tokenizer_name: str = "", fps: float = DEFAULT_FPS
    ) -> None:
        check_tokenizer(model.config, tokenizer, tokenizer_name or "given")
        self.model, self.tokenizer, self.tokenizer_name, self.fps = model, tokenizer, tokenizer_name, fps

    @classmethod
    def from_saved(cls, saved: SavedModel) -> Self:
        name = str(saved.parts["tokenizer"])
        return cls(saved.model, load_tokenizer(name), recorded_name(name), saved.fps)

    def gpu_dtype(self, device: torch.device) -> torch.dtype:
        return half_dtype(device)

    def _move(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.model.release_cache()
        super()._move(device, dtype)
        # Its convolutions run channels-last, and would lay their weights out again on each call.
        self.tokenizer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def part_names(self) -> dict[str, str | None]:
        if not self.tokenizer_name:
            raise ValueError(
                "the tokenizer has no name; save it with `colofast.store.save_model`, and set tokenizer_name"
            )
        return {"tokenizer": self.tokenizer_name}

    def __call__(
        self,
        label: Label | Sequence[Label] = None,
        *,
        height: int | None = None,
        width: int | None = None,
        num_frames: int | None = None,
        guidance_scale: float = EndoGenSampling.guidance,
        temperature: float = EndoGenSampling.temperature,
        top_k: int = EndoGenSampling.top_k,
        top_p: float = EndoGenSampling.top_p,
        num_inference_steps: int | None = None,
        num_clips: int | None = None,
        generator: Generators = None,
        callback_on_step_end: Callback | None = None,
        progress: bool = True,
    ) -> Clips:
        """Generates clips. The arguments that are not described here are those of `ColoDiffPipeline`.

        Args:
            height: Frames are square, so either side sets both.
            num_frames: A square number.
            temperature: 0 takes the likeliest token.
            top_k: Draw among this many likeliest tokens.
            top_p: Draw among the likeliest that hold this share.
            num_inference_steps: Ignored, with a warning. It is taken so that one call suits every pipeline.
            callback_on_step_end: Called every few tokens with `(pipe, index, tokens_done, {})`.

        Returns:
            `Clips`, whose `latents` are the tokens.
        """
        config = self.model.config.sized(num_frames, height, width)
        clips = count_clips(num_clips, label, generator)
        check_clip_count(clips, config.frames, config.frame_size, config.frame_size)
        labels = torch.tensor(clip_labels(label, clips, config.attributes), dtype=torch.long)
        if num_inference_steps is not None:
            warnings.warn("EndoGen takes one step for each token, so the number of steps is ignored", stacklevel=2)
        trained = self.model.config
        self.warn_if_untrained(*((each.frames, each.frame_size, each.frame_size) for each in (trained, config)))
        model = self.model if config == trained else self.model.resized(config)

        reports: list[int] = []

        def report(done: int) -> None:
            advance(items=done - (reports[-1] if reports else 0))
            if callback_on_step_end is not None:
                callback_on_step_end(self, len(reports), done, {})
            reports.append(done)

        with progress_bar("Sampling", config.tokens, show=progress, lasting=False) as advance:
            tokens = model.generate(labels, guidance_scale, top_k, top_p, temperature, generator, report)
        return Clips(decode_clips(tokens, config, self.tokenizer).numpy(), tokens, self.fps)

    def encode(self, frames: np.ndarray | Tensor) -> Tensor:
        """uint8 (clips, frames, height, width, 3), at the model's own size -> (clips, tokens)."""
        return encode_clips(torch.as_tensor(frames), self.model.config, self.tokenizer)

    def decode(self, tokens: Tensor) -> np.ndarray:
        """(clips, tokens) -> uint8 (clips, frames, height, width, 3)."""
        return decode_clips(tokens, self.model.config, self.tokenizer).numpy()
