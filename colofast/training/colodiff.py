"""`colofast train colodiff` as a function."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import Accelerator

from colofast.data import LatentCache, default_cache_folder, hold_out, open_dataset, weights_digest
from colofast.models import DEFAULT_VAE, ColoDiff, ColoDiffConfig, FrameCodec, latent_size
from colofast.pipelines import SavedModel, load_model
from colofast.pipelines.colodiff import MAX_FRAMES
from colofast.training.batches import Stream, torch_seed
from colofast.training.clips import encode_clips
from colofast.training.colodiff_objective import ColoDiffExamples, ColoDiffObjective, encode_posterior
from colofast.training.loop import fit
from colofast.training.recipe import Recipe
from colofast.training.run_folder import RunFolder, RunState
from colofast.training.starting_point import is_checkpoint_file, open_weights
from colofast.training.trainer import Trainer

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


def train_colodiff(
    data: str | Path,
    output: str | Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    cache: str | Path | None = None,
    progress: bool = True,
    **options: Any,
) -> RunState:
    """Trains on the clips under `data`, and leaves a folder at `output` that `colofast.load` opens.

    `options` are the fields of `ColoDiffRecipe`. All that can be checked is checked before any clip is encoded.
    """
    run = RunFolder(output, resume=resume, overwrite=overwrite)
    recipe = ColoDiffRecipe.for_run(run, options)
    dataset = open_dataset(data)
    training, held_out = hold_out(dataset.clips, recipe.holdout)
    accelerator = Accelerator(mixed_precision="no")  # the trainer casts; accelerate's choice would bind the process
    device = torch.device(device or accelerator.device)

    start = _starting_point(run, recipe)
    codec = FrameCodec.load(recipe.vae or (start.vae_name if start else DEFAULT_VAE))
    config = _configure(recipe, start, codec)
    vae_digest = _vae_digest(codec)
    if run.resumed and run.resumed.state.data["vae"] != vae_digest:
        raise ValueError(f"the VAE {codec.name} is not the one that {output} was trained with; name that with --vae")

    height, width = (side * codec.downscale for side in config.latent_size)
    dtype = torch.float16 if device.type == "cuda" and recipe.precision != "fp32" else torch.float32
    encode = partial(encode_posterior, codec.to(device, dtype))
    folder = Path(cache or default_cache_folder())
    latents = LatentCache(folder, encode, f"posterior {vae_digest} {dtype}", height, width, recipe.frame_interval)
    with accelerator.main_process_first():
        show = progress and accelerator.is_main_process
        clips = encode_clips(dataset, training, held_out, latents, config.frames, show)
    codec.cpu()
    if accelerator.is_main_process:
        clips.describe()

    state = run.resumed.state if run.resumed else RunState({}, clips.record() | {"vae": vae_digest})
    if state.data["clips"] != clips.record()["clips"]:
        raise ValueError(
            f"the clips or labels in {data} are not those that {output} was trained on; "
            f"to train on these, start a new run with --init {output}"
        )
    config = replace(config, attributes=clips.attributes)
    settled = {name: getattr(config, name) for name in _CONFIG_FIELDS}
    state.recipe = asdict(replace(recipe, height=height, width=width, vae=codec.name, **settled))

    torch.manual_seed(torch_seed(recipe.seed, Stream.INITIAL_WEIGHTS))
    model = start.model.adapted(**asdict(config)) if start else ColoDiff(config)
    del start  # a second copy of the weights
    model.gradient_checkpointing = recipe.gradient_checkpointing
    objective = ColoDiffObjective(model, codec.name, dataset.fps / recipe.frame_interval)
    trainer = Trainer(objective, recipe, accelerator, device)
    examples = ColoDiffExamples(clips.training, config)
    fit(trainer, examples, ColoDiffExamples(clips.held_out, config), run, state, progress=progress)
    return state


def _starting_point(run: RunFolder, recipe: ColoDiffRecipe) -> SavedModel | None:
    if run.resumed:
        return load_model(run.resumed.folder)
    return open_weights(recipe.init, recipe.num_heads) if recipe.init else None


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
    changes |= {name: getattr(recipe, name) for name in _CONFIG_FIELDS if getattr(recipe, name) is not None}
    return replace(config, **changes)


def _vae_digest(codec: FrameCodec) -> str:
    """Its weights, and the settings that they do not show. Its name and place do not matter."""
    return hashlib.sha256(json.dumps([weights_digest(codec), codec.settings]).encode()).hexdigest()
