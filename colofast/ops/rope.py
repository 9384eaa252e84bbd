"""Rotary position embedding of adjacent channel pairs."""

import torch
from torch import Tensor


def rotate_pairs(x: Tensor, table: Tensor) -> Tensor:
    """Turns (B, L, heads, dim) by the cosines and sines in `table`, (L, dim / 2, 2), in fp32 at least."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table[:, None].unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)


def rope_ref(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.unbind(2)
    return rotate_pairs(q, table), rotate_pairs(k, table), v


def rope(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V of a packed (B, L, 3, heads, dim), with Q and K turned by `table`."""
    return rope_ref(qkv, table)
