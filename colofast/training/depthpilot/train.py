"""Training DepthPilot on SVD's own loss, in stages."""

import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.data.dataset import name_some
from colofast.data.depth import normalise_depth
from colofast.data.depth_direction import check_depth_direction
from colofast.data.depth_files import read_depth
from colofast.models import DepthPilot, DepthPilotConfig, FrameCodec
from colofast.models.codec import with_channels_last
from colofast.models.depthpilot.depth_estimator import DepthEstimator
from colofast.models.depthpilot.image_encoder import ImageEncoder
from colofast.models.depthpilot.model import added_time_ids
from colofast.outputs import holding_output
from colofast.pipelines.depthpilot.inputs import estimate_depth
from colofast.pipelines.depthpilot.pipeline import DepthPilotPipeline, check_parts_fit, load_parts, names_of_parts
from colofast.sampling.euler import input_scale, timestep_of, velocity
from colofast.specs import latent_size
from colofast.specs.depthpilot import SPEC
from colofast.store import SavedModel, open_base
from colofast.training.colodiff.objective import encode_posterior
from colofast.training.examples.batches import Batch, Example
from colofast.training.examples.clips import EncodedClips, TrainingClips
from colofast.training.examples.windows import Windows
from colofast.training.runs.folder import RunState
from colofast.training.session import Session, part_digest

logger = logging.getLogger(__name__)

_PREVIEW_STEPS = 10
LOG_SIGMA_MEAN, LOG_SIGMA_DEVIATION = 0.7, 1.6


class DepthPilotExamples(Windows):
    """A window's first frame is its reference. Its depth is normalised on its own, as a generated clip's is."""

    def __init__(self, clips: EncodedClips, config: DepthPilotConfig, fps: float) -> None:
        super().__init__(clips, config.frames)
        self.config = config
        self._time_ids = np.array(added_time_ids(fps), np.float32)

    def draw(self, position: int, rng: np.random.Generator) -> Example:
        _, records = self.window(position, rng)
        mean, deviation = records["posterior"].astype(np.float32).swapaxes(0, 1)
        kept = np.float32(rng.random() >= self.config.image_dropout)  # the null reference is zeros
        example = {
            "clean": mean + deviation * rng.standard_normal(mean.shape, np.float32),  # (F, C, h, w)
            "noise": rng.standard_normal(mean.shape, np.float32),
            "sigma": np.array(rng.lognormal(LOG_SIGMA_MEAN, LOG_SIGMA_DEVIATION), np.float32),
            "embedding": records["embedding"][:1] * kept,  # (1, width)
            "time_ids": self._time_ids,
        }
        if self.config.pda:
            example["depth"] = normalise_depth(records["depth"])  # (F, H, W)
        if self.config.reference_latent:
            example["reference"] = records["reference"][0] * kept  # (C, h, w)
        return example


def denoising_loss(forward: Callable[..., Tensor], batch: Batch) -> Tensor:
    clean, noise, sigma = batch["clean"], batch["noise"], batch["sigma"][:, None, None, None, None]
    conditions = batch["embedding"], batch["time_ids"], batch.get("depth"), batch.get("reference")
    prediction = forward((clean + sigma * noise) * input_scale(sigma), timestep_of(batch["sigma"]), *conditions)
    return F.mse_loss(prediction.float(), velocity(clean, noise, sigma))


@holding_output
def train_depthpilot(
    data: str | Path, output: str | Path, *, stage: str | int | None = None, **options: Any
) -> RunState:
    """Trains a DepthPilot, and leaves a folder that `colofast.load` opens.

    Args:
        data: Class folders of videos or frame folders, or a dataset.
        output: The run's folder.
        stage: 1, 2 or "joint". By default, the one that the data and the starting point allow.
        **options: Those of `colofast train depthpilot`, as `Session` describes.
    """
    session = Session(SPEC, data, output, stage=None if stage is None else str(stage), **options)
    recipe, stage = session.recipe, _stage(session)
    start = _starting_point(session, stage)
    given = {name: getattr(recipe, name) for name in ("vae", "image_encoder") if getattr(recipe, name)}
    codec, encoder = load_parts({**(start.parts if start else SPEC.default_parts), **given})
    parts, config = names_of_parts(codec, encoder), _configure(session, stage, start, codec, encoder)
    base = start.model.base if start and stage == "2" else None  # only then does the UNet stay the base's
    if base:
        logger.info("This run saves an adapter for %s", base.name)
    estimator = DepthEstimator.load(recipe.depth_model) if recipe.depth_model and config.pda else None
    if config.pda and not (estimator or session.resumed or session.dataset.is_clean):
        check_depth_direction(session.dataset, session.dataset.clips, recipe.inverse_depth)
    clips = _encode(session, config, codec, encoder, estimator)

    names = {"base": base.name if base else parts["svd"], "vae": parts["vae"], "image_encoder": parts["image_encoder"]}
    session.settle(config, stage=stage, depth_model=estimator and estimator.name, **names)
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
    return session.fit(model, denoising_loss, examples, preview, None, **parts)


def _stage(session: Session) -> str:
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


def _starting_point(session: Session, stage: str) -> SavedModel | None:
    recipe = session.recipe
    # Only an adapter goes on needing its base.
    base = recipe.base and (
        session.keep("base", recipe.base, partial(open_base, spec=SPEC)) if stage == "2" else recipe.base
    )
    return session.start(base=base) or (open_base(base, SPEC) if base else None)


def _configure(
    session: Session, stage: str, start: SavedModel | None, codec: FrameCodec, encoder: ImageEncoder
) -> DepthPilotConfig:
    recipe = session.recipe
    config = session.first_config(
        start, channels=codec.channels, downscale=codec.downscale, embedding_width=encoder.width
    )
    check_parts_fit(config, codec, encoder)
    changes: dict[str, Any] = {}
    if stage == "1" or not config.pda:
        changes["pda"] = changes["asd"] = stage != "1"
    if recipe.height and recipe.width:
        changes["latent_size"] = latent_size(recipe.height, recipe.width, codec.downscale)
    config = replace(config, frames=recipe.frames or config.frames, **changes | recipe.model_options)
    if stage == "2" and not (config.pda or config.asd):
        raise ValueError("with --no-pda and --no-asd, stage 2 has nothing to train; stage 1 gives that baseline")
    return config


def _encode(
    session: Session,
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
