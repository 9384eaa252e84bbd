"""Stand-ins for Latte and Endora: the released attribute names, arguments and data movement, written anew.

`colofast.patch` recognises those models by structure, so these are what its tests and benchmarks patch.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    """`"math"` is the released default. `"flash"` keeps the release's mix-up of heads and tokens.

    `"sdpa"` is not in the release: it is what an expert would write, and the benchmarks' rival.
    """

    def __init__(self, width: int, heads: int, mode: str) -> None:
        super().__init__()
        self.num_heads, self.scale, self.attention_mode = heads, (width // heads) ** -0.5, mode
        self.qkv, self.attn_drop = nn.Linear(width, 3 * width), nn.Dropout(0.0)
        self.proj, self.proj_drop = nn.Linear(width, width), nn.Dropout(0.0)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).unbind(2))
        if self.attention_mode == "math":
            mixed = self.attn_drop(torch.softmax(self.scale * q @ k.mT, dim=-1)) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        if self.attention_mode != "flash":
            mixed = mixed.transpose(1, 2)
        return self.proj_drop(self.proj(mixed.reshape(x.shape)))


class Mlp(nn.Module):
    """Has the layers of timm's, which the releases import."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.act, self.drop1 = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Dropout(0.0)
        self.norm, self.fc2, self.drop2 = nn.Identity(), nn.Linear(4 * width, width), nn.Dropout(0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.drop2(self.fc2(self.norm(self.drop1(self.act(self.fc1(x))))))


def _norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)


def _modulation(width: int, parts: int) -> nn.Sequential:
    return nn.Sequential(nn.SiLU(), nn.Linear(width, parts * width))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mode: str) -> None:
        super().__init__()
        self.norm1, self.attn = _norm(width), Attention(width, heads, mode)
        self.norm2, self.mlp = _norm(width), Mlp(width)
        self.adaLN_modulation = _modulation(width, 6)

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        halves = self.adaLN_modulation(c).unflatten(1, (2, 3, 1, -1)).movedim(0, 2)
        for (shift, scale, gate), norm, layer in zip(
            halves, (self.norm1, self.norm2), (self.attn, self.mlp), strict=True
        ):
            x = x + gate * layer(norm(x) * (1 + scale) + shift)
        return x


class FinalLayer(nn.Module):
    def __init__(self, width: int, out_features: int) -> None:
        super().__init__()
        self.norm_final, self.linear = _norm(width), nn.Linear(width, out_features)
        self.adaLN_modulation = _modulation(width, 2)

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(c)[:, None].chunk(2, dim=2)
        return self.linear(self.norm_final(x) * (1 + scale) + shift)


class PatchEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.patch_size = (2, 2)
        self.proj = nn.Conv2d(4, width, self.patch_size, stride=self.patch_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).mT


class TimeEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, t: Tensor, use_fp16: bool = False) -> Tensor:
        angles = t[:, None] * torch.exp(torch.arange(128, device=t.device) * (-math.log(10000) / 128))
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=1).to(next(self.mlp.parameters()).dtype))


class LabelEmbedder(nn.Module):
    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.embedding_table = nn.Embedding(classes + 1, width)

    def forward(self, labels: Tensor, train: bool) -> Tensor:
        if train:
            dropped = torch.rand(len(labels), device=labels.device) < 0.1
            labels = labels.masked_fill(dropped, self.embedding_table.num_embeddings - 1)
        return self.embedding_table(labels)


def swap_sequence_axis(tokens: Tensor, batch: int) -> Tensor:
    """(B * F, P, D) to (B * P, F, D), and the reverse: the copy that patching removes."""
    return tokens.unflatten(0, (batch, -1)).transpose(1, 2).flatten(0, 1)


class Parts(nn.Module):
    """The layers that both models have, for latents of (B, frames, 4, size, size). All weights start non-zero."""

    def __init__(
        self, *, width: int, heads: int, depth: int, size: int, frames: int, classes: int = 0, mode: str = "math"
    ) -> None:
        super().__init__()
        self.extras, self.out_channels = 2 if classes else 1, 8
        self.x_embedder, self.t_embedder = PatchEmbedder(width), TimeEmbedder(width)
        if classes:
            self.y_embedder = LabelEmbedder(classes, width)
        self.pos_embed = nn.Parameter(torch.randn(1, (size // 2) ** 2, width), requires_grad=False)
        self.temp_embed = nn.Parameter(torch.randn(1, frames, width), requires_grad=False)
        self.blocks = nn.ModuleList(Block(width, heads, mode) for _ in range(depth))
        self.final_layer = FinalLayer(width, 4 * self.out_channels)

    def unpatchify(self, patches: Tensor) -> Tensor:
        side, size = math.isqrt(patches.shape[1]), self.x_embedder.patch_size[0]
        pixels = patches.reshape(patches.shape[0], side, side, size, size, self.out_channels).permute(0, 5, 1, 3, 2, 4)
        return pixels.reshape(patches.shape[0], self.out_channels, side * size, side * size)


def _denoise(model: Parts, x: Tensor, t: Tensor, y: Tensor | None, use_fp16: bool, added: dict[int, Tensor]) -> Tensor:
    """`added` holds what to add to the tokens before some of the blocks."""
    batch = x.shape[0]
    tokens = model.x_embedder((x.half() if use_fp16 else x).flatten(0, 1)) + model.pos_embed
    c = model.t_embedder(t, use_fp16=use_fp16)
    if model.extras == 2:
        c = c + model.y_embedder(y, model.training)
    per_frame, per_patch = (c.repeat_interleave(table.shape[1], 0) for table in (model.temp_embed, model.pos_embed))
    for index, block in enumerate(model.blocks):
        if index % 2 == 0:
            tokens = block(tokens + added[index] if index in added else tokens, per_frame)
        else:
            tokens = swap_sequence_axis(tokens, batch)
            tokens = swap_sequence_axis(block(tokens + model.temp_embed if index == 1 else tokens, per_patch), batch)
    return model.unpatchify(model.final_layer(tokens, per_frame)).unflatten(0, (batch, -1))


class Latte(Parts):
    def forward(
        self, x: Tensor, t: Tensor, y: Tensor | None = None, text_embedding: None = None, use_fp16: bool = False
    ) -> Tensor:
        return _denoise(self, x, t, y, use_fp16, {})


class Endora(Parts):
    """Latte with its labels later among the arguments, and image features that can be added before chosen blocks."""

    def __init__(self, *, width: int, **sizes: Any) -> None:
        super().__init__(width=width, **sizes)
        self.linear = nn.Linear(384, width)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        attentions: Tensor | None = None,
        special_list: list[int] = [],  # noqa: B006 (as released)
        mode: str = "type0",
        y: Tensor | None = None,
        use_fp16: bool = False,
    ) -> Tensor:
        added = {2 * pair: self.linear(attentions) for pair in special_list if mode != "type0"}
        return _denoise(self, x, t, y, use_fp16, added)
