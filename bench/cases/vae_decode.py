"""Stable Diffusion's decoder on one clip's latents, patched, beside diffusers eager and compiled."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import colofast
from bench.registry import Call, Providers, Scale, Workload
from bench.rivals.autoencoder import DECODER_FLOPS_PER_PIXEL, random_vae

SIZES: dict[Scale, tuple[int, int, int]] = {"gpu": (16, 512, 640), "cpu": (1, 512, 640), "small": (2, 32, 40)}
CHUNK = 8  # frames decoded at a time, by every provider


def decoding(provider: str, latents: Tensor, small: bool) -> Call:
    vae = random_vae(small)
    torch.nn.Module.to(vae, latents.device, latents.dtype)  # diffusers' own `to` logs a warning about any cast
    if provider != "eager":  # in eager mode channels-last is the slower layout, for want of a GroupNorm kernel
        vae.to(memory_format=torch.channels_last)
    if provider == "colofast":
        colofast.patch(vae)
    if provider == "compiled":
        vae.decoder.compile(dynamic=False)
    return torch.no_grad()(lambda: [vae.decode(chunk).sample for chunk in latents.split(CHUNK)])


def build(scale: Scale, dtype: torch.dtype, device: torch.device) -> Providers:
    frames, height, width = SIZES[scale]
    latents = torch.randn(frames, 4, height // 8, width // 8, dtype=dtype, device=device)
    return {name: partial(decoding, name, latents, scale == "small") for name in ("colofast", "eager", "compiled")}


def workloads(scale: Scale) -> Iterator[Workload]:
    frames, height, width = SIZES[scale]
    dtype = torch.float16 if scale == "gpu" else torch.float32
    yield Workload(
        "vae_decode_640x512",
        f"F={frames} H={height} W={width}",
        dtype,
        "forward",
        partial(build, scale, dtype),
        flops=0 if scale == "small" else DECODER_FLOPS_PER_PIXEL * frames * height * width,
        headline=True,
        tolerance=1e-2 if scale == "gpu" else 1e-3,  # thirty layers of rounding, in eager's result as well
    )
