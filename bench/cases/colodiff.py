"""ColoDiff with random weights: a clip or a stream's window, as uint8 frames on the host, and one training step."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Providers, Scale, Workload, lacks_fp8
from bench.rivals.autoencoder import DECODER_FLOPS_PER_PIXEL, random_vae
from bench.rivals.colodiff import PlainColoDiff, dpm_solver, graphed, windows
from bench.rivals.compiling import compiler_arguments
from bench.rivals.weights import sharing_weights
from colofast.models import ColoDiff, ColoDiffConfig, FrameCodec
from colofast.pipelines import ColoDiffPipeline
from colofast.pipelines.colodiff.windows import count_context_frames
from colofast.sampling import TRAIN_STEPS, NoiseSchedule
from colofast.tuning.calls import Call

PROVIDERS = ("colofast", "eager", "compiled")
SAMPLER = "dpm++"
DECODED_PIXELS = {"cuda": 8 * 640 * 512, "cpu": 640 * 512}  # at a time, by the rivals


class Setting(NamedTuple):
    frames: int
    steps: int
    batch: int  # in training
    cases: dict[str, tuple[str, int, int]]  # preset, width and height


SETTINGS: dict[Scale, Setting] = {
    # The paper's batch of 32 was spread over two GPUs.
    "gpu": Setting(16, 10, 16, {"colodiff_640x512": ("paper", 640, 512), "colodiff_128": ("paper", 128, 128)}),
    "cpu": Setting(4, 10, 8, {"colodiff_640x512": ("small", 640, 512), "colodiff_128": ("tiny", 128, 128)}),
    # Only a step between the first and the last is of second order.
    "small": Setting(2, 3, 2, {"colodiff_640x512": ("tiny", 48, 32), "colodiff_128": ("tiny", 32, 32)}),
}


def configure(preset: str, frames: int, width: int, height: int) -> ColoDiffConfig:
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


def random_parts(
    scale: Scale, config: ColoDiffConfig, dtype: torch.dtype, device: torch.device
) -> tuple[ColoDiff, Any]:
    return random_model(config, device).to(dtype).eval(), torch.nn.Module.to(
        random_vae(scale == "small"), device, dtype
    )


def pipeline(model: ColoDiff, vae: Any, fp8: bool = False) -> ColoDiffPipeline:
    return ColoDiffPipeline(model, FrameCodec(sharing_weights(vae), "random"), fp8=fp8)


def rival(provider: str, model: ColoDiff, vae: Any, fp8: bool = False) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """Its denoiser, and its way from a clip's latents to frames on the host."""
    vae = sharing_weights(vae)

    def to_frames(chunk: Tensor) -> Tensor:
        images = vae.decoder(vae.post_quant_conv((chunk / vae.config.scaling_factor).to(vae.dtype)))
        return (images.float() * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()

    denoiser: Any = PlainColoDiff(model, compiled=provider == "compiled", fp8=fp8)
    decoder: Any = to_frames
    if provider == "compiled":
        vae.to(memory_format=torch.channels_last)
        decoder = torch.compile(to_frames, **compiler_arguments())
        if model.pos_embed.is_cuda:
            denoiser, decoder = graphed(denoiser), graphed(decoder)
    chunk = max(DECODED_PIXELS[vae.device.type] // (64 * math.prod(model.config.latent_size)), 1)
    return denoiser, lambda latents: torch.cat([decoder(part).cpu() for part in latents[0].split(chunk)])


def sampling(provider: str, steps: int, model: ColoDiff, vae: Any, latents: Tensor, fp8: bool) -> Call:
    if provider == "colofast":
        pipe = pipeline(model, vae, fp8)
        return lambda: pipe("polyp", latents=latents, num_inference_steps=steps, sampler=SAMPLER, progress=False).frames
    (denoiser, decode), sample = rival(provider, model, vae, fp8), dpm_solver(steps)
    labels = torch.ones((1, 1), dtype=torch.long, device=latents.device)
    return torch.no_grad()(lambda: decode(sample(denoiser, latents, labels)))


def build_sampling(
    scale: Scale, config: ColoDiffConfig, dtype: torch.dtype, fp8: bool, device: torch.device
) -> Providers:
    parts = SETTINGS[scale].steps, *random_parts(scale, config, dtype, device)
    latents = torch.randn(1, config.frames, config.channels, *config.latent_size, device=device)
    providers = {name: partial(sampling, name, *parts, latents, fp8) for name in PROVIDERS}
    return providers | ({"reference": partial(sampling, "eager", *parts, latents, False)} if fp8 else {})


def streaming(provider: str, steps: int, model: ColoDiff, vae: Any) -> Call:
    """Each call gives one window's new frames. The first call also makes the opening window, which is not timed."""
    config, device = model.config, model.pos_embed.device
    generator, context = torch.Generator(device).manual_seed(0), count_context_frames(config, config.frames, None)
    if provider == "colofast":
        stream = pipeline(model, vae).stream("polyp", num_inference_steps=steps, sampler=SAMPLER, generator=generator)
        frames = islice(stream, config.frames, None)
        return lambda: np.stack(list(islice(frames, config.frames - context)))
    denoiser, decode = rival(provider, model, vae)
    shape = (1, config.frames, config.channels, *config.latent_size)
    noise = partial(torch.randn, shape, generator=generator, device=device)
    new = windows(denoiser, noise, torch.ones((1, 1), dtype=torch.long, device=device), dpm_solver(steps), context)
    return torch.no_grad()(lambda: decode(next(new)))


def build_streaming(scale: Scale, config: ColoDiffConfig, dtype: torch.dtype, device: torch.device) -> Providers:
    parts = random_parts(scale, config, dtype, device)
    return {name: partial(streaming, name, SETTINGS[scale].steps, *parts) for name in PROVIDERS}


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
    frames, steps, batch, cases = SETTINGS[scale]
    dtype, training_dtype = (torch.float16, torch.bfloat16) if scale == "gpu" else (torch.float32, torch.float32)
    for case, (preset, width, height) in cases.items():
        config, size = configure(preset, frames, width, height), f"preset={preset} size={width}x{height} F={frames}"
        shape, per_frame = (
            f"{size} steps={steps} sampler={SAMPLER} guidance=1",
            DECODER_FLOPS_PER_PIXEL * width * height,
        )
        is_large = case == "colodiff_640x512"
        is_clip_only = is_large and scale == "cpu"  # each of its other workloads would take a CPU minutes
        for fp8 in (False, True) if is_large and not is_clip_only and not lacks_fp8() else (False,):
            yield Workload(
                case + "_fp8" * fp8,
                shape,
                dtype,
                "sample",
                partial(build_sampling, scale, config, dtype, fp8),
                flops=steps * transformer_flops(config, fp8) + frames * per_frame,
                graph=False,
                headline=True,
                tolerance=0.1 if fp8 else 1e-2,
            )
        if is_clip_only:
            continue
        if is_large:
            new = frames - count_context_frames(config, frames, None)
            yield Workload(
                "colodiff_stream_640x512",
                f"{shape} new={new}",
                dtype,
                "sample",
                partial(build_streaming, scale, config, dtype),
                flops=steps * transformer_flops(config) + new * per_frame,
                graph=False,
                headline=True,
                tolerance=1e-2,
            )
        clips = 1 if is_large else batch
        yield Workload(
            "train_colodiff" + "_640x512" * is_large,
            f"{size} B={clips}",
            training_dtype,
            "train",
            partial(build_training, clips, config, training_dtype),
            flops=3 * clips * transformer_flops(config),
            graph=False,
            headline=not is_large,
        )
