"""`colofast train tokenizer` as a function: reconstruction and codebook losses, with no perceptual loss or critic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from colofast.data.phantom import render_phantom
from colofast.data.phantom.storing import phantom_labels
from colofast.models import VQTokenizer, VQTokenizerConfig, latent_size
from colofast.models.endogen_config import cells_per_side
from colofast.models.sgp import decode_pictures, pack_frames, unpack_frames
from colofast.outputs import holding_output
from colofast.pipelines import save_model
from colofast.pipelines.importing import open_model
from colofast.training.batches import Batch, Example
from colofast.training.recipe import Recipe
from colofast.training.run_folder import RunState
from colofast.training.session import Session, given_fields
from colofast.training.windows import Windows

DEFAULT_PRESET, DEFAULT_SIZE = "tiny", 128
DEFAULT_FRAMES = 4  # the smallest mosaic that has the seams which EndoGen's have


@dataclass(frozen=True, kw_only=True)
class TokenizerRecipe(Recipe):
    learning_rate: float = 1e-3
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        cells_per_side(self.frames or DEFAULT_FRAMES)
        if self.vocab_size is not None and self.init:
            raise ValueError("--init brings its own codebook; leave out --vocab-size")
        if self.gradient_checkpointing:
            raise ValueError("the tokenizer has no gradient checkpointing; lower --batch-size or --frames instead")


class Mosaics(Windows):
    def draw(self, position: int, rng: np.random.Generator) -> Example:
        return {"frames": self.window(position, rng)[1]}


def _as_mosaics(clips: torch.Tensor) -> torch.Tensor:
    """uint8 (B, F, H, W, 3) -> fp32 (B, 3, n × H, n × W) in [-1, 1]."""
    return pack_frames(clips).permute(0, 3, 1, 2) / 127.5 - 1


@dataclass
class TokenizerObjective:
    model: VQTokenizer

    def loss(self, forward: Callable[..., Any], batch: Batch) -> torch.Tensor:
        images = _as_mosaics(batch["frames"])
        reconstruction, codebook_loss = forward(images)
        return F.mse_loss(reconstruction.float(), images) + codebook_loss

    def save(self, folder: Path) -> None:
        save_model(folder, self.model, overwrite=True)


@holding_output
def train_tokenizer(data: str | Path, output: str | Path, **options: Any) -> RunState:
    """Trains on mosaics of the clips under `data`, and leaves a folder at `output` for `train_endogen`'s `tokenizer`.

    `options` are the fields of `TokenizerRecipe` and the keywords of `Session`.
    """
    session = Session(TokenizerRecipe, data, output, **options)
    recipe = session.recipe
    source = session.resumed or recipe.init
    start = open_model(source, "VQTokenizer").model if source else None
    overrides = given_fields(recipe, ("vocab_size",))
    config = start.config if start else VQTokenizerConfig.preset(recipe.preset or DEFAULT_PRESET, **overrides)
    height, width, frames = recipe.height or DEFAULT_SIZE, recipe.width or DEFAULT_SIZE, recipe.frames or DEFAULT_FRAMES
    latent_size(height, width, config.downscale, 1)

    session.encode(np.asarray, "pixels", height, width, frames)
    session.settle(height=height, width=width, frames=frames)
    # Its convolutions run channels-last, and would lay their weights out again on each step.
    model = (start or VQTokenizer(config)).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def preview(count: int) -> np.ndarray:
        """Of the phantom: reconstructing the clips would put patients' video in the run's folder."""
        phantoms = [render_phantom(seed, phantom_labels(seed), frames, height, width).frames for seed in range(count)]
        batch = torch.from_numpy(np.stack(phantoms))
        return unpack_frames(decode_pictures(model.encode(_as_mosaics(batch)), model), frames).cpu().numpy()

    return session.fit(TokenizerObjective(model), partial(Mosaics, frames=frames), preview)
