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
    """Attention across frames at each patch position.

    Call it as `layer(x, embed=None)`, where `x`, `embed` and the result are (batch, frames, patches, width). `embed`
    is added to the values, weighted for each channel by the parameter `lam`, which starts at zero. The linear layers
    `qkv` and `proj` are named and ordered as in Latte.

    Args:
        width: The channels of each token.
        heads: The number of heads, which must divide `width`.
        content_embed: Whether the layer has `lam`. Pass False if you never give `embed`, or DDP will find it unused.

    Example:
        >>> x, embed = torch.randn(2, 1, 16, 4, 64)
        >>> colofast.nn.TimeStreamAttention(64, heads=2)(x, embed).shape
        torch.Size([1, 16, 4, 64])
    """

    def attend(self, qkv: Tensor, embed: Tensor | None = None) -> Tensor:
        return self._through(ops.timestream_attention_packed, qkv, embed)


class ValueEmbedAttention(_Attention):
    """Attention across tokens, with the same parameters as `TimeStreamAttention`.

    Call it as `layer(x, embed=None)`, where `x`, `embed` and the result are (batch, ..., tokens, width).

    Args:
        width: The channels of each token.
        heads: The number of heads, which must divide `width`.
        content_embed: Whether the layer has `lam`. Pass False if you never give `embed`, or DDP will find it unused.

    Example:
        >>> x, embed = torch.randn(2, 1, 16, 64)
        >>> colofast.nn.ValueEmbedAttention(64, heads=2)(x, embed).shape
        torch.Size([1, 16, 64])
    """

    def forward(self, x: Tensor, embed: Tensor | None = None) -> Tensor:
        if x.ndim < 3:
            raise ValueError(f"x must be shaped (batch, ..., tokens, width), and got {tuple(x.shape)}")
        return super().forward(x, embed)

    def attend(self, qkv: Tensor, embed: Tensor | None = None) -> Tensor:
        embed = None if embed is None else embed.flatten(0, -3)
        return self._through(ops.value_embed_attention_packed, qkv.flatten(0, -3), embed).unflatten(0, qkv.shape[:-2])
