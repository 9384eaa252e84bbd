"""Guidance, top-k, temperature, top-p and the draw, with no sort: one program holds a clip's logits in registers.

A cut-off is found by bisection, down to neighbouring floats, so it is the value that a sort would give.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import launch
from colofast.kernels.tables import tuned

HALVINGS_BY_VALUE = tl.constexpr(20)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and its rank, an int32 that is ordered as the floats are."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _rank_of(value: tl.tensor) -> tl.tensor:
    return _flip(value.to(tl.int32, bitcast=True))


@triton.jit
def _value_at(rank: tl.tensor) -> tl.tensor:
    return _flip(rank).to(tl.float32, bitcast=True)


@triton.jit
def _cutoff(
    values: tl.tensor, lowest: tl.tensor, highest: tl.tensor, limit: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """The highest cut that leaves more than `limit`: in number if COUNT, or else in sum."""
    low, high = _rank_of(lowest), _rank_of(highest)  # `low` leaves enough, and nothing above `high` does
    halvings = 0
    while low < high:
        # Halving the values isolates an ordinary cut soonest. Halving the ranks ends in 32 steps, whatever they are.
        by_value, by_rank = _rank_of(0.5 * _value_at(low) + 0.5 * _value_at(high)), (low >> 1) + (high >> 1) + 1
        cut = tl.minimum(tl.maximum(tl.where(halvings < HALVINGS_BY_VALUE, by_value, by_rank), low + 1), high)
        if COUNT:
            left = tl.sum((values >= _value_at(cut)).to(tl.float32))
            high = tl.where(left == limit + 1, cut, high)  # any cut in this gap keeps the same tokens
        else:
            left = tl.sum(tl.where(values >= _value_at(cut), values, 0.0))
        low, high = tl.where(left > limit, cut, low), tl.where(left > limit, high, cut - 1)
        halvings += 1
    return _value_at(low)


@triton.jit
def _keep_top_p(weights: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    limit = top_p * tl.sum(weights)
    cut = _cutoff(weights, tl.full([], 0.0, tl.float32), tl.full([], 1.0, tl.float32), limit, False)
    # Tokens that tie at the cut enter in order of index, up to the one that crosses the limit.
    room = limit - tl.sum(tl.where(weights > cut, weights, 0.0))
    tied = (weights == cut).to(tl.float32)
    by_row = tl.sum(tied, 1)
    earlier = (tl.cumsum(by_row, 0) - by_row)[:, None] + tl.cumsum(tied, 1) - 1.0
    return tl.where((weights > cut) | ((weights == cut) & (earlier * cut <= tl.maximum(room, 0.0))), weights, 0.0)


@triton.jit
def _first_largest(x: tl.tensor) -> tl.tensor:
    """Always an index of `x`, even among NaNs."""
    return tl.min(tl.where(x == tl.max(x, 0), tl.arange(0, x.shape[0]), x.shape[0]), 0) % x.shape[0]


@triton.jit
def _sample_tokens_kernel(
    logits_ptr: tl.tensor,
    null_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    held_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_noise: tl.tensor,
    guidance: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    if held_ptr is not None:
        guidance, temperature = tl.load(held_ptr), tl.load(held_ptr + 1)
        top_k, top_p = tl.load(held_ptr + 2), tl.load(held_ptr + 3)
    clip = tl.program_id(0).to(tl.int64)
    rows, cols = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_C)
    token = rows[:, None] * BLOCK_C + cols[None, :]
    scores = tl.load(logits_ptr + clip * VOCAB + token, token < VOCAB, 0.0).to(tl.float32)
    if null_ptr is not None:
        null = tl.load(null_ptr + clip * VOCAB + token, token < VOCAB, 0.0).to(tl.float32)
        scores = null + guidance * (scores - null)
    scores = tl.where(token < VOCAB, scores, float("-inf"))

    if noise_ptr is None:  # greedy
        row = _first_largest(tl.max(scores, 1))
        col = _first_largest(tl.max(tl.where(rows[:, None] == row, scores, float("-inf")), 0))
    else:
        row_noise = tl.load(noise_ptr + clip * stride_noise + rows)
        col_noise = tl.load(noise_ptr + clip * stride_noise + BLOCK_R + cols)
        highest = tl.max(scores)
        if top_k < VOCAB:
            lowest = tl.min(tl.where(token < VOCAB, scores, highest))
            scores = tl.where(scores >= _cutoff(scores, lowest, highest, top_k - 1, True), scores, float("-inf"))
        weights = tl.exp((scores - highest) / temperature)
        if top_p <= 1:
            weights = _keep_top_p(weights, top_p)
        row = _first_largest(tl.sum(weights, 1) * row_noise)
        col = _first_largest(tl.sum(tl.where(rows[:, None] == row, weights, 0.0), 0) * col_noise)
    tl.store(out_ptr + clip, tl.minimum(row * BLOCK_C + col, VOCAB - 1))


def sample_tokens_fwd(
    logits: Tensor,
    null: Tensor | None,
    noise: Tensor | None,
    held: Tensor | None,
    table: tuple[int, int],
    guidance: float,
    temperature: float,
    top_k: float,
    top_p: float,
) -> Tensor:
    """`table` is the (rows, columns) that the vocabulary is laid out in. Without `noise` the choice is greedy.

    An infinite `top_k` or `top_p` cuts nothing. `held` is the last four arguments in fp32, and is read in their place.
    """
    clips, vocab = logits.shape
    out = logits.new_empty(clips, dtype=torch.long)
    default = {"num_warps": min(max(table[0] * table[1] // 1024, 1), 16)}
    launch(
        _sample_tokens_kernel,
        (clips,),
        logits.device,
        logits_ptr=logits,
        null_ptr=null,
        noise_ptr=noise,
        held_ptr=held,
        out_ptr=out,
        stride_noise=0 if noise is None else noise.stride(0),
        guidance=guidance,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        VOCAB=vocab,
        BLOCK_R=table[0],
        BLOCK_C=table[1],
        **tuned("sample_tokens", f"table={table[0]}x{table[1]}", default, logits.device),
    )
    return out
