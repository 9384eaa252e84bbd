"""ColoDiff and its DDIM loop in idiomatic PyTorch, on the same weights: SDPA, with transposes for temporal blocks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.timing import capture
from colofast.models import ColoDiff
from colofast.models.embeddings import timestep_features


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class PlainBlock(nn.Module):
    def __init__(self, block: Any, temporal: bool) -> None:
        super().__init__()
        self.qkv, self.proj, self.lam, self.heads = block.attn.qkv, block.attn.proj, block.attn.lam, block.attn.heads
        self.mlp = nn.Sequential(block.mlp.fc1, nn.GELU("tanh"), block.mlp.fc2)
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

    def __init__(self, model: ColoDiff, compiled: bool) -> None:
        super().__init__()
        self.model: Any = model
        self.blocks = nn.ModuleList(PlainBlock(block, index % 2 == 1) for index, block in enumerate(model.blocks))
        for block in self.blocks if compiled else ():
            block.compile(dynamic=False)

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
    """`function` run plainly once, and from then on as a CUDA graph. Each replay overwrites the result before it."""
    static: list[Tensor] = []
    captured: list[Any] = []
    calls = 0

    def replay(*inputs: Tensor) -> Any:
        nonlocal calls
        calls += 1
        if calls == 1:
            return function(*inputs)
        if calls == 2:
            static.extend(x.clone() for x in inputs)
            captured.extend(capture(lambda: function(*static)))
        for own, given in zip(static, inputs, strict=True):
            own.copy_(given)
        captured[0].replay()
        return captured[1]

    return replay


def ddim(denoiser: Callable[..., Tensor], latents: Tensor, labels: Tensor, steps: int) -> Tensor:
    signal = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0).tolist()
    timesteps = [round(index * 999 / (steps - 1)) for index in reversed(range(steps))]
    for timestep, following in zip(timesteps, [*(signal[t] for t in timesteps[1:]), 1.0], strict=True):
        noise = denoiser(latents, torch.full((len(latents),), timestep, device=latents.device), labels).float()
        clean = (latents - (1 - signal[timestep]) ** 0.5 * noise) / signal[timestep] ** 0.5
        latents = following**0.5 * clean + (1 - following) ** 0.5 * noise
    return latents
