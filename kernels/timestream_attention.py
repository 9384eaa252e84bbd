"""Attention over a sequence that fits one tile, such as the frames of a clip at one patch position.

The work is bound by memory, so each tensor crosses it once: the scores stay on chip, the backward pass is one kernel,
and nothing is saved for it. A program stacks HEADS heads of BLOCK_F rows each, and masks the scores between heads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.head_tiles import (
    LOG2_E,
    Tile,
    add_weighted_rows,
    as_view,
    head_constants,
    input_views,
    load_tile,
    product,
    row_products,
    rows_of,
    scaled,
    store_head_sums,
    store_tile,
    with_embedding,
    zeros_tile,
)
from colofast.kernels.launch import ALL_REGISTERS, cdiv, dense_like, describe, launch, next_power_of_2, precision_key
from colofast.kernels.tables import tuned


@triton.jit
def _locate(
    frames: tl.tensor, positions: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr, BLOCK_F: tl.constexpr
) -> tl.tuple:
    # Neighbouring programs take neighbouring heads, which are neighbours in memory.
    groups = tl.cdiv(heads, HEADS)
    sequence = tl.program_id(0) // groups
    row = tl.arange(0, HEADS * BLOCK_F)
    frame, head = row % BLOCK_F, tl.program_id(0) % groups * HEADS + row // BLOCK_F
    return sequence // positions, frame, sequence % positions, head, (frame < frames) & (head < heads)


@triton.jit
def _softmax(
    q: Tile, k: Tile, frames: tl.tensor, BLOCK_F: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """Weights whose largest in each row is 1, and the factor that normalises each row."""
    row = tl.arange(0, q[0].shape[0])
    visible = (row[:, None] // BLOCK_F == row[None, :] // BLOCK_F) & (row[None, :] % BLOCK_F < frames)
    scores = tl.where(visible, row_products(q, k, PRECISION), float("-inf"))
    weights = tl.exp2((scores - tl.max(scores, 1)[:, None]) * (SCALE * LOG2_E))
    return weights, (1.0 / tl.sum(weights, 1))[:, None]


@triton.jit
def _timestream_attention_fwd_kernel(
    q_view: tl.tuple,
    k_view: tl.tuple,
    v_view: tl.tuple,
    embed_view: tl.tuple,
    lam_ptr: tl.tensor,
    out_view: tl.tuple,
    frames: tl.tensor,
    positions: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_F: tl.constexpr,
) -> None:
    batch, frame, position, head, live = _locate(frames, positions, heads, HEADS, BLOCK_F)
    q = load_tile(rows_of(q_view, batch, frame, position, head), live, DIM)
    k = load_tile(rows_of(k_view, batch, frame, position, head), live, DIM)
    v = load_tile(rows_of(v_view, batch, frame, position, head), live, DIM)
    if lam_ptr is not None:
        embed = load_tile(rows_of(embed_view, batch, frame, position, head), live, DIM)
        v = with_embedding(v, embed, load_tile(lam_ptr + head * DIM, live, DIM))

    weights, normaliser = _softmax(q, k, frames, BLOCK_F, SCALE, PRECISION)
    out = add_weighted_rows(zeros_tile(HEADS * BLOCK_F, DIM), weights, v, PRECISION)
    store_tile(rows_of(out_view, batch, frame, position, head), live, scaled(out, normaliser), DIM)


@triton.jit
def _timestream_attention_bwd_kernel(
    q_view: tl.tuple,
    k_view: tl.tuple,
    v_view: tl.tuple,
    embed_view: tl.tuple,
    lam_ptr: tl.tensor,
    dout_view: tl.tuple,
    dq_view: tl.tuple,
    dk_view: tl.tuple,
    dv_view: tl.tuple,
    dembed_view: tl.tuple,
    dlam_ptr: tl.tensor,
    frames: tl.tensor,
    positions: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_F: tl.constexpr,
) -> None:
    batch, frame, position, head, live = _locate(frames, positions, heads, HEADS, BLOCK_F)
    q = load_tile(rows_of(q_view, batch, frame, position, head), live, DIM)
    k = load_tile(rows_of(k_view, batch, frame, position, head), live, DIM)
    v = load_tile(rows_of(v_view, batch, frame, position, head), live, DIM)
    dout = load_tile(rows_of(dout_view, batch, frame, position, head), live, DIM)
    if lam_ptr is not None:
        embed_rows = rows_of(embed_view, batch, frame, position, head)
        v = with_embedding(v, load_tile(embed_rows, live, DIM), load_tile(lam_ptr + head * DIM, live, DIM))

    weights, normaliser = _softmax(q, k, frames, BLOCK_F, SCALE, PRECISION)
    weights *= normaliser
    dweights = row_products(dout, v, PRECISION)
    dscores = (weights * (dweights - tl.sum(weights * dweights, 1)[:, None]) * SCALE).to(q[0].dtype)
    weights = weights.to(q[0].dtype)
    zeros = zeros_tile(HEADS * BLOCK_F, DIM)

    dq = add_weighted_rows(zeros, dscores, k, PRECISION)
    store_tile(rows_of(dq_view, batch, frame, position, head), live, dq, DIM)
    dk = add_weighted_rows(zeros, tl.trans(dscores), q, PRECISION)
    store_tile(rows_of(dk_view, batch, frame, position, head), live, dk, DIM)
    dv = add_weighted_rows(zeros, tl.trans(weights), dout, PRECISION)
    store_tile(rows_of(dv_view, batch, frame, position, head), live, dv, DIM)
    if lam_ptr is not None:
        # Read again, from cache: holding them would cost registers, and so programs in flight.
        embed = load_tile(embed_rows, live, DIM)
        dembed = product(dv, load_tile(lam_ptr + head * DIM, live, DIM))
        store_tile(rows_of(dembed_view, batch, frame, position, head), live, dembed, DIM)
        own = tl.program_id(0) % tl.cdiv(heads, HEADS) * HEADS + tl.arange(0, HEADS)
        first = (batch * positions + position).to(tl.int64) * heads
        store_head_sums(dlam_ptr + (first + own) * DIM, own < heads, product(dv, embed), DIM)


def fits_one_tile(q: Tensor) -> bool:
    """Whether the sequence is short enough for these kernels not to spill registers."""
    if q.dtype == torch.float32:
        return q.shape[1] <= (32 if q.shape[4] <= 80 else 16)
    # From sm_90, data-centre GPUs multiply operands that are still in shared memory.
    return q.shape[1] <= (32 if describe(q.device).architecture.startswith(("sm_8", "sm_12", "gfx")) else 64)


def _launch(kernel: Any, name: str, q: Tensor, **tensors: Any) -> None:
    (batch, frames, positions, heads, dim), dtype, device = q.shape, q.dtype, q.device
    block = max(next_power_of_2(frames), 4)
    rows = max(block, 16)
    # One warp for each 16 rows, which is one tensor-core tile; more only where registers would run out.
    warps = rows // 16 * (2 if dim > 80 else 1) * (4 if dtype == torch.float32 else 1)
    default = {"HEADS": rows // block, "num_warps": min(warps, 8)}
    if dtype == torch.float32 or dim < 64:
        default |= ALL_REGISTERS
    config = tuned(name, f"{precision_key(dtype)} dim={dim} frames={block}", default, device)
    grid = (batch * positions * cdiv(heads, config["HEADS"]) * (frames > 0),)
    launch(
        kernel,
        grid,
        device,
        **tensors,
        frames=frames,
        positions=positions,
        heads=heads,
        BLOCK_F=block,
        **head_constants(dim, dtype),
        **config,
    )


def timestream_attention_fwd(q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None, lam: Tensor | None) -> Tensor:
    out = dense_like(q)
    inputs = input_views(q, k, v, embed, lam)
    _launch(_timestream_attention_fwd_kernel, "timestream_attention_fwd", q, **inputs, out_view=as_view(out))
    return out


def timestream_attention_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    embed: Tensor | None,
    lam: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dembed: Tensor | None,
) -> Tensor | None:
    """Fills dq, dk, dv and dembed, and returns partial sums of dlam: (parts, heads, dim) in fp32."""
    batch, frames, positions, heads, dim = q.shape
    parts = batch * positions * (frames > 0)
    dlam = None if lam is None else q.new_empty((parts, heads, dim), dtype=torch.float32)
    _launch(
        _timestream_attention_bwd_kernel,
        "timestream_attention_bwd",
        q,
        **input_views(q, k, v, embed, lam),
        dout_view=as_view(dout),
        dq_view=as_view(dq),
        dk_view=as_view(dk),
        dv_view=as_view(dv),
        dembed_view=as_view(dembed),
        dlam_ptr=dlam,
    )
    return dlam
