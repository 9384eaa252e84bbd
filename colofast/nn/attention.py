"""Self-attention layers with the Content-Aware embedding added to their values."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import run_linear


class _Attention(nn.Module, ABC):
    def __init__(self, width: int, heads: int, *, content_embed: bool = True) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"width {width} does not divide into {heads} heads")
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.lam = nn.Parameter(torch.zeros(width)) if content_embed else None

    def forward(self, x: Tensor, embed: Tensor | None = None) -> Tensor:
        return self.attend(run_linear(self.qkv, x), embed)

    @abstractmethod
    def attend(self, qkv: Tensor, embed: Tensor | None = None) -> Tensor:
        """All that follows the first projection."""

    def _through(self, op: Callable[..., Tensor], qkv: Tensor, embed: Tensor | None) -> Tensor:
        qkv = qkv.unflatten(-1, (3, self.heads, -1))
        if embed is None:
            return run_linear(self.proj, op(qkv).flatten(-2))
        if self.lam is None:
            raise ValueError("this layer was built with content_embed=False, and takes no embed")
        attended = op(qkv, embed.unflatten(-1, (self.heads, -1)), self.lam.view(self.heads, -1))
        return run_linear(self.proj, attended.flatten(-2))


class TimeStreamAttention(_Attention):
    """Attention across frames at each patch position. `x`, `embed` and the result are (batch, frames, patches, width).

    `embed` is added to the values, weighted per channel by `lam`, which starts at zero.
    """

    def attend(self, qkv: Tensor, embed: Tensor | None = None) -> Tensor:
        return self._through(ops.timestream_attention_packed, qkv, embed)


class ValueEmbedAttention(_Attention):
    """Attention across tokens. `x`, `embed` and the result are (batch, ..., tokens, width).

    `embed` is added to the values, weighted per channel by `lam`, which starts at zero.
    """

    def forward(self, x: Tensor, embed: Tensor | None = None) -> Tensor:
        if x.ndim < 3:
            raise ValueError(f"x must be shaped (batch, ..., tokens, width), and got {tuple(x.shape)}")
        return super().forward(x, embed)

    def attend(self, qkv: Tensor, embed: Tensor | None = None) -> Tensor:
        embed = None if embed is None else embed.flatten(0, -3)
        return self._through(ops.value_embed_attention_packed, qkv.flatten(0, -3), embed).unflatten(0, qkv.shape[:-2])
