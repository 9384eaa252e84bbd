"""Rotary position embedding of adjacent channel pairs."""

from typing import Any

import torch
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, check_alike, choose, dense_rows, triton_obstacle

if HAS_TRITON:
    from colofast.kernels.rope import rope_bwd, rope_fwd

MAX_WIDTH = 4096  # of all heads together: a token stays in one program's registers


def rotate_pairs(x: Tensor, table: Tensor) -> Tensor:
    """Turns (B, L, heads, dim) by the cosines and sines in `table`, (L, dim / 2, 2), in fp32 at least."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table[:, None].unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)


def rope_ref(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.unbind(2)
    return rotate_pairs(q, table), rotate_pairs(k, table), v


@torch.library.custom_op("colofast::rope", mutates_args=())
def _forward(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return rope_fwd(dense_rows(qkv), table.contiguous())


@_forward.register_fake
def _(qkv: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    return tuple(qkv.new_empty(part.shape) for part in qkv.unbind(2))


@torch.library.custom_op("colofast::rope_backward", mutates_args=())
def _backward(dq: Tensor, dk: Tensor, dv: Tensor, table: Tensor) -> Tensor:
    return rope_bwd(dense_rows(dq), dense_rows(dk), dense_rows(dv), table.contiguous())


@_backward.register_fake
def _(dq: Tensor, dk: Tensor, dv: Tensor, table: Tensor) -> Tensor:
    return dq.new_empty((*dq.shape[:2], 3, *dq.shape[2:]))


def _gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
    return _backward(*grads, *ctx.saved_tensors), None


_forward.register_autograd(_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]))


def rope(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V of a packed (B, L, 3, heads, dim), with the adjacent channel pairs of Q and K turned.

    `table` holds the cosine and sine for each position and pair, (L, dim / 2, 2) in fp32, and gets no gradient.
    """
    if qkv.ndim != 5 or qkv.shape[2] != 3 or 0 in qkv.shape[3:] or qkv.shape[4] % 2 or not qkv.is_floating_point():
        raise ValueError(
            f"qkv must be floating point and (B, L, 3, heads, even dim), and got {qkv.dtype} {tuple(qkv.shape)}"
        )
    _, length, _, heads, dim = qkv.shape
    if table.shape != (length, dim // 2, 2) or table.dtype != torch.float32:
        raise ValueError(
            f"table must be float32 and shaped {(length, dim // 2, 2)}, and got {table.dtype} {tuple(table.shape)}"
        )
    check_alike("device", qkv=qkv, table=table)
    obstacle = triton_obstacle(qkv)
    if heads * dim > MAX_WIDTH:
        obstacle = f"it takes up to {MAX_WIDTH} channels in all heads together, not {heads * dim}"
    if choose("rope", {"triton": obstacle}, "triton" if qkv.is_cuda else "torch") == "torch":
        return rope_ref(qkv, table.detach())
    return _forward(qkv, table.detach())
