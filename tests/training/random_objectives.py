"""Each model's objective, with random weights, and a way to draw random batches for it."""

from functools import partial

import torch

from colofast.models import (
    ColoDiff,
    ColoDiffConfig,
    DepthPilot,
    DepthPilotConfig,
    EndoGen,
    EndoGenConfig,
    VQTokenizer,
    VQTokenizerConfig,
)
from colofast.models.codec import with_channels_last
from colofast.training.colodiff.objective import denoising_loss as colodiff_loss
from colofast.training.depthpilot.train import denoising_loss as depthpilot_loss
from colofast.training.endogen.train import NextTokenLoss, next_token_loss
from colofast.training.tokenizer.train import reconstruction_loss
from colofast.training.trainer import Objective

ATTRIBUTES = {"finding": ("normal", "polyp")}


def colodiff(checkpointing=False, preset="tiny", **fields):
    config = ColoDiffConfig.preset(preset, attributes=ATTRIBUTES, **fields)
    model = ColoDiff(config)
    model.gradient_checkpointing = checkpointing

    def draw(size):
        clean, noise = torch.randn(2, size, config.frames, config.channels, *config.latent_size)
        return {
            "clean": clean,
            "noise": noise,
            "timestep": torch.randint(1000, (size,)),
            "is_context": torch.arange(config.frames) < torch.randint(2, (size, 1)),
            "labels": torch.randint(3, (size, 1)),
            "context_timestep": torch.zeros(size, dtype=torch.long),
        }

    return Objective(model, partial(colodiff_loss, config), None), draw


def depthpilot(checkpointing=False, preset="tiny", stage="joint", **fields):
    config = DepthPilotConfig.preset(preset, **fields)
    model = with_channels_last(DepthPilot(config))
    model.unet.requires_grad_(stage != "2")
    if checkpointing:
        model.unet.enable_gradient_checkpointing()

    def draw(size):
        clean, noise = torch.randn(2, size, config.frames, config.channels, *config.latent_size)
        return {
            "clean": clean,
            "noise": noise,
            "sigma": torch.randn(size).exp(),
            "embedding": torch.randn(size, 1, config.embedding_width),
            "time_ids": torch.rand(size, 3),
            "depth": torch.randn(size, config.frames, *(side * config.downscale for side in config.latent_size)),
        }

    return Objective(model, depthpilot_loss, None), draw


def endogen(checkpointing=False, preset="tiny", **fields):
    config = EndoGenConfig.preset(preset, attributes=ATTRIBUTES, **fields)
    model = EndoGen(config)
    model.gradient_checkpointing = checkpointing

    def draw(size):
        tokens = torch.randint(config.vocab_size, (size, config.tokens))
        return {"tokens": tokens, "labels": torch.randint(3, (size, 1))}

    return Objective(NextTokenLoss(model), next_token_loss, None), draw


def tokenizer(checkpointing=False):
    def draw(size):
        return {"frames": torch.randint(256, (size, 4, 16, 16, 3), dtype=torch.uint8)}

    return Objective(VQTokenizer(VQTokenizerConfig.preset("tiny", vocab_size=32)), reconstruction_loss, None), draw


SMALLEST = {
    "colodiff": partial(colodiff, depth=2, width=32, heads=1, frames=2, latent_size=(4, 4)),
    "depthpilot": partial(depthpilot, frames=2, latent_size=(4, 4), downscale=2, embedding_width=8),
    "endogen": partial(endogen, depth=2, width=32, heads=1, vocab_size=64, grid_size=6, frames=4),
    "tokenizer": tokenizer,
}
