"""One query for each head, against the live part of the cache.

With few heads in all, several programs share a head's keys. Each leaves the attention over its own keys and their
log-sum-exp, and the output projection merges these as it loads them: no second kernel, and no atomics.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.decode_launch import await_inputs, overlap_options, size_key
from colofast.kernels.launch import describe, launch, next_power_of_2
from colofast.kernels.tables import tuned

MOST_SPLITS = 16
VECTOR = tl.constexpr(8)
NO_SCORE = tl.constexpr(-1e38)  # finite, so that a lane or a split with no key never computes inf - inf


@triton.jit(do_not_specialize_on_alignment=["position_ptr"])
def _decode_attention_kernel(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    position_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, heads = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)  # over all rows
    split = tl.program_id(1)
    dims = tl.arange(0, BLOCK_D)[None, :]
    k_ptr = cache_ptr + head * (CAPACITY * DIM)
    v_ptr = k_ptr + heads * (CAPACITY * DIM)

    await_inputs(OVERLAP)
    length = tl.minimum(tl.load(position_ptr) + 1, CAPACITY).to(tl.int32)
    q = tl.load(q_ptr + head * DIM + dims, dims < DIM, 0.0).to(tl.float32) * SCALE
    share = tl.cdiv(tl.maximum(length, 0), SPLITS)
    end = tl.minimum((split + 1) * share, length)

    # Each of the BLOCK_T lanes keeps a running softmax of its own, so that warps do not meet inside the loop.
    best = tl.full([BLOCK_T, 1], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_T, 1], tl.float32)
    acc = tl.zeros([BLOCK_T, BLOCK_D], tl.float32)
    for start in range(split * share, end, BLOCK_T):
        keys = start + tl.arange(0, BLOCK_T)[:, None]
        live = (keys < end) & (dims < DIM)
        k = tl.load(k_ptr + keys * DIM + dims, live, 0.0)
        v = tl.load(v_ptr + keys * DIM + dims, live, 0.0)
        score = tl.where(keys < end, tl.sum(k.to(tl.float32) * q, 1, keep_dims=True), float("-inf"))
        raised = tl.maximum(best, score)
        decay, weight = tl.exp2(best - raised), tl.exp2(score - raised)
        total = total * decay + weight
        acc = acc * decay + weight * v.to(tl.float32)
        best = raised

    top = tl.max(best, 0, keep_dims=True)
    decay = tl.exp2(best - top)
    norm = tl.maximum(tl.sum(total * decay, 0, keep_dims=True), 1.0)  # below 1 only in a split with no key
    slot = split * heads + head + tl.zeros([1, 1], tl.int64)
    tl.store(out_ptr + slot * DIM + dims, tl.sum(acc * decay, 0, keep_dims=True) / norm, dims < DIM)
    if SPLITS > 1:
        tl.store(lse_ptr + slot, top + tl.log2(norm))


@triton.jit
def load_merged(
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The attention of `row` (R, 1) over all its splits, as fp32 (R, 1, BLOCK_K).

    Channels go in groups of one thread's vector load, so that a thread merges its own with no help from the others.
    """
    first = tl.arange(0, BLOCK_K // VECTOR)[None, :] * VECTOR
    inside = (row < rows) & (first < WIDTH)
    lse_ptrs = lse_ptr + row * (WIDTH // DIM) + first // DIM
    parts_ptrs = (parts_ptr + row * WIDTH + first)[:, :, None] + tl.arange(0, VECTOR)[None, None, :]
    top = tl.full(inside.shape, NO_SCORE, tl.float32)
    total, acc = tl.zeros(inside.shape, tl.float32), tl.zeros(parts_ptrs.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        top = tl.maximum(top, tl.load(lse_ptrs + split * rows * (WIDTH // DIM), inside, 0.0))
    for split in tl.static_range(SPLITS):
        weight = tl.exp2(tl.load(lse_ptrs + split * rows * (WIDTH // DIM), inside, 0.0) - top)
        total += weight
        acc += weight[:, :, None] * tl.load(parts_ptrs + split * rows * WIDTH, inside[:, :, None], 0.0).to(tl.float32)
    return tl.reshape(acc * (1.0 / total)[:, :, None], [row.shape[0], 1, BLOCK_K])


def decode_attention(
    q: Tensor, cache: Tensor, position: Tensor, split: bool = False, overlap: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Attention over positions 0 to `position`, as (splits, rows, width), and what `load_merged` weighs the splits by.

    Unless `split` allows more, there is one split, which is the result itself.
    """
    _, rows, heads, capacity, dim = cache.shape
    multiprocessors, block = describe(q.device).multiprocessors, next_power_of_2(dim)
    # A program has a tile of K and one of V in flight. Few programs need large tiles to cover the memory's latency;
    # many need small ones, so that all of them are resident at once.
    tile_bytes, warps, registers = (16384, 8, 128) if rows * heads <= 2 * multiprocessors else (4096, 4, 80)
    default = {
        "SPLITS": min(max(multiprocessors // max(rows * heads, 1), 1), MOST_SPLITS),
        "BLOCK_T": max(tile_bytes // (block * q.element_size()), 1),
        "num_warps": warps,
        "maxnreg": registers,
    }
    config = tuned("decode_attention", f"{size_key(rows, q.dtype)} heads={heads} dim={dim}", default, q.device)
    splits = config["SPLITS"] = config["SPLITS"] if split and dim % VECTOR.value == 0 else 1
    out = q.new_empty((splits, rows, heads * dim))
    lse = q.new_empty((splits, rows, heads), dtype=torch.float32) if splits > 1 else None
    launch(
        _decode_attention_kernel,
        (rows * heads, splits),
        q.device,
        q_ptr=q,
        cache_ptr=cache,
        position_ptr=position,
        out_ptr=out,
        lse_ptr=lse,
        SCALE=math.log2(math.e) / math.sqrt(dim),
        DIM=dim,
        CAPACITY=capacity,
        BLOCK_D=block,
        **config,
        **overlap_options(overlap),
    )
    return out, lse
