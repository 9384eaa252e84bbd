"""DepthPilot with random weights: sampling, from the call to uint8 frames on the host, and one step of stage 2."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bench.registry import Providers, Scale, Workload
from bench.rivals.colodiff import graphed
from bench.rivals.compiling import compiler_arguments
from bench.rivals.depthpilot import PlainDepthPilot
from bench.rivals.weights import sharing_weights
from colofast.data.depth import normalise_depth
from colofast.models import DepthPilot, DepthPilotConfig
from colofast.models.codec import with_channels_last
from colofast.models.depthpilot.image_encoder import ImageEncoder
from colofast.models.depthpilot.model import added_time_ids
from colofast.models.depthpilot.temporal_codec import TemporalCodec
from colofast.pipelines import DepthPilotPipeline
from colofast.training.depthpilot.train import denoising_loss
from colofast.tuning.calls import Call

PROVIDERS = ("colofast", "eager", "compiled")
FPS, GUIDANCE = 7, 3.0
# At the paper's size, from torch's FLOP counter on the plain model, a KAN being its two dense products.
PASS_FLOPS, STAGE_2_FLOPS, DECODER_FLOPS = 5.05e12, 10.09e12, 12.07e12


class Setting(NamedTuple):
    small: bool  # small networks in place of SVD's
    side: int
    frames: int
    steps: int
    small_encoder: bool = False  # beside SVD's UNet. ViT-H runs once a clip, and would loom large beside a step or two.

    def __str__(self) -> str:
        networks = f"unet={'small' if self.small else 'svd'}" + " image_encoder=small" * self.small_encoder
        return f"{networks} size={self.side}x{self.side} F={self.frames}"


SETTINGS: dict[Scale, Setting] = {
    "gpu": Setting(False, 256, 16, 25),
    "cpu": Setting(False, 256, 2, 1, small_encoder=True),
    "small": Setting(True, 32, 2, 1),
}
TRAINING = SETTINGS | {"cpu": Setting(True, 128, 4, 1)}


def random_model(setting: Setting, device: torch.device) -> DepthPilot:
    from bench.rivals.svd import random_unet

    with device:
        unet = random_unet(setting.small)
        sizes = {"frames": setting.frames, "latent_size": (setting.side // 8,) * 2}
        model = DepthPilot(
            DepthPilotConfig.of_unet(unet.config, **sizes, depth_width=32 if setting.small else 256), unet
        )
    nn.init.constant_(model.gamma, 0.1)  # these start at zero
    for block in model.asd.values():
        for weight in block.kan.base_weight, block.kan.spline_weight:  # type: ignore[union-attr]
            nn.init.normal_(weight, std=0.1 * len(weight) ** -0.5)  # type: ignore[arg-type]
    return with_channels_last(model.to(device))  # diffusers makes its blend weights on the CPU regardless


def random_clip(small: bool, width: int) -> nn.Module:
    """SVD's image encoder is ViT-H/14."""
    from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

    hidden, layers = (32, 1) if small else (1280, 32)
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers}
    config = CLIPVisionConfig(**sizes, num_attention_heads=16, patch_size=14, projection_dim=width, hidden_act="gelu")
    return CLIPVisionModelWithProjection(config)


def sampling(
    provider: str, setting: Setting, model: DepthPilot, vae: Any, encoder: ImageEncoder, inputs: tuple[Any, ...]
) -> Call:
    from bench.rivals.svd import scheduler

    (depth, image, noise), dtype, vae = inputs, model.gamma.dtype, sharing_weights(vae)
    if provider == "colofast":
        pipe = DepthPilotPipeline(model, TemporalCodec(vae, "random"), encoder, FPS)
        return lambda: pipe(depth, image, latents=noise, num_inference_steps=setting.steps, progress=False).frames

    def to_frames(latents: Tensor) -> Tensor:
        images = vae.decode((latents / vae.config.scaling_factor).to(dtype), num_frames=len(latents)).sample
        return (images.float() * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()

    plain, euler = PlainDepthPilot(model, compiled=provider == "compiled"), scheduler()
    denoise: Any = plain.denoise
    decode: Any = to_frames
    if provider == "compiled":
        with_channels_last(vae)
        decode = torch.compile(to_frames, **compiler_arguments())
        if noise.is_cuda:
            denoise, decode = graphed(denoise), graphed(decode)
    ids = noise.new_tensor([added_time_ids(FPS)] * 2)
    guidance = torch.linspace(1, GUIDANCE, setting.frames, device=noise.device)[:, None, None, None]

    @torch.no_grad()
    def generate() -> Tensor:
        embedding = encoder(torch.from_numpy(image)[None]).to(dtype)[:, None]
        embedding = torch.cat([torch.zeros_like(embedding), embedding])
        features = plain.encode_depth(torch.from_numpy(normalise_depth(depth))[None].to(noise.device))
        features = torch.cat([features, features])
        euler.set_timesteps(setting.steps, device=noise.device)
        euler.set_begin_index(0)  # or it searches for the timestep, and waits for the GPU
        latents = noise * euler.init_noise_sigma
        for timestep in euler.timesteps:
            scaled = euler.scale_model_input(torch.cat([latents, latents]), timestep)
            null, conditional = denoise(scaled, timestep, embedding, ids, features).float().chunk(2)
            latents = euler.step(torch.lerp(null, conditional, guidance), timestep, latents).prev_sample
        return decode(latents[0]).cpu()

    return generate


def build_sampling(setting: Setting, dtype: torch.dtype, device: torch.device) -> Providers:
    from bench.rivals.svd import random_temporal_vae

    model, side = random_model(setting, device).to(dtype).eval(), setting.side
    vae = nn.Module.to(random_temporal_vae(setting.small), device, dtype)
    with device:
        clip = random_clip(setting.small or setting.small_encoder, model.config.embedding_width)
        encoder = ImageEncoder(clip, "random").to(dtype)
    rng = np.random.default_rng(0)
    depth, image = 1 + rng.random((setting.frames, side, side), np.float32), rng.integers(0, 256, (side, side, 3), "u1")
    inputs = depth, image, torch.randn(1, setting.frames, 4, side // 8, side // 8, device=device)
    return {name: partial(sampling, name, setting, model, vae, encoder, inputs) for name in PROVIDERS}


def training(provider: str, initial: DepthPilot, dtype: torch.dtype, batch: dict[str, Tensor]) -> Call:
    model: Any = copy.deepcopy(initial)
    if provider != "colofast":
        model = PlainDepthPilot(model, provider == "compiled")
    device = batch["clean"].device
    in_graph = provider == "compiled" and device.type == "cuda"
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True, capturable=in_graph)

    def step() -> list[Any]:
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=not in_graph):
            loss = denoising_loss(model, batch)
        loss.backward()
        optimizer.step()
        return [loss.detach(), model.depth_encoder.out.weight.grad]  # this gradient has passed through every block

    return graphed(step) if in_graph else step


def random_batch(setting: Setting, width: int, device: torch.device) -> dict[str, Tensor]:
    with device:
        clean, noise = torch.randn(2, 1, setting.frames, 4, setting.side // 8, setting.side // 8)
        return {
            "clean": clean,
            "noise": noise,
            "sigma": torch.tensor([2.0]),
            "embedding": torch.randn(1, 1, width),
            "time_ids": torch.tensor([added_time_ids(FPS)]),
            "depth": torch.randn(1, setting.frames, setting.side, setting.side),
        }


def build_training(setting: Setting, dtype: torch.dtype, device: torch.device) -> Providers:
    model = random_model(setting, device).train()  # its UNet is frozen
    batch = random_batch(setting, model.config.embedding_width, device)
    # Compiling each block's backward pass too would take a CPU many minutes.
    names = PROVIDERS if device.type == "cuda" else ("colofast", "eager")
    return {name: partial(training, name, model, dtype, batch) for name in names}


def workloads(scale: Scale) -> Iterator[Workload]:
    setting, on_gpu = SETTINGS[scale], scale == "gpu"
    dtype = torch.float16 if on_gpu else torch.float32
    yield Workload(
        "depthpilot_256",
        f"{setting} steps={setting.steps} guidance={GUIDANCE:g}",
        dtype,
        "sample",
        partial(build_sampling, setting, dtype),
        flops=on_gpu * (2 * setting.steps * PASS_FLOPS + DECODER_FLOPS),
        graph=False,
        headline=True,
        tolerance=2e-2,
    )
    setting, dtype = TRAINING[scale], torch.bfloat16 if on_gpu else torch.float32
    yield Workload(
        "train_depthpilot",
        f"{setting} B=1 stage=2",
        dtype,
        "train",
        partial(build_training, setting, dtype),
        flops=on_gpu * STAGE_2_FLOPS,
        graph=False,
        headline=True,
        tolerance=0.1 if on_gpu else None,
    )
