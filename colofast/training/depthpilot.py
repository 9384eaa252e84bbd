"""`colofast train depthpilot` as a function."""

import json
import logging
import warnings
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from colofast.data.dataset import name_some
from colofast.data.depth_direction import check_depth_direction
from colofast.data.depth_files import read_depth
from colofast.models import DEFAULT_VAE, DepthPilot, DepthPilotConfig, FrameCodec, latent_size
from colofast.models.codec import with_channels_last
from colofast.models.depth_estimator import DepthEstimator
from colofast.models.image_encoder import DEFAULT_IMAGE_ENCODER, ImageEncoder
from colofast.outputs import holding_output
from colofast.pipelines.colodiff import MAX_FRAMES
from colofast.pipelines.depthpilot import DepthPilotPipeline, check_parts_fit
from colofast.pipelines.depthpilot_inputs import estimate_depth
from colofast.pipelines.depthpilot_storage import (
    FrozenParts,
    SavedDepthPilot,
    load_depthpilot,
    open_base,
)
from colofast.pipelines.sources import model_folder
from colofast.training.clips import TrainingClips
from colofast.training.colodiff_objective import encode_posterior
from colofast.training.depthpilot_objective import DepthPilotExamples, DepthPilotObjective
from colofast.training.recipe import Recipe
from colofast.training.run_folder import RunState
from colofast.training.session import Session, given_fields, part_digest

logger = logging.getLogger(__name__)

DEFAULT_PRESET = "small"
STAGES = ("1", "2", "joint")
_CONFIG_FIELDS = ("frames", "reference_latent", "image_dropout", "pda", "asd")  # the recipe's that are the model's
_PREVIEW_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class DepthPilotRecipe(Recipe):
    stage: str | None = None  # "1": the UNet, without depth; "2": the adapter alone; "joint": both, with depth
    base: str | None = None
    vae: str | None = None
    image_encoder: str | None = None
    depth_model: str | None = None
    inverse_depth: bool | None = None
    reference_latent: bool | None = None
    image_dropout: float | None = None
    pda: bool | None = None
    asd: bool | None = None
    weight_decay: float = 0.01  # the paper's

    # These may have moved; their weights are checked.
    FREE_ON_RESUME: ClassVar = Recipe.FREE_ON_RESUME | {"base", "vae", "image_encoder", "depth_model"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage not in (None, *STAGES):
            raise ValueError(f"unknown stage {self.stage!r}; use {', '.join(STAGES)}")
        if self.frames and self.frames > MAX_FRAMES:
            raise ValueError(f"frames must be at most {MAX_FRAMES}, got {self.frames}")
        if self.preset and self.base:
            raise ValueError("--base brings its own architecture; leave out --preset")
        if self.stage == "2" and not (self.base or self.init):
            raise ValueError("stage 2 freezes the UNet, so it needs a trained one; give --base, or use --stage joint")
        if self.stage == "1" and (self.pda or self.depth_model):
            raise ValueError("stage 1 trains without depth; leave out --pda and --depth-model, or use --stage 2")


@holding_output
def train_depthpilot(
    data: str | Path, output: str | Path, *, stage: str | int | None = None, **options: Any
) -> RunState:
    """Trains on the clips under `data`, and leaves a folder at `output` that `colofast.load` opens.

    `options` are the fields of `DepthPilotRecipe` and the keywords of `Session`.
    """
    session = Session(DepthPilotRecipe, data, output, stage=None if stage is None else str(stage), **options)
    recipe, stage = session.recipe, _stage(session)
    start = _starting_point(session, stage)
    parts = start.parts if start else FrozenParts(None, DEFAULT_VAE, DEFAULT_IMAGE_ENCODER)
    codec, encoder = parts.replaced(vae=recipe.vae, image_encoder=recipe.image_encoder).load()
    parts, config = FrozenParts.of(codec, encoder), _configure(recipe, stage, start, codec, encoder)
    base = start.model.base if start and stage == "2" else None  # only then does the UNet stay the base's
    if base:
        logger.info("This run saves an adapter for %s", base.name)
    estimator = DepthEstimator.load(recipe.depth_model) if recipe.depth_model and config.pda else None
    if config.pda and not (estimator or session.resumed or session.dataset.is_clean):
        check_depth_direction(session.dataset, session.dataset.clips, recipe.inverse_depth)
    clips = _encode(session, config, codec, encoder, estimator)

    height, width = (side * codec.downscale for side in config.latent_size)
    names = {"base": base.name if base else parts.svd, "vae": parts.vae, "image_encoder": parts.image_encoder}
    settled = {name: getattr(config, name) for name in _CONFIG_FIELDS}
    session.settle(
        stage=stage, height=height, width=width, depth_model=estimator and estimator.name, **names, **settled
    )
    model = with_channels_last(start.model.adapted(**asdict(config)) if start else DepthPilot(config))
    model.base = base
    model.unet.requires_grad_(stage != "2")
    if recipe.gradient_checkpointing:
        model.unet.enable_gradient_checkpointing()
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    logger.info("Stage %s trains %s parameters", stage, f"{trained:,}")

    def preview(count: int) -> np.ndarray:
        """Depth beside video, from the depth and the first frames of clips, held-out ones first."""
        chosen = (clips.held_out + clips.training)[:count]
        records = np.stack([encoded.read(0, config.frames) for _, encoded in chosen])
        pipe = DepthPilotPipeline(model, codec.to(session.device), encoder.to(session.device), session.fps)
        pipe.cuda_graphs = False
        first_latents = torch.from_numpy(records["posterior"][:, 0, 0].astype(np.float32))
        result = pipe(
            records["depth"] if config.pda else None,
            [codec.decode(latent)[0] for latent in first_latents.split(1)],
            num_inference_steps=_PREVIEW_STEPS,
            generator=torch.Generator().manual_seed(0),
            progress=False,
        )
        codec.cpu()
        encoder.cpu()
        return result.side_by_side() if config.pda else result.frames

    examples = partial(DepthPilotExamples, config=config, fps=session.fps)
    return session.fit(DepthPilotObjective(model, parts, session.fps), examples, preview)


def _stage(session: Session[DepthPilotRecipe]) -> str:
    """The stage that was asked for, or else the one that the data and the starting point allow."""
    recipe, dataset = session.recipe, session.dataset
    lacking = [] if recipe.depth_model else [c.video for c in dataset.clips if not dataset.annotation(c, "depth")]
    if recipe.stage is None and recipe.pda is None and len(lacking) == len(dataset.clips):
        warnings.warn("the clips have no depth, so this is stage 1; --depth-model would estimate it", stacklevel=3)
        return "1"
    if lacking and recipe.stage != "1" and recipe.pda is not False:
        raise ValueError(
            f"these clips have no depth: {name_some(lacking)}; put it in {dataset.root / 'depth'}, "
            "estimate it with --depth-model, or train --stage 1"
        )
    return recipe.stage or ("2" if recipe.base or recipe.init else "joint")


def _starting_point(session: Session[DepthPilotRecipe], stage: str) -> SavedDepthPilot | None:
    recipe = session.recipe
    # Only an adapter goes on needing its base.
    base = recipe.base and (session.keep("base", recipe.base) if stage == "2" else recipe.base)
    if folder := session.resumed or (recipe.init and model_folder(recipe.init)):
        return load_depthpilot(folder, base)
    return open_base(base) if base else None


def _configure(
    recipe: DepthPilotRecipe, stage: str, start: SavedDepthPilot | None, codec: FrameCodec, encoder: ImageEncoder
) -> DepthPilotConfig:
    sizes = {"channels": codec.channels, "downscale": codec.downscale, "embedding_width": encoder.width}
    config = start.model.config if start else DepthPilotConfig.preset(recipe.preset or DEFAULT_PRESET, **sizes)
    check_parts_fit(config, codec, encoder)
    changes: dict[str, Any] = {}
    if stage == "1" or not config.pda:
        changes["pda"] = changes["asd"] = stage != "1"
    if recipe.height and recipe.width:
        changes["latent_size"] = latent_size(recipe.height, recipe.width, codec.downscale, 1)
    config = replace(config, **changes | dict(given_fields(recipe, _CONFIG_FIELDS)))
    if stage == "2" and not (config.pda or config.asd):
        raise ValueError("with --no-pda and --no-asd, stage 2 has nothing to train; stage 1 gives that baseline")
    return config


def _encode(
    session: Session[DepthPilotRecipe],
    config: DepthPilotConfig,
    codec: FrameCodec,
    encoder: ImageEncoder,
    estimator: DepthEstimator | None,
) -> TrainingClips:
    """Caches, for each frame, what `DepthPilotExamples` reads. The frozen parts then leave the device."""
    inverse, frozen = session.recipe.inverse_depth, {"vae": codec, "image_encoder": encoder, "depth_model": estimator}
    used: dict[str, Any] = {option: part for option, part in frozen.items() if part is not None}
    identity = ["depthpilot", str(session.encoder_dtype), config.pda, config.reference_latent, inverse]
    for option, part in used.items():
        identity.append(digest := part_digest(part))
        session.require_same(option, digest, f"the {option.replace('_', ' ').replace('vae', 'VAE')} {part.name}")
        part.to(session.device, torch.float32 if part is estimator else session.encoder_dtype)

    def encode(frames: np.ndarray, depth: np.ndarray | None = None) -> dict[str, np.ndarray]:
        posterior = encode_posterior(codec, frames)
        fields = {"posterior": posterior, "embedding": encoder(torch.from_numpy(frames)).cpu().numpy()}
        if config.reference_latent:
            fields["reference"] = codec.unscale(torch.from_numpy(posterior[:, 0])).numpy()
        depth = depth if estimator is None else estimate_depth(estimator, frames, inverse)
        return fields if depth is None else fields | {"depth": depth}

    height, width = (side * codec.downscale for side in config.latent_size)
    reader = partial(read_depth, inverse=bool(inverse)) if config.pda and estimator is None else None
    clips = session.encode(encode, json.dumps(identity), height, width, config.frames, reader)
    for part in used.values():
        part.cpu()
    return clips
