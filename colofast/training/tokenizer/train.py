"""`colofast train tokenizer` as a function: reconstruction and codebook losses, with no perceptual loss or critic."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from colofast.data.phantom import render_phantom
from colofast.data.phantom.storing import phantom_labels
from colofast.models import VQTokenizer
from colofast.models.sgp import decode_pictures, pack_frames, unpack_frames
from colofast.outputs import holding_output
from colofast.specs import latent_size
from colofast.specs.tokenizer import DEFAULT_FRAMES, SPEC
from colofast.training.examples.batches import Batch, Example
from colofast.training.examples.windows import Windows
from colofast.training.runs.folder import RunState
from colofast.training.session import Session

DEFAULT_SIZE = 128


class Mosaics(Windows):
    def draw(self, position: int, rng: np.random.Generator) -> Example:
        return {"frames": self.window(position, rng)[1]}


def _as_mosaics(clips: torch.Tensor) -> torch.Tensor:
    """uint8 (B, F, H, W, 3) -> fp32 (B, 3, n × H, n × W) in [-1, 1]."""
    return pack_frames(clips).permute(0, 3, 1, 2) / 127.5 - 1


def reconstruction_loss(forward: Callable[..., Any], batch: Batch) -> torch.Tensor:
    images = _as_mosaics(batch["frames"])
    reconstruction, codebook_loss = forward(images)
    return F.mse_loss(reconstruction.float(), images) + codebook_loss


@holding_output
def train_tokenizer(data: str | Path, output: str | Path, **options: Any) -> RunState:
    """Trains a tokenizer on mosaics of the clips, and leaves a folder for `train_endogen`'s `tokenizer`.

    Args:
        data: Class folders of videos or frame folders, or a dataset.
        output: The run's folder.
        **options: Those of `colofast train tokenizer`, as `Session` describes.
    """
    session = Session(SPEC, data, output, **options)
    recipe, start = session.recipe, session.start()
    config = session.first_config(start, **recipe.model_options)
    if recipe.model_options.get("vocab_size", config.vocab_size) != config.vocab_size:
        raise ValueError("--init brings its own codebook; leave out --vocab-size")
    height, width, frames = recipe.height or DEFAULT_SIZE, recipe.width or DEFAULT_SIZE, recipe.frames or DEFAULT_FRAMES
    latent_size(height, width, config.downscale)

    session.encode(np.asarray, "pixels", height, width, frames)
    session.settle(config)
    # Its convolutions run channels-last, and would lay their weights out again on each step.
    model = (start.model if start else VQTokenizer(config)).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def preview(count: int) -> np.ndarray:
        """Of the phantom: reconstructing the clips would put patients' video in the run's folder."""
        phantoms = [render_phantom(seed, phantom_labels(seed), frames, height, width).frames for seed in range(count)]
        batch = torch.from_numpy(np.stack(phantoms))
        return unpack_frames(decode_pictures(model.encode(_as_mosaics(batch)), model), frames).cpu().numpy()

    return session.fit(model, reconstruction_loss, partial(Mosaics, frames=frames), preview)
