"""`colofast train colodiff` as a function."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from colofast.models import ColoDiff, ColoDiffConfig, FrameCodec
from colofast.outputs import holding_output
from colofast.pipelines import ColoDiffPipeline
from colofast.specs import latent_size
from colofast.specs.colodiff import SPEC
from colofast.store import SavedModel, is_imported
from colofast.training.colodiff.objective import ColoDiffExamples, denoising_loss, encode_posterior
from colofast.training.runs.folder import RunState
from colofast.training.session import Session, part_digest


@holding_output
def train_colodiff(data: str | Path, output: str | Path, **options: Any) -> RunState:
    """Trains a ColoDiff, and leaves a folder that `colofast.load` opens.

    Args:
        data: Class folders of videos or frame folders, or a dataset.
        output: The run's folder.
        **options: Those of `colofast train colodiff`, as `Session` describes.
    """
    session = Session(SPEC, data, output, **options)
    recipe, start = session.recipe, session.start()
    codec = FrameCodec.load(recipe.vae or str((start.parts if start else SPEC.default_parts)["vae"]))
    config = _configure(session, start, codec)
    digest = part_digest(codec)
    session.require_same("vae", digest, f"the VAE {codec.name}")

    height, width = (side * codec.downscale for side in config.latent_size)
    encode = partial(encode_posterior, codec.to(session.device, session.encoder_dtype))
    clips = session.encode(encode, f"posterior {digest} {session.encoder_dtype}", height, width, config.frames)
    codec.cpu()

    config = replace(config, attributes=clips.attributes)
    session.settle(config, vae=codec.name)
    model = start.model.adapted(**asdict(config)) if start else ColoDiff(config)
    del start  # a second copy of the weights
    model.gradient_checkpointing = recipe.gradient_checkpointing

    def preview(count: int) -> np.ndarray:
        pipe = ColoDiffPipeline(model, codec.to(session.device), cuda_graphs=False)
        generator = torch.Generator().manual_seed(0)
        frames = pipe(clips.sample_labels(count), generator=generator, progress=False).frames
        codec.cpu()
        return frames

    examples = partial(ColoDiffExamples, config=config)
    return session.fit(model, partial(denoising_loss, config), examples, preview, vae=codec.name)


def _configure(session: Session, start: SavedModel | None, codec: FrameCodec) -> ColoDiffConfig:
    """All but the attributes, which come from the clips."""
    recipe, config = session.recipe, session.first_config(start)
    if start and config.channels != codec.channels:
        raise ValueError(f"the model takes {config.channels} channels, and the VAE {codec.name} has {codec.channels}")
    # The loss does not train a variance, so an imported one would go stale.
    changes: dict[str, Any] = {"channels": codec.channels, "learn_variance": False}
    if recipe.init and is_imported(recipe.init):  # Latte grows into a ColoDiff; λ = 0 keeps its output
        changes |= {"content_embed": True, "context_share": ColoDiffConfig.context_share}
    if recipe.height and recipe.width:
        changes["latent_size"] = latent_size(recipe.height, recipe.width, codec.downscale, config.patch_size)
    return replace(config, frames=recipe.frames or config.frames, **changes | recipe.model_options)
