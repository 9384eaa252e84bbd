"""Turns the adjacent channel pairs of Q and K and copies V, between any layouts: unpacking and packing are free."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import dense_like, launch, next_power_of_2
from colofast.kernels.tables import tuned


@triton.jit
def _turn(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    even, odd = tl.split(x.to(tl.float32).reshape(x.shape[0], x.shape[1] // 2, 2))
    return tl.interleave(even * cos - odd * sin, odd * cos + even * sin)


@triton.jit
def _rope_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    v_out_ptr: tl.tensor,
    strides_q: tl.tuple,
    strides_k: tl.tuple,
    strides_v: tl.tuple,
    stride_out: tl.tensor,
    L: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # A program takes all heads of one token.
    clip, position = (tl.program_id(0) // L).to(tl.int64), (tl.program_id(0) % L).to(tl.int64)
    heads, cols = tl.arange(0, BLOCK_H)[:, None].to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    inside = (heads < HEADS) & (cols < DIM)
    q = tl.load(q_ptr + clip * strides_q[0] + position * strides_q[1] + heads * strides_q[2] + cols, inside)
    k = tl.load(k_ptr + clip * strides_k[0] + position * strides_k[1] + heads * strides_k[2] + cols, inside)
    v = tl.load(v_ptr + clip * strides_v[0] + position * strides_v[1] + heads * strides_v[2] + cols, inside)
    cos, sin = tl.split(tl.load(table_ptr + position * DIM + cols, cols < DIM).reshape(1, BLOCK_D // 2, 2))
    if INVERSE:
        sin = -sin
    offsets = (clip * L + position) * stride_out + heads * DIM + cols
    tl.store(q_out_ptr + offsets, _turn(q, cos, sin), inside)
    tl.store(k_out_ptr + offsets, _turn(k, cos, sin), inside)
    tl.store(v_out_ptr + offsets, v, inside)


def _run(inputs: Sequence[Tensor], table: Tensor, outputs: Sequence[Tensor], stride_out: int, inverse: bool) -> None:
    (q, k, v), (q_out, k_out, v_out) = inputs, outputs
    clips, length, heads, dim = q.shape
    block_h, block_d = next_power_of_2(heads), next_power_of_2(dim)
    block = block_h * block_d
    config = tuned("rope", f"block={block}", {"num_warps": min(max(block // 256, 1), 16)}, table.device)
    launch(
        _rope_kernel,
        (clips * length,),
        table.device,
        q_ptr=q,
        k_ptr=k,
        v_ptr=v,
        table_ptr=table,
        q_out_ptr=q_out,
        k_out_ptr=k_out,
        v_out_ptr=v_out,
        strides_q=q.stride()[:3],
        strides_k=k.stride()[:3],
        strides_v=v.stride()[:3],
        stride_out=stride_out,
        L=length,
        HEADS=heads,
        DIM=dim,
        INVERSE=inverse,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        **config,
    )


def rope_fwd(qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Contiguous Q, K and V from (B, L, 3, heads, dim), whose channels are adjacent. `table` is contiguous fp32."""
    *_, heads, dim = qkv.shape
    inputs = qkv.unbind(2)
    q, k, v = map(dense_like, inputs)
    _run(inputs, table, (q, k, v), heads * dim, inverse=False)
    return q, k, v


def rope_bwd(dq: Tensor, dk: Tensor, dv: Tensor, table: Tensor) -> Tensor:
    """The packed gradient, from those of Q, K and V in whatever layout attention left them."""
    clips, length, heads, dim = dq.shape
    dqkv = dq.new_empty((clips, length, 3, heads, dim))
    _run((dq, dk, dv), table, dqkv.unbind(2), 3 * heads * dim, inverse=True)
    return dqkv
