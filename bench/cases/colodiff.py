"""ColoDiff with random weights: a clip or a stream's window, as uint8 frames on the host, and one training step."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Call, Providers, Scale, Workload, lacks_fp8
from bench.rivals.autoencoder import DECODER_FLOPS_PER_PIXEL, random_vae
from bench.rivals.colodiff import PlainColoDiff, ddim, graphed, windows
from colofast.models import ColoDiff, ColoDiffConfig, FrameCodec
from colofast.pipelines import ColoDiffPipeline
from colofast.pipelines.colodiff_windows import count_context_frames
from colofast.sampling import TRAIN_STEPS, NoiseSchedule

PROVIDERS = ("colofast", "eager", "compiled")
DECODED_PIXELS = 8 * 640 * 512  # at a time, by the rivals
# scale -> preset, frames, steps, the training batch, and (width, height) by case
SETTINGS: dict[Scale, tuple[str, int, int, int, dict[str, tuple[int, int]]]] = {
    # The paper's batch of 32 was spread over two GPUs.
    "gpu": ("paper", 16, 10, 16, {"colodiff_640x512": (640, 512), "colodiff_128": (128, 128)}),
    "cpu": ("tiny", 4, 10, 8, {"colodiff_128": (128, 128)}),
    "small": ("tiny", 2, 2, 2, {"colodiff_640x512": (48, 32), "colodiff_128": (32, 32)}),
}


def configure(scale: Scale, width: int, height: int) -> ColoDiffConfig:
    preset, frames = SETTINGS[scale][:2]
    size, attributes = (height // 8, width // 8), {"finding": ("normal", "polyp")}
    return ColoDiffConfig.preset(preset, frames=frames, latent_size=size, attributes=attributes, prediction="noise")


def random_model(config: ColoDiffConfig, device: torch.device) -> ColoDiff:
    with device:
        model = ColoDiff(config)
    for weight in model.parameters():
        if not weight.any():  # gates, λ, biases and the head start at zero
            torch.nn.init.normal_(weight, std=config.width**-0.5 if weight.ndim == 2 else 0.2)
    return model


def transformer_flops(config: ColoDiffConfig, fp8: bool = False) -> float:
    """One forward pass of one clip: the blocks' linear layers, and half of the blocks' attention along each axis.

    Tensor cores take fp8 at twice the rate, so it counts half.
    """
    patches = config.latent_size[0] * config.latent_size[1] // config.patch_size**2
    linear = (12 if fp8 else 24) * config.width
    return config.depth * config.frames * patches * config.width * (linear + 2 * (patches + config.frames))


def decoder_for(model: ColoDiff, scale: Scale) -> Any:
    return torch.nn.Module.to(random_vae(scale == "small"), model.pos_embed.device, model.pos_embed.dtype)


def rival(provider: str, scale: Scale, model: ColoDiff, fp8: bool = False) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """Its denoiser, and its way from a clip's latents to frames on the host."""
    vae = decoder_for(model, scale)

    def to_frames(chunk: Tensor) -> Tensor:
        images = vae.decoder(vae.post_quant_conv((chunk / vae.config.scaling_factor).to(vae.dtype)))
        return (images.float() * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()

    denoiser: Any = PlainColoDiff(model, compiled=provider == "compiled", fp8=fp8)
    decoder: Any = to_frames
    if provider == "compiled":
        vae.to(memory_format=torch.channels_last)
        decoder = torch.compile(to_frames, dynamic=False)
        if model.pos_embed.is_cuda:
            denoiser, decoder = graphed(denoiser), graphed(decoder)
    chunk = max(DECODED_PIXELS // (64 * math.prod(model.config.latent_size)), 1)
    return denoiser, lambda latents: torch.cat([decoder(part).cpu() for part in latents[0].split(chunk)])


def sampling(provider: str, scale: Scale, model: ColoDiff, latents: Tensor, fp8: bool) -> Call:
    steps = SETTINGS[scale][2]
    if provider == "colofast":
        pipe = ColoDiffPipeline(model, FrameCodec(decoder_for(model, scale), "random"), fp8=fp8)
        return lambda: pipe("polyp", latents=latents, num_inference_steps=steps, progress=False).frames
    denoiser, decode = rival(provider, scale, model, fp8)
    labels = torch.ones((1, 1), dtype=torch.long, device=latents.device)
    return torch.no_grad()(lambda: decode(ddim(denoiser, latents, labels, steps)))


def build_sampling(
    scale: Scale, config: ColoDiffConfig, dtype: torch.dtype, fp8: bool, device: torch.device
) -> Providers:
    model = random_model(config, device).to(dtype).eval()
    latents = torch.randn(1, config.frames, config.channels, *config.latent_size, device=device)
    providers = {name: partial(sampling, name, scale, model, latents, fp8) for name in PROVIDERS}
    return providers | {"reference": partial(sampling, "eager", scale, model, latents, False)}


def streaming(provider: str, scale: Scale, model: ColoDiff) -> Call:
    """Each call gives one window's new frames. The first call also makes the opening window, which is not timed."""
    config, steps, device = model.config, SETTINGS[scale][2], model.pos_embed.device
    generator, context = torch.Generator(device).manual_seed(0), count_context_frames(config, config.frames, None)
    if provider == "colofast":
        pipe = ColoDiffPipeline(model, FrameCodec(decoder_for(model, scale), "random"))
        frames = islice(pipe.stream("polyp", num_inference_steps=steps, generator=generator), config.frames, None)
        return lambda: np.stack(list(islice(frames, config.frames - context)))
    denoiser, decode = rival(provider, scale, model)
    shape = (1, config.frames, config.channels, *config.latent_size)
    noise = partial(torch.randn, shape, generator=generator, device=device)
    new = windows(denoiser, noise, torch.ones((1, 1), dtype=torch.long, device=device), steps, context)
    return torch.no_grad()(lambda: decode(next(new)))


def build_streaming(scale: Scale, config: ColoDiffConfig, dtype: torch.dtype, device: torch.device) -> Providers:
    model = random_model(config, device).to(dtype).eval()
    return {name: partial(streaming, name, scale, model) for name in PROVIDERS}


def training(provider: str, initial: ColoDiff, dtype: torch.dtype, batch: tuple[Tensor, ...]) -> Call:
    model = copy.deepcopy(initial)
    network = model if provider == "colofast" else PlainColoDiff(model, compiled=provider == "compiled")
    clean, noise, timesteps, labels = batch
    in_graph = provider == "compiled" and clean.is_cuda
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True, capturable=in_graph)

    def step() -> list[Any]:
        optimizer.zero_grad()
        with torch.autocast(clean.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=not in_graph):
            predicted = network(NoiseSchedule().add_noise(clean, noise, timesteps), timesteps, labels)
        loss = F.mse_loss(predicted.float(), noise)
        loss.backward()
        optimizer.step()
        return [loss.detach(), model.patch_embed.weight.grad]  # this gradient has passed through every block

    return graphed(step) if in_graph else step


def build_training(size: int, config: ColoDiffConfig, dtype: torch.dtype, device: torch.device) -> Providers:
    clean, noise = torch.randn(2, size, config.frames, config.channels, *config.latent_size, device=device)
    timesteps = torch.randint(TRAIN_STEPS, (size, config.frames), device=device)
    batch = clean, noise, timesteps, torch.randint(3, (size, 1), device=device)
    model = random_model(config, device)
    return {name: partial(training, name, model, dtype, batch) for name in PROVIDERS}


def workloads(scale: Scale) -> Iterator[Workload]:
    preset, frames, steps, batch, sizes = SETTINGS[scale]
    dtype, training_dtype = (torch.float16, torch.bfloat16) if scale == "gpu" else (torch.float32, torch.float32)
    for case, (width, height) in sizes.items():
        config, size = configure(scale, width, height), f"preset={preset} size={width}x{height} F={frames}"
        shape, per_frame = f"{size} steps={steps} guidance=1", DECODER_FLOPS_PER_PIXEL * width * height
        is_large = case == "colodiff_640x512"
        for fp8 in (False, True) if is_large and not lacks_fp8() else (False,):
            yield Workload(
                case + "_fp8" * fp8, shape, dtype, "sample", partial(build_sampling, scale, config, dtype, fp8),
                flops=steps * transformer_flops(config, fp8) + frames * per_frame,
                graph=False, headline=True, tolerance=0.1 if fp8 else 1e-2,
            )  # fmt: skip
        if is_large:
            new = frames - count_context_frames(config, frames, None)
            yield Workload(
                "colodiff_stream_640x512", f"{shape} new={new}", dtype, "sample",
                partial(build_streaming, scale, config, dtype),
                flops=steps * transformer_flops(config) + new * per_frame, graph=False, headline=True, tolerance=1e-2,
            )  # fmt: skip
        clips = 1 if is_large else batch
        yield Workload(
            "train_colodiff" + "_640x512" * is_large, f"{size} B={clips}", training_dtype, "train",
            partial(build_training, clips, config, training_dtype),
            flops=3 * clips * transformer_flops(config), graph=False, headline=not is_large,
        )  # fmt: skip
