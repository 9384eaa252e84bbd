"""`colofast train endogen` as a function."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from colofast.data import weights_digest
from colofast.models import EndoGen, EndoGenConfig, VQTokenizer
from colofast.models.pretrained import recorded_name
from colofast.models.sgp import check_tokenizer
from colofast.outputs import holding_output
from colofast.pipelines import SavedModel
from colofast.pipelines.endogen import EndoGenPipeline
from colofast.pipelines.importing import DEFAULT_TOKENIZER, is_imported, load_tokenizer, open_model
from colofast.training.endogen_objective import EndoGenExamples, EndoGenObjective, encode_window
from colofast.training.recipe import Recipe
from colofast.training.run_folder import RunState
from colofast.training.session import Session, given_fields

DEFAULT_PRESET, DEFAULT_SIZE = "B", 128
# The recipe's fields that are also the model's.
_CONFIG_FIELDS = ("dropout", "label_dropout", "sgp", "sat", "p_max", "sat_segment", "sat_rule")


@dataclass(frozen=True, kw_only=True)
class EndoGenRecipe(Recipe):
    weight_decay: float = 0.05
    tokenizer: str | None = None
    dropout: float | None = None
    label_dropout: float | None = None
    sgp: bool | None = None
    sat: bool | None = None
    p_max: float | None = None
    sat_segment: int | None = None
    sat_rule: str | None = None

    BETAS: ClassVar = (0.9, 0.95)
    FREE_ON_RESUME: ClassVar = Recipe.FREE_ON_RESUME | {"tokenizer"}  # it may have moved; its weights are checked


@holding_output
def train_endogen(data: str | Path, output: str | Path, **options: Any) -> RunState:
    """Trains on the clips under `data`, and leaves a folder at `output` that `colofast.load` opens.

    `options` are the fields of `EndoGenRecipe` and the keywords of `Session`. All that can be checked is checked
    before any clip is encoded.
    """
    session = Session(EndoGenRecipe, data, output, **options)
    recipe = session.recipe
    source = session.resumed or recipe.init
    start = open_model(source, "EndoGen") if source else None
    base = start.model.config if start else EndoGenConfig.preset(recipe.preset or DEFAULT_PRESET)
    name = recipe.tokenizer or (start.vae_name if start else DEFAULT_TOKENIZER)
    name = recorded_name(session.keep("tokenizer", name))
    tokenizer = load_tokenizer(name)
    if start:
        check_tokenizer(base, tokenizer, name)
    config = _configure(recipe, base, tokenizer, is_new=start is None)
    digest = weights_digest(tokenizer)
    session.require_same("tokenizer", digest, f"the tokenizer {name}")

    # Always in fp32: it is done once, and half precision would pick other codes.
    size, encode = config.frame_size, partial(encode_window, config, tokenizer.to(session.device))
    encoder_id = f"tokens {digest} {tokenizer.config} sgp={config.sgp} frames={config.frames}"
    clips = session.encode(encode, encoder_id, size, size, config.frames, chunk_frames=config.frames)
    tokenizer.cpu()

    config = replace(config, attributes=clips.attributes)
    settled = {field: getattr(config, field) for field in ("frames", *_CONFIG_FIELDS)}
    session.settle(height=size, width=size, tokenizer=name, **settled)
    model = start.model.adapted(config, _has_class_names(start, source)) if start else EndoGen(config)
    del start  # a second copy of the weights
    model.gradient_checkpointing = recipe.gradient_checkpointing

    def preview(count: int) -> np.ndarray:
        pipe, generator = EndoGenPipeline(model, tokenizer.to(session.device)), torch.Generator().manual_seed(0)
        frames = pipe(clips.sample_labels(count), generator=generator, progress=False).frames
        model.release_cache()
        tokenizer.cpu()
        return frames

    return session.fit(EndoGenObjective(model, name, session.fps), partial(EndoGenExamples, config=config), preview)


def _configure(recipe: EndoGenRecipe, base: EndoGenConfig, tokenizer: VQTokenizer, is_new: bool) -> EndoGenConfig:
    """All but the attributes, which come from the clips."""
    own, size = tokenizer.config, DEFAULT_SIZE if is_new else base.frame_size
    config = replace(base, vocab_size=own.vocab_size, downscale=own.downscale, codebook=tokenizer.codebook_digest())
    config = config.sized(recipe.frames, recipe.height or size, recipe.width or size)
    return replace(config, **given_fields(recipe, _CONFIG_FIELDS))


def _has_class_names(start: SavedModel, source: Any) -> bool:
    """A file's classes are only numbered, unless it is a published EndoGen. LlamaGen's 7 is not the user's "7"."""
    return not is_imported(source) or "0" not in start.model.config.attributes.get("label", ())
