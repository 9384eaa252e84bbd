"""`colofast train colodiff` as a function."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from colofast.models import DEFAULT_VAE, ColoDiff, ColoDiffConfig, FrameCodec, latent_size
from colofast.outputs import holding_output
from colofast.pipelines import ColoDiffPipeline, SavedModel, load_model
from colofast.pipelines.colodiff import MAX_FRAMES
from colofast.pipelines.importing import open_model
from colofast.pipelines.sources import is_checkpoint_file
from colofast.training.colodiff_objective import ColoDiffExamples, ColoDiffObjective, encode_posterior
from colofast.training.recipe import Recipe
from colofast.training.run_folder import RunState
from colofast.training.session import Session, given_fields, part_digest

DEFAULT_PRESET = "small"
# The recipe's fields that are also the model's.
_CONFIG_FIELDS = (
    "frames",
    "prediction",
    "label_dropout",
    "context_share",
    "max_context_frames",
    "context_noise",
    "timestream",
    "content_embed",
    "learn_prototypes",
)


@dataclass(frozen=True, kw_only=True)
class ColoDiffRecipe(Recipe):
    vae: str | None = None
    num_heads: int | None = None  # of a Latte or Endora file given as `init`
    prediction: str | None = None
    label_dropout: float | None = None
    context_share: float | None = None
    max_context_frames: int | None = None
    context_noise: int | None = None
    timestream: bool | None = None
    content_embed: bool | None = None
    learn_prototypes: bool | None = None

    FREE_ON_RESUME: ClassVar = Recipe.FREE_ON_RESUME | {"vae"}  # it may have moved; its weights are checked

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frames and self.frames > MAX_FRAMES:
            raise ValueError(f"frames must be at most {MAX_FRAMES}, got {self.frames}")


@holding_output
def train_colodiff(data: str | Path, output: str | Path, **options: Any) -> RunState:
    """Trains on the clips under `data`, and leaves a folder at `output` that `colofast.load` opens.

    `options` are the fields of `ColoDiffRecipe` and the keywords of `Session`. All that can be checked is checked
    before any clip is encoded.
    """
    session = Session(ColoDiffRecipe, data, output, **options)
    recipe = session.recipe
    start = _starting_point(session)
    codec = FrameCodec.load(recipe.vae or (start.vae_name if start else DEFAULT_VAE))
    config = _configure(recipe, start, codec)
    digest = part_digest(codec)
    session.require_same("vae", digest, f"the VAE {codec.name}")

    height, width = (side * codec.downscale for side in config.latent_size)
    encode = partial(encode_posterior, codec.to(session.device, session.encoder_dtype))
    clips = session.encode(encode, f"posterior {digest} {session.encoder_dtype}", height, width, config.frames)
    codec.cpu()

    config = replace(config, attributes=clips.attributes)
    settled = {name: getattr(config, name) for name in _CONFIG_FIELDS}
    session.settle(height=height, width=width, vae=codec.name, **settled)
    model = start.model.adapted(**asdict(config)) if start else ColoDiff(config)
    del start  # a second copy of the weights
    model.gradient_checkpointing = recipe.gradient_checkpointing

    def preview(count: int) -> np.ndarray:
        pipe = ColoDiffPipeline(model, codec.to(session.device), cuda_graphs=False)
        generator = torch.Generator().manual_seed(0)
        frames = pipe(clips.sample_labels(count), generator=generator, progress=False).frames
        codec.cpu()
        return frames

    objective = ColoDiffObjective(model, codec.name, session.fps)
    return session.fit(objective, partial(ColoDiffExamples, config=config), preview)


def _starting_point(session: Session[ColoDiffRecipe]) -> SavedModel | None:
    if session.resumed:
        return load_model(session.resumed)
    recipe = session.recipe
    return open_model(recipe.init, "ColoDiff", recipe.num_heads) if recipe.init else None


def _configure(recipe: ColoDiffRecipe, start: SavedModel | None, codec: FrameCodec) -> ColoDiffConfig:
    """All but the attributes, which come from the clips."""
    config = start.model.config if start else ColoDiffConfig.preset(recipe.preset or DEFAULT_PRESET)
    if start and config.channels != codec.channels:
        raise ValueError(f"the model takes {config.channels} channels, and the VAE {codec.name} has {codec.channels}")
    # The loss does not train a variance, so an imported one would go stale.
    changes: dict[str, Any] = {"channels": codec.channels, "learn_variance": False}
    if recipe.init and is_checkpoint_file(recipe.init):  # Latte grows into a ColoDiff; λ = 0 keeps its output
        changes |= {"content_embed": True, "context_share": ColoDiffConfig.context_share}
    if recipe.height and recipe.width:
        changes["latent_size"] = latent_size(recipe.height, recipe.width, codec.downscale, config.patch_size)
    changes |= given_fields(recipe, _CONFIG_FIELDS)
    return replace(config, **changes)
