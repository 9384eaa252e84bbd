"""ColoDiff with random weights: sampling, from the call to uint8 frames on the host, and one training step."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Call, Providers, Scale, Workload
from bench.rivals.autoencoder import DECODER_FLOPS_PER_PIXEL, random_vae
from bench.rivals.colodiff import PlainColoDiff, ddim, graphed
from colofast.models import ColoDiff, ColoDiffConfig, FrameCodec
from colofast.pipelines import ColoDiffPipeline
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


def transformer_flops(config: ColoDiffConfig) -> float:
    """One forward pass of one clip: the blocks' linear layers, and half of the blocks' attention along each axis."""
    patches = config.latent_size[0] * config.latent_size[1] // config.patch_size**2
    return config.depth * config.frames * patches * config.width * (24 * config.width + 2 * (patches + config.frames))


def sampling(provider: str, scale: Scale, model: ColoDiff, latents: Tensor) -> Call:
    steps, device, dtype = SETTINGS[scale][2], latents.device, model.pos_embed.dtype
    vae: Any = torch.nn.Module.to(random_vae(scale == "small"), device, dtype)
    if provider == "colofast":
        pipe = ColoDiffPipeline(model, FrameCodec(vae, "random"))
        return lambda: pipe("polyp", latents=latents, num_inference_steps=steps, progress=False).frames

    def to_frames(chunk: Tensor) -> Tensor:
        images = vae.decoder(vae.post_quant_conv((chunk / vae.config.scaling_factor).to(dtype)))
        return (images.float() * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()

    denoiser: Any = PlainColoDiff(model, compiled=provider == "compiled")
    decoder: Any = to_frames
    if provider == "compiled":
        vae.to(memory_format=torch.channels_last)
        decoder = torch.compile(to_frames, dynamic=False)
        if device.type == "cuda":
            denoiser, decoder = graphed(denoiser), graphed(decoder)
    labels = torch.ones((1, 1), dtype=torch.long, device=device)
    chunk = max(DECODED_PIXELS // (64 * latents.shape[-2] * latents.shape[-1]), 1)

    @torch.no_grad()
    def generate() -> Tensor:
        return torch.cat([decoder(part).cpu() for part in ddim(denoiser, latents, labels, steps)[0].split(chunk)])

    return generate


def build_sampling(scale: Scale, config: ColoDiffConfig, dtype: torch.dtype, device: torch.device) -> Providers:
    model = random_model(config, device).to(dtype).eval()
    latents = torch.randn(1, config.frames, config.channels, *config.latent_size, device=device)
    return {name: partial(sampling, name, scale, model, latents) for name in PROVIDERS}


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


def build_training(scale: Scale, config: ColoDiffConfig, dtype: torch.dtype, device: torch.device) -> Providers:
    size = SETTINGS[scale][3]
    clean, noise = torch.randn(2, size, config.frames, config.channels, *config.latent_size, device=device)
    timesteps = torch.randint(TRAIN_STEPS, (size, config.frames), device=device)
    batch = clean, noise, timesteps, torch.randint(3, (size, 1), device=device)
    model = random_model(config, device)
    return {name: partial(training, name, model, dtype, batch) for name in PROVIDERS}


def workloads(scale: Scale) -> Iterator[Workload]:
    preset, frames, steps, batch, sizes = SETTINGS[scale]
    dtype = torch.float16 if scale == "gpu" else torch.float32
    for case, (width, height) in sizes.items():
        config = configure(scale, width, height)
        yield Workload(
            case, f"preset={preset} size={width}x{height} F={frames} steps={steps} guidance=1", dtype, "sample",
            partial(build_sampling, scale, config, dtype),
            flops=steps * transformer_flops(config) + DECODER_FLOPS_PER_PIXEL * frames * width * height,
            graph=False, headline=True, tolerance=1e-2,
        )  # fmt: skip

    width, height = sizes["colodiff_128"]
    config, dtype = configure(scale, width, height), torch.bfloat16 if scale == "gpu" else torch.float32
    yield Workload(
        "train_colodiff", f"preset={preset} size={width}x{height} F={frames} B={batch}", dtype, "train",
        partial(build_training, scale, config, dtype),
        flops=3 * batch * transformer_flops(config), graph=False, headline=True,
    )  # fmt: skip
