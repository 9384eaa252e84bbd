"""ColoDiff and its sampler in idiomatic PyTorch, on the same weights: SDPA, with transposes for temporal blocks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.rivals.compiling import compiler_arguments
from colofast.models import ColoDiff
from colofast.models.colodiff.model import timestep_features
from colofast.tuning.timing import capture


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / 448
    return (x / scales).to(torch.float8_e4m3fn), scales


class PlainFp8Linear(nn.Module):
    """Weights rounded once, and each token as it comes."""

    weight: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        for name, tensor in zip(("weight", "scales"), round_rows(layer.weight.detach()), strict=True):
            self.register_buffer(name, tensor)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        rows, scales = round_rows(x.flatten(0, -2))
        if x.is_cuda:
            operands = rows, self.weight.T, scales, self.scales.view(1, -1), self.bias
            out = torch._scaled_mm(*operands, out_dtype=x.dtype, use_fast_accum=True)
        else:  # a rehearsal
            out = F.linear(rows.float() * scales, self.weight.float() * self.scales, self.bias)
        return out.unflatten(0, x.shape[:-1])


class PlainBlock(nn.Module):
    def __init__(self, block: Any, temporal: bool, fp8: bool) -> None:
        super().__init__()
        large = block.attn.qkv, block.mlp.fc1, block.mlp.fc2
        self.qkv, fc1, fc2 = [PlainFp8Linear(layer) if fp8 else layer for layer in large]
        self.proj, self.lam, self.heads = block.attn.proj, block.attn.lam, block.attn.heads
        self.mlp = nn.Sequential(fc1, nn.GELU("tanh"), fc2)
        self.temporal = temporal

    def forward(self, x: Tensor, modulation: Tensor, embed: Tensor) -> Tensor:
        """x is (B, F, P, D); embed is already (B, P, F, D) for a temporal block."""
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6, -1)
        normed = modulate(x, shift1, scale1)
        if self.temporal:
            normed = normed.transpose(1, 2).contiguous()
        q, k, v = self.qkv(normed).chunk(3, -1)
        v = torch.addcmul(v, self.lam.to(v.dtype), embed).to(v.dtype)
        q, k, v = (y.flatten(0, 1).unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in (q, k, v))
        attended = self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(normed.shape))
        x = x + gate1 * (attended.transpose(1, 2) if self.temporal else attended)
        return x + gate2 * self.mlp(modulate(x, shift2, scale2))


class PlainColoDiff(nn.Module):
    """Shares the parameters of a model with one attribute, at that model's own size."""

    def __init__(self, model: ColoDiff, compiled: bool, fp8: bool = False) -> None:
        super().__init__()
        self.model: Any = model
        self.blocks = nn.ModuleList(PlainBlock(block, i % 2 == 1, fp8) for i, block in enumerate(model.blocks))
        for block in self.blocks if compiled else ():
            block.compile(**compiler_arguments())

    def forward(self, latents: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        model, (batch, frames, _, height, _) = self.model, latents.shape
        dtype, patch, width = model.pos_embed.dtype, model.config.patch_size, model.config.width
        patches = F.pixel_unshuffle(latents.to(dtype), patch).flatten(3).mT.contiguous()
        x = model.patch_embed(patches) + model.pos_embed
        embed = model.content_encoder(patches)
        embeds = embed, embed.transpose(1, 2).contiguous()
        condition = model.time_mlp(timestep_features(timesteps.view(batch, -1)).to(dtype)) + model.prototypes[0](labels)
        *modulations, last = model.modulation(F.silu(condition))[:, :, None].split(6 * width, -1)
        for index, block in enumerate(self.blocks):
            if index == 1:
                x = x + model.frame_embed[:, None]
            x = block(x, modulations[index].contiguous(), embeds[index % 2])
        out = model.head(modulate(x, *last.chunk(2, -1)))
        out = out.view(batch, frames, height // patch, -1, patch, patch, model.config.channels)
        return torch.einsum("bfhwpqc->bfchpwq", out).reshape(latents.shape)


def graphed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` run plainly once for each set of shapes, then as a CUDA graph. A replay overwrites the last result."""
    seen: set[tuple[torch.Size, ...]] = set()
    captured: dict[tuple[torch.Size, ...], tuple[list[Tensor], torch.cuda.CUDAGraph, Any]] = {}

    def replay(*inputs: Tensor) -> Any:
        shapes = tuple(x.shape for x in inputs)
        if shapes not in seen:
            seen.add(shapes)
            return function(*inputs)
        if shapes not in captured:
            copies = [x.clone() for x in inputs]
            captured[shapes] = (copies, *capture(lambda: function(*copies)))
        static, graph, result = captured[shapes]
        for own, given in zip(static, inputs, strict=True):
            own.copy_(given)
        graph.replay()
        return result

    return replay


Sampler = Callable[[Callable[..., Tensor], Tensor, Tensor], Tensor]  # denoiser, noise, labels -> clean latents


def dpm_solver(steps: int) -> Sampler:
    """DPM-Solver++ (2M) for a model that predicts noise, by diffusers' scheduler."""
    from diffusers import DPMSolverMultistepScheduler  # the model runs without diffusers

    scheduler = DPMSolverMultistepScheduler(
        beta_start=1e-4, beta_end=0.02, beta_schedule="linear", timestep_spacing="trailing", final_sigmas_type="zero"
    )

    def sample(denoiser: Callable[..., Tensor], latents: Tensor, labels: Tensor) -> Tensor:
        scheduler.set_timesteps(steps)  # they stay on the host, so that no step waits for a GPU
        for timestep in scheduler.timesteps.tolist():
            noise = denoiser(latents, torch.full((len(latents),), timestep, device=latents.device), labels).float()
            latents = scheduler.step(noise, timestep, latents).prev_sample
        return latents

    return sample


def windows(
    denoiser: Callable[..., Tensor], noise: Callable[[], Tensor], labels: Tensor, sample: Sampler, context_frames: int
) -> Iterator[Tensor]:
    """The new latents of each window after the first, whose context frames are given clean at timestep 0."""
    window = sample(denoiser, noise(), labels)
    is_new = torch.arange(window.shape[1], device=window.device) >= context_frames

    def continuing(latents: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        latents = torch.cat([window[:, -context_frames:], latents[:, context_frames:]], 1)
        return denoiser(latents, timesteps[:, None] * is_new, labels)

    while True:
        window = sample(continuing, noise(), labels)
        yield window[:, context_frames:]
