"""Training EndoGen on the cross-entropy of each next token."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from colofast import ops
from colofast.data import weights_digest
from colofast.models import EndoGen, EndoGenConfig, VQTokenizer
from colofast.models.pretrained import recorded_name
from colofast.models.sgp import check_tokenizer, encode_clips
from colofast.outputs import holding_output
from colofast.pipelines import EndoGenPipeline, load_tokenizer
from colofast.specs.endogen import SPEC, EndoGenRecipe
from colofast.store import SavedModel, is_imported
from colofast.training.examples.batches import Batch, Example
from colofast.training.examples.clips import EncodedClips
from colofast.training.examples.windows import Windows, drop_labels, training_indices
from colofast.training.runs.folder import RunState
from colofast.training.session import Session

DEFAULT_SIZE = 128


def encode_window(config: EndoGenConfig, tokenizer: VQTokenizer, frames: np.ndarray) -> np.ndarray:
    """uint8 (F, H, W, 3) -> int32 (F, tokens / F): the window's tokens in order, cut into the cache's row a frame.

    The frames after a clip's last whole window get rows of zeros, which are never read.
    """
    if len(frames) < config.frames:
        return np.zeros((len(frames), config.tokens // config.frames), np.int32)
    return encode_clips(torch.from_numpy(frames)[None], config, tokenizer).view(len(frames), -1).int().cpu().numpy()


class EndoGenExamples(Windows):
    """A mosaic is tokenised whole, so a clip's windows follow one another from its first frame."""

    def __init__(self, clips: EncodedClips, config: EndoGenConfig) -> None:
        super().__init__(clips, config.frames)
        self.config = config

    def draw(self, position: int, rng: np.random.Generator) -> Example:
        clip, tokens = self.window(position)
        labels = training_indices(clip.labels, self.config.attributes)
        return {
            "tokens": tokens.reshape(-1).astype(np.int64),
            "labels": drop_labels(labels, self.config.null_labels, self.config.label_dropout, rng),
        }


class NextTokenLoss(nn.Module):
    """A module, because several processes share gradients only through a `forward`."""

    def __init__(self, model: EndoGen) -> None:
        super().__init__()
        self.endogen = model

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """The mean loss for (B, L) tokens and (B, attributes) labels."""
        hidden = self.endogen.hidden_states(tokens[:, :-1], labels)
        return ops.linear_cross_entropy(hidden, self.endogen.output.weight, tokens)


def next_token_loss(forward: Callable[..., Tensor], batch: Batch) -> Tensor:
    """`forward` is a `NextTokenLoss`."""
    return forward(batch["tokens"], batch["labels"])


@holding_output
def train_endogen(data: str | Path, output: str | Path, **options: Any) -> RunState:
    """Trains an EndoGen, and leaves a folder that `colofast.load` opens.

    Args:
        data: Class folders of videos or frame folders, or a dataset.
        output: The run's folder.
        **options: Those of `colofast train endogen`, as `Session` describes.
    """
    session = Session(SPEC, data, output, **options)
    recipe, start = session.recipe, session.start()
    base, source = session.first_config(start), session.resumed or recipe.init
    name = recipe.tokenizer or str((start.parts if start else SPEC.default_parts)["tokenizer"])
    name = recorded_name(session.keep("tokenizer", name, load_tokenizer))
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
    session.settle(config, tokenizer=name)
    model = start.model.adapted(config, _has_class_names(start, source)) if start else EndoGen(config)
    del start  # a second copy of the weights
    model.gradient_checkpointing = recipe.gradient_checkpointing

    def preview(count: int) -> np.ndarray:
        pipe, generator = EndoGenPipeline(model, tokenizer.to(session.device)), torch.Generator().manual_seed(0)
        frames = pipe(clips.sample_labels(count), generator=generator, progress=False).frames
        model.release_cache()
        tokenizer.cpu()
        return frames

    examples = partial(EndoGenExamples, config=config)
    return session.fit(model, next_token_loss, examples, preview, NextTokenLoss(model), tokenizer=name)


def _configure(recipe: EndoGenRecipe, base: EndoGenConfig, tokenizer: VQTokenizer, is_new: bool) -> EndoGenConfig:
    """All but the attributes, which come from the clips."""
    own, size = tokenizer.config, DEFAULT_SIZE if is_new else base.frame_size
    config = replace(base, vocab_size=own.vocab_size, downscale=own.downscale, codebook=tokenizer.codebook_digest())
    config = config.sized(recipe.frames, recipe.height or size, recipe.width or size)
    return replace(config, **recipe.model_options)


def _has_class_names(start: SavedModel, source: Any) -> bool:
    """A file's classes are only numbered, unless it is a published EndoGen. LlamaGen's 7 is not the user's "7"."""
    return not is_imported(source) or "0" not in start.model.config.attributes.get("label", ())
