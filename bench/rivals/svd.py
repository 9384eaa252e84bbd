"""Stable Video Diffusion as diffusers ships it, with random weights."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import AutoencoderKLTemporalDecoder, EulerDiscreteScheduler, UNetSpatioTemporalConditionModel
from torch import nn

from bench.rivals.weights import RepeatedDraws

# What stabilityai/stable-video-diffusion-img2vid changes in, or shares with, the classes' defaults.
UNET: dict[str, Any] = {
    "sample_size": 96,
    "block_out_channels": (320, 640, 1280, 1280),
    "num_attention_heads": (5, 10, 20, 20),
    "cross_attention_dim": 1024,
    "num_frames": 14,
}
VAE: dict[str, Any] = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "sample_size": 768,
}
SCHEDULER: dict[str, Any] = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "prediction_type": "v_prediction",
    "use_karras_sigmas": True,
    "sigma_min": 0.002,
    "sigma_max": 700.0,
    "timestep_spacing": "leading",
    "timestep_type": "continuous",
    "steps_offset": 1,
}

# Every kind of block, at two resolutions. diffusers fixes 32 groups, and a group of one channel would cancel biases.
SMALL_UNET: dict[str, Any] = {
    **UNET,
    "sample_size": 8,
    "down_block_types": ("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
    "up_block_types": ("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
    "block_out_channels": (64, 64),
    "num_attention_heads": (2, 2),
    "layers_per_block": 1,
    "cross_attention_dim": 32,
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 24,
}
SMALL_VAE: dict[str, Any] = {**VAE, "block_out_channels": (32, 32, 64, 64), "sample_size": 64}


def random_unet(small: bool, **changes: Any) -> UNetSpatioTemporalConditionModel:
    """SVD's UNet in fp32 on the default device, frozen, with the same weights every time."""
    return _random(lambda: UNetSpatioTemporalConditionModel(**(SMALL_UNET if small else UNET) | changes))


def random_temporal_vae(small: bool, **changes: Any) -> AutoencoderKLTemporalDecoder:
    """SVD's autoencoder, likewise. A small one keeps the latents' 4 channels and their eighth of the size."""
    return _random(lambda: AutoencoderKLTemporalDecoder(**(SMALL_VAE if small else VAE) | changes))


def scheduler() -> EulerDiscreteScheduler:
    return EulerDiscreteScheduler(**SCHEDULER)


def _random(build: Callable[[], Any]) -> Any:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        with RepeatedDraws():
            model = build()
        for module in model.modules():  # fresh ones, zeros and halves would hide a layer that ignores them
            if isinstance(module, nn.GroupNorm | nn.LayerNorm):
                nn.init.normal_(module.weight, mean=1.0, std=0.1)
                nn.init.normal_(module.bias, std=0.1)
            elif hasattr(module, "mix_factor"):
                nn.init.normal_(module.mix_factor)
    return model.eval().requires_grad_(False)
