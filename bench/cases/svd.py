"""Stable Video Diffusion at 1024x576 after `colofast.patch`, beside the same weights in diffusers, eager and compiled.

`svd_1024x576` is diffusers' own pipeline for all three, from the call to uint8 frames on the host. A step keeps the
GPU busy for far longer than it takes to launch, so none of them uses a CUDA graph there. `svd_unet` and `svd_decode`
are its two parts, each timed inside a graph and outside one. A CPU runs those two at full width, on two small frames.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import colofast
from bench.cases.depthpilot import random_clip
from bench.cases.patched_models import model_call
from bench.registry import Providers, Scale, Workload, in_a_graph_and_not
from bench.rivals.compiling import compiler_arguments
from bench.rivals.depthpilot import compile_blocks
from bench.rivals.weights import sharing_weights
from colofast.models.codec import with_channels_last
from colofast.tuning.calls import Call

# For one clip of 14 frames at 1024x576, from torch's FLOP counter on the plain models.
PASS_FLOPS, DECODER_FLOPS = 44.8e12, 97.2e12
NARROW_UNET = {"block_out_channels": (64, 128, 256, 256), "num_attention_heads": (1, 2, 4, 4)}


class Setting(NamedTuple):
    unet: str  # "svd"; "narrow", which has SVD's layers at a fifth of their width; or "small"
    width: int
    height: int
    frames: int
    steps: int

    @property
    def latents(self) -> tuple[int, int]:
        return self.height // 8, self.width // 8

    def __str__(self) -> str:
        return f"unet={self.unet} size={self.width}x{self.height} F={self.frames}"


SETTINGS: dict[Scale, Setting] = {
    "gpu": Setting("svd", 1024, 576, 14, 25),
    "cpu": Setting("narrow", 256, 128, 4, 2),
    "small": Setting("small", 32, 16, 2, 1),
}
PARTS = SETTINGS | {"cpu": Setting("svd", 256, 256, 2, 1)}  # for the forward pass of the UNet, and for the decoder


def make_unet(setting: Setting, dtype: torch.dtype, device: torch.device) -> Any:
    from bench.rivals.svd import random_unet

    with device:
        unet = random_unet(setting.unet == "small", **(NARROW_UNET if setting.unet == "narrow" else {}))
    return nn.Module.to(unet, device, dtype)  # diffusers' own `to` logs a warning about any cast


def make_vae(setting: Setting, dtype: torch.dtype, device: torch.device) -> Any:
    from bench.rivals.svd import random_temporal_vae

    return nn.Module.to(random_temporal_vae(setting.unet != "svd"), device, dtype)


def prepare(provider: str, model: nn.Module) -> None:
    if provider != "eager":  # in eager mode channels-last is the slower layout, for want of a GroupNorm kernel
        with_channels_last(model)
    if provider == "colofast":
        colofast.patch(model)
    if provider == "compiled":
        compile_blocks(model)


def providers(set_up: Callable[[str], Call], setting: Setting) -> Providers:
    # Compiling some thirty kinds of block takes a CPU minutes, which are spent on the full width alone.
    names = ("colofast", "eager") if setting.unet == "narrow" else ("colofast", "eager", "compiled")
    return {name: partial(set_up, name) for name in names}


def sampling(
    setting: Setting, networks: nn.ModuleList, encoder: nn.Module, device: torch.device, provider: str
) -> Call:
    from diffusers import StableVideoDiffusionPipeline
    from transformers import CLIPImageProcessorPil

    from bench.rivals.svd import scheduler

    unet, vae = own = sharing_weights(networks)
    prepare(provider, own)
    pipe = StableVideoDiffusionPipeline(vae, encoder, unet, scheduler(), CLIPImageProcessorPil())
    pipe.set_progress_bar_config(disable=True)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (setting.height, setting.width, 3), np.uint8))

    def generate() -> Tensor:
        sizes = setting.height, setting.width, setting.frames, setting.steps
        frames = pipe(image, *sizes, generator=torch.Generator(device).manual_seed(0), output_type="pt").frames
        return (frames * 255).round().to(torch.uint8).movedim(2, -1).cpu()

    return generate


def build_sampling(setting: Setting, dtype: torch.dtype, device: torch.device) -> Providers:
    unet, vae = make_unet(setting, dtype, device), make_vae(setting, dtype, device)
    with device:
        encoder = random_clip(setting.unet != "svd", unet.config.cross_attention_dim).to(dtype).eval()
    return providers(partial(sampling, setting, nn.ModuleList([unet, vae]), encoder, device), setting)


def build_denoising(setting: Setting, training: bool, dtype: torch.dtype, device: torch.device) -> Providers:
    unet, batch = make_unet(setting, dtype, device).train(training).requires_grad_(training), 1 if training else 2
    if training:
        unet.enable_gradient_checkpointing()
    shapes = [(batch, setting.frames, 8, *setting.latents), (batch,), (batch, 1, unet.config.cross_attention_dim)]
    inputs = [torch.randn(shape, dtype=dtype, device=device) for shape in (*shapes, (batch, 3))]
    return providers(lambda provider: model_call(unet, inputs, partial(prepare, provider)), setting)


def decoding(plain: Any, latents: Tensor, provider: str) -> Call:
    vae = sharing_weights(plain)
    if provider == "compiled" and latents.is_cpu:  # frozen blocks are each traced anew, so one graph costs no more
        with_channels_last(vae).decoder.compile(**compiler_arguments())
    else:
        prepare(provider, vae)
    return torch.no_grad()(lambda: vae.decode(latents, len(latents)).sample)


def build_decoding(setting: Setting, dtype: torch.dtype, device: torch.device) -> Providers:
    latents = torch.randn(setting.frames, 4, *setting.latents, dtype=dtype, device=device)
    return providers(partial(decoding, make_vae(setting, dtype, device), latents), setting)


def workloads(scale: Scale) -> Iterator[Workload]:
    setting, parts, on_gpu = SETTINGS[scale], PARTS[scale], scale == "gpu"
    dtype, training_dtype = (torch.float16, torch.bfloat16) if on_gpu else (torch.float32, torch.float32)
    tolerance = 2e-2 if on_gpu else None  # rounding adds up over the layers, in eager's result as well
    yield Workload(
        "svd_1024x576",
        f"{setting} steps={setting.steps} guidance=3",
        dtype,
        "sample",
        partial(build_sampling, setting, dtype),
        flops=on_gpu * (2 * setting.steps * PASS_FLOPS + DECODER_FLOPS),
        graph=False,
        headline=True,
        tolerance=2e-2,
    )
    unet = Workload(
        "svd_unet",
        f"{parts} B=2",
        dtype,
        "forward",
        partial(build_denoising, parts, False, dtype),
        flops=on_gpu * 2 * PASS_FLOPS,
        headline=not on_gpu,
        tolerance=tolerance,
    )
    yield from in_a_graph_and_not(unet, scale)
    yield Workload(
        "svd_unet",
        f"{setting} B=1 checkpointed",
        training_dtype,
        "train",
        partial(build_denoising, setting, True, training_dtype),
        flops=on_gpu * 3 * PASS_FLOPS,
        graph=False,
        tolerance=0.1 if on_gpu else None,
    )
    decoder = Workload(
        "svd_decode",
        str(parts),
        dtype,
        "forward",
        partial(build_decoding, parts, dtype),
        flops=on_gpu * DECODER_FLOPS,
        headline=not on_gpu,
        tolerance=tolerance,
    )
    yield from in_a_graph_and_not(decoder, scale)
