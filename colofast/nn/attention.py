"""Self-attention layers with the Content-Aware embedding added to their values."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from colofast import ops


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, *, content_embed: bool = True) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"width {width} does not divide into {heads} heads")
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.lam = nn.Parameter(torch.zeros(width)) if content_embed else None

    def _attend(self, op: Callable[..., Tensor], x: Tensor, embed: Tensor | None) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        if embed is None:
            return self.proj(op(qkv).flatten(-2))
        if self.lam is None:
            raise ValueError("this layer was built with content_embed=False, and takes no embed")
        return self.proj(op(qkv, embed.unflatten(-1, (self.heads, -1)), self.lam.view(self.heads, -1)).flatten(-2))


class TimeStreamAttention(_Attention):
    """Attention across frames at each patch position. `x`, `embed` and the result are (batch, frames, patches, width).

    `embed` is added to the values, weighted per channel by `lam`, which starts at zero.
    """

    def forward(self, x: Tensor, embed: Tensor | None = None) -> Tensor:
        return self._attend(ops.timestream_attention_packed, x, embed)


class ValueEmbedAttention(_Attention):
    """Attention across tokens. `x`, `embed` and the result are (batch, ..., tokens, width).

    `embed` is added to the values, weighted per channel by `lam`, which starts at zero.
    """

    def forward(self, x: Tensor, embed: Tensor | None = None) -> Tensor:
        if x.ndim < 3:
            raise ValueError(f"x must be shaped (batch, ..., tokens, width), and got {tuple(x.shape)}")
        embed = None if embed is None else embed.flatten(0, -3)
        return self._attend(ops.value_embed_attention_packed, x.flatten(0, -3), embed).view(x.shape)
