"""Flash-style attention over a sequence of any length, with `v + lam * embed` formed on chip.

The backward pass is two kernels with no atomics, so gradients repeat exactly: one walks the keys for each tile of
queries, and one walks the queries for each tile of keys. Logarithms are in base 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.head_tiles import (
    LOG2_E,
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
from colofast.kernels.launch import ALL_REGISTERS, Config, cdiv, dense_like, launch, precision_key
from colofast.kernels.tables import tuned


@triton.jit
def _locate(length: tl.tensor, positions: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    # The tiles of one head run together, so that what they all read stays in L2.
    tiles = tl.cdiv(length, BLOCK)
    flat_head = tl.program_id(0) // tiles
    sequence = flat_head // heads
    token = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    return sequence // positions, token, sequence % positions, flat_head % heads, flat_head.to(tl.int64) * length


@triton.jit
def _inside(token: tl.tensor, length: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.full(token.shape, True, tl.int1) if EVEN else token < length


@triton.jit
def _load_lam(lam_ptr: tl.tensor, head: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    return load_tile(lam_ptr + head * DIM + tl.zeros([1], tl.int32), tl.full([1], True, tl.int1), DIM)


@triton.jit
def _value_embed_attention_fwd_kernel(
    q_view: tl.tuple,
    k_view: tl.tuple,
    v_view: tl.tuple,
    embed_view: tl.tuple,
    lam_ptr: tl.tensor,
    out_view: tl.tuple,
    logsum_ptr: tl.tensor,
    length: tl.tensor,
    positions: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    batch, query, position, head, first_row = _locate(length, positions, heads, BLOCK)
    live = query < length
    q = load_tile(rows_of(q_view, batch, query, position, head), live, DIM)
    if lam_ptr is not None:
        lam = _load_lam(lam_ptr, head, DIM)

    out = zeros_tile(BLOCK, DIM)
    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, STEP):
        key = start + tl.arange(0, STEP)
        inside = _inside(key, length, EVEN)
        k = load_tile(rows_of(k_view, batch, key, position, head), inside, DIM)
        v = load_tile(rows_of(v_view, batch, key, position, head), inside, DIM)
        if lam_ptr is not None:
            v = with_embedding(v, load_tile(rows_of(embed_view, batch, key, position, head), inside, DIM), lam)
        scores = tl.where(inside[None, :], row_products(q, k, PRECISION), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        out = add_weighted_rows(scaled(out, decay[:, None]), weights, v, PRECISION)
        peak = new_peak

    store_tile(rows_of(out_view, batch, query, position, head), live, scaled(out, (1.0 / total)[:, None]), DIM)
    tl.store(logsum_ptr + first_row + query, peak + tl.log2(total), live)


@triton.jit
def _value_embed_attention_bwd_q_kernel(
    q_view: tl.tuple,
    k_view: tl.tuple,
    v_view: tl.tuple,
    embed_view: tl.tuple,
    lam_ptr: tl.tensor,
    dout_view: tl.tuple,
    logsum_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    out_view: tl.tuple,
    dq_view: tl.tuple,
    length: tl.tensor,
    positions: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    batch, query, position, head, first_row = _locate(length, positions, heads, BLOCK)
    live = query < length
    q = load_tile(rows_of(q_view, batch, query, position, head), live, DIM)
    dout = load_tile(rows_of(dout_view, batch, query, position, head), live, DIM)
    logsum = tl.load(logsum_ptr + first_row + query, live, float("inf"))
    if lam_ptr is not None:
        lam = _load_lam(lam_ptr, head, DIM)

    # delta = Σ weights × dweights = Σ out × dout, left for the kernel over the keys too.
    terms = product(dout, load_tile(rows_of(out_view, batch, query, position, head), live, DIM))
    delta = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(len(terms)):
        delta += tl.sum(terms[part], 1)
    tl.store(delta_ptr + first_row + query, delta, live)

    dq = zeros_tile(BLOCK, DIM)
    for start in range(0, length, STEP):
        key = start + tl.arange(0, STEP)
        inside = _inside(key, length, EVEN)
        k = load_tile(rows_of(k_view, batch, key, position, head), inside, DIM)
        v = load_tile(rows_of(v_view, batch, key, position, head), inside, DIM)
        if lam_ptr is not None:
            v = with_embedding(v, load_tile(rows_of(embed_view, batch, key, position, head), inside, DIM), lam)
        # A padding key scores 0, which would overflow beside a very negative logsum.
        scores = tl.where(inside[None, :], row_products(q, k, PRECISION), float("-inf"))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - logsum[:, None])
        dq = add_weighted_rows(dq, weights * (row_products(dout, v, PRECISION) - delta[:, None]), k, PRECISION)
    store_tile(rows_of(dq_view, batch, query, position, head), live, scaled(dq, SCALE), DIM)


@triton.jit
def _value_embed_attention_bwd_kv_kernel(
    q_view: tl.tuple,
    k_view: tl.tuple,
    v_view: tl.tuple,
    embed_view: tl.tuple,
    lam_ptr: tl.tensor,
    dout_view: tl.tuple,
    logsum_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    dk_view: tl.tuple,
    dv_view: tl.tuple,
    dembed_view: tl.tuple,
    dlam_ptr: tl.tensor,
    length: tl.tensor,
    positions: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    batch, key, position, head, first_row = _locate(length, positions, heads, BLOCK)
    live = _inside(key, length, EVEN)
    k = load_tile(rows_of(k_view, batch, key, position, head), live, DIM)
    v = load_tile(rows_of(v_view, batch, key, position, head), live, DIM)
    if lam_ptr is not None:
        embed_rows = rows_of(embed_view, batch, key, position, head)
        v = with_embedding(v, load_tile(embed_rows, live, DIM), _load_lam(lam_ptr, head, DIM))

    dk = zeros_tile(BLOCK, DIM)
    dv = zeros_tile(BLOCK, DIM)
    for start in range(0, length, STEP):
        query = start + tl.arange(0, STEP)
        inside = _inside(query, length, EVEN)
        q = load_tile(rows_of(q_view, batch, query, position, head), inside, DIM)
        dout = load_tile(rows_of(dout_view, batch, query, position, head), inside, DIM)
        logsum = tl.load(logsum_ptr + first_row + query, inside, float("inf"))
        delta = tl.load(delta_ptr + first_row + query, inside, 0.0)
        scores = tl.where(live[:, None], row_products(k, q, PRECISION), float("-inf"))  # (keys, queries)
        weights = tl.exp2(scores * (SCALE * LOG2_E) - logsum[None, :])
        dv = add_weighted_rows(dv, weights, dout, PRECISION)
        dk = add_weighted_rows(dk, weights * (row_products(v, dout, PRECISION) - delta[None, :]), q, PRECISION)

    store_tile(rows_of(dk_view, batch, key, position, head), live, scaled(dk, SCALE), DIM)
    store_tile(rows_of(dv_view, batch, key, position, head), live, dv, DIM)
    if lam_ptr is not None:
        # Read again rather than held: the loop needs the registers.
        dembed = product(dv, _load_lam(lam_ptr, head, DIM))
        store_tile(rows_of(dembed_view, batch, key, position, head), live, dembed, DIM)
        own = tl.program_id(0).to(tl.int64) + tl.zeros([1], tl.int64)
        store_head_sums(dlam_ptr + own * DIM, own >= 0, product(dv, load_tile(embed_rows, live, DIM)), DIM)


def _config(name: str, q: Tensor) -> Config:
    """BLOCK is the rows that a program owns, and STEP the rows of the other side that it takes at a time."""
    (_, length, _, _, dim), dtype = q.shape, q.dtype
    if dtype == torch.float32:
        default = {"BLOCK": 32 if dim <= 80 else 16, "STEP": 16, "num_warps": 8, "num_stages": 1}
    else:
        step = 64 if name.endswith("fwd") and dim <= 80 else 32
        default = {"BLOCK": 64, "STEP": step, "num_warps": 4 if dim <= 80 else 8, "num_stages": 2}
    if dtype == torch.float32 or dim > 80:
        default |= ALL_REGISTERS
    key = f"{precision_key(dtype)} dim={dim} {'short' if length <= 512 else 'long'}"
    return tuned(name, key, default, q.device)


def _launch(kernel: Any, config: Config, q: Tensor, **tensors: Any) -> None:
    batch, length, positions, heads, dim = q.shape
    grid = (batch * positions * heads * cdiv(length, config["BLOCK"]),)
    even = length % max(config["BLOCK"], config["STEP"]) == 0
    launch(
        kernel,
        grid,
        q.device,
        **tensors,
        length=length,
        positions=positions,
        heads=heads,
        EVEN=even,
        **head_constants(dim, q.dtype),
        **config,
    )


def value_embed_attention_fwd(
    q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None, lam: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output, and log2 of each row's sum of weights: (batch, position, head, sequence) in fp32."""
    batch, length, positions, heads, _ = q.shape
    out = dense_like(q)
    logsum = q.new_empty((batch, positions, heads, length), dtype=torch.float32)
    config, inputs = _config("value_embed_attention_fwd", q), input_views(q, k, v, embed, lam)
    _launch(_value_embed_attention_fwd_kernel, config, q, **inputs, out_view=as_view(out), logsum_ptr=logsum)
    return out, logsum


def value_embed_attention_bwd(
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
    out: Tensor,
    logsum: Tensor,
) -> Tensor | None:
    """Fills dq, dk, dv and dembed, and returns partial sums of dlam: (parts, heads, dim) in fp32."""
    batch, length, positions, heads, dim = q.shape
    common = input_views(q, k, v, embed, lam)
    common |= {"dout_view": as_view(dout), "logsum_ptr": logsum, "delta_ptr": torch.empty_like(logsum)}
    config = _config("value_embed_attention_bwd_q", q)
    _launch(_value_embed_attention_bwd_q_kernel, config, q, **common, out_view=as_view(out), dq_view=as_view(dq))

    config = _config("value_embed_attention_bwd_kv", q)
    tiles = cdiv(length, config["BLOCK"])
    dlam = None if lam is None else q.new_empty((batch * positions, heads, tiles, dim), dtype=torch.float32)
    _launch(
        _value_embed_attention_bwd_kv_kernel,
        config,
        q,
        **common,
        dk_view=as_view(dk),
        dv_view=as_view(dv),
        dembed_view=as_view(dembed),
        dlam_ptr=dlam,
    )
    return None if dlam is None else dlam.sum(2)
