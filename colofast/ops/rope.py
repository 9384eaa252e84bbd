"""Rotary position embedding of adjacent channel pairs."""

from typing import Any

import torch
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, check_alike, dense_rows
from colofast.ops.dispatch import Ways, beyond, on_triton, op
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients, stand_in

if HAS_TRITON:
    from colofast.kernels.rope import rope_bwd, rope_fwd

MAX_WIDTH = 4096  # of all heads together: a token stays in one program's registers


def rotate_pairs(x: Tensor, table: Tensor) -> Tensor:
    """Turns (B, L, heads, dim) by the cosines and sines in `table`, (L, dim / 2, 2), in fp32 at least."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table[:, None].unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)


def rope_ref(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.unbind(2)  # turning Q and K in one call is slower in training
    return rotate_pairs(q, table), rotate_pairs(k, table), v


@kernel_op("rope")
def _forward(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return rope_fwd(dense_rows(qkv), table.contiguous())


@_forward.register_fake
def _(qkv: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    return tuple(qkv.new_empty(part.shape) for part in qkv.unbind(2))


@kernel_op("rope_backward")
def _backward(dq: Tensor, dk: Tensor, dv: Tensor, table: Tensor) -> Tensor:
    return rope_bwd(dense_rows(dq), dense_rows(dk), dense_rows(dv), table.contiguous())


@_backward.register_fake
def _(dq: Tensor, dk: Tensor, dv: Tensor, table: Tensor) -> Tensor:
    return dq.new_empty((*dq.shape[:2], 3, *dq.shape[2:]))


def _gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    (table,) = ctx.saved_tensors
    if needs_reference(grads):
        batch, length, heads, dim = grads[0].shape
        return tuple(reference_gradients(rope_ref, (stand_in((batch, length, 3, heads, dim), grads[0]), table), grads))
    return _backward(*grads, table), None


_forward.register_autograd(_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]))


@op("rope", "blTHD lPT")
def _apply(qkv: Tensor, table: Tensor) -> Ways:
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
    return on_triton(rope_ref, _forward, beyond(MAX_WIDTH, heads * dim, "the channels of all heads together"))


def rope(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V of a packed tensor, with the adjacent channel pairs of Q and K turned.

    Args:
        qkv: (B, L, 3, heads, dim).
        table: The cosine and sine for each position and pair, (L, dim / 2, 2) in fp32. It gets no gradient.

    Returns:
        Three tensors of (B, L, heads, dim).

    Example:
        >>> angles = torch.arange(10.0)[:, None] / 100 ** torch.linspace(0, 1, 8)
        >>> q, k, v = ops.rope(torch.randn(1, 10, 3, 2, 16), torch.stack([angles.cos(), angles.sin()], -1))
    """
    return _apply(qkv, table.detach())
