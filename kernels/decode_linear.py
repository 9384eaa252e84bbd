"""A few vectors times a weight matrix, with what comes before and after in a GPT layer fused in.

    product   before it                         after it
    qkv       RMSNorm                           RoPE and the cache write
    wo        the merge of attention's splits   the residual add
    swiglu    RMSNorm                           SiLU(w1 x) * w3 x
    w2                                          the residual add
    logits    RMSNorm

A program owns a tile of outputs and sums all of K itself, so programs never meet. Everything is contiguous.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.decode_attention import decode_attention, load_merged
from colofast.kernels.decode_cache import load_rotation, rotate_and_store, split_pairs
from colofast.kernels.decode_launch import MOST_MATVEC_ROWS, Plan, Route, await_inputs, overlap_options, size_key
from colofast.kernels.launch import ALL_REGISTERS, Config, cdiv, describe, dot_precision, launch, next_power_of_2
from colofast.kernels.tables import tuned


@triton.jit
def _tensor_core_product(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    w_rows: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """(x * norm) wᵀ as (R, N), and the sums of x² as (R, 1)."""
    acc = tl.zeros([row.shape[0], w_rows.shape[0]], tl.float32)
    squares = tl.zeros([row.shape[0], BLOCK_K], tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + row[:, None] * K + ks[None, :], (row[:, None] < rows) & (ks[None, :] < K), 0.0)
        w = tl.load(w_rows[None, :] + ks[:, None], ks[:, None] < K, 0.0)
        if norm_ptr is not None:
            squares += x.to(tl.float32) * x.to(tl.float32)
            # Loaded twice over, to give each thread the 4 bytes without which a load is not pipelined.
            norm = tl.load(norm_ptr + tl.broadcast_to(ks[None, :], [2, BLOCK_K]), ks[None, :] < K, 0.0)
            x *= tl.reshape(tl.broadcast_to(norm[None, :, :], [row.shape[0] // 2, 2, BLOCK_K]), x.shape)
        acc = tl.dot(x, w, acc, input_precision=PRECISION)
    return acc, tl.sum(squares, 1, keep_dims=True)


@triton.jit(do_not_specialize_on_alignment=["position_ptr"])
def _decode_linear_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    out_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    up_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    position_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
    SPLITS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    MATVEC: tl.constexpr,
    OVERLAP: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    row = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    col = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    source = tl.minimum(col, N - 1).to(tl.int64)  # columns past the end repeat the last, and are not stored
    w_rows = w_ptr + source * K
    if up_ptr is not None:  # gate and value alternate, so that a tile holds both of each pair
        w_rows = tl.where(source % 2 == 0, w_ptr, up_ptr) + source // 2 * K
        w_rows = tl.multiple_of(w_rows, ALIGNMENT)  # Triton 3.9 forgets it in the choice, and loads scalars
    if MATVEC:
        # The program's whole share of the matrix is requested at once, before its input need exist. A step reads it
        # only this once, so it should not push the KV cache out of L2.
        ks = tl.arange(0, BLOCK_K)[None, None, :]
        w = tl.load(w_rows[None, :, None] + ks, ks < K, 0.0, eviction_policy="evict_first")
        if norm_ptr is not None:
            norm = tl.load(norm_ptr + ks, ks < K, 0.0, eviction_policy="evict_first")

    await_inputs(OVERLAP)
    # What the last lines need is requested first, so that its latency passes under the product.
    out_ptrs, inside = out_ptr + row[:, None] * N + col[None, :], (row[:, None] < rows) & (col[None, :] < N)
    if RESIDUAL:
        residual = tl.load(out_ptrs, inside)
    if cache_ptr is not None:
        position = tl.load(position_ptr)
        rotation = load_rotation(rope_ptr, position, col[None, :], K, DIM, CAPACITY)

    if MATVEC:
        if lse_ptr is not None:
            x = load_merged(x_ptr, lse_ptr, row[:, None], rows, K, DIM, SPLITS, BLOCK_K)
        else:
            x = tl.load(x_ptr + row[:, None, None] * K + ks, (row[:, None, None] < rows) & (ks < K), 0.0).to(tl.float32)
        if norm_ptr is not None:
            squares = tl.sum(x * x, 2)
            x *= norm.to(tl.float32)
        acc = tl.sum(x * w.to(tl.float32), 2)
    else:
        acc, squares = _tensor_core_product(x_ptr, norm_ptr, w_rows, row, rows, K, BLOCK_K, PRECISION)
    if norm_ptr is not None:
        acc *= tl.rsqrt(squares / K + eps)  # one factor for each row, so it can follow the product

    if cache_ptr is not None:
        rotate_and_store(
            acc, rotation, out_ptr, cache_ptr, position, row[:, None], col[None, :], rows, K, DIM, CAPACITY
        )
    elif up_ptr is not None:
        gate, value = split_pairs(acc)
        pair = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        hidden = gate * tl.sigmoid(gate) * value
        tl.store(out_ptr + row[:, None] * (N // 2) + pair, hidden, (row[:, None] < rows) & (pair < N // 2))
    elif RESIDUAL:
        tl.store(out_ptrs, residual.to(tl.float32) + acc, inside)
    else:
        tl.store(out_ptrs, acc, inside)


def _default_tiles(route: Route, rows: int, n: int, k: int, x: Tensor) -> Config:
    gpu = describe(x.device)
    if route == Route.MATVEC:
        # A thread takes 8 elements of each of the tile's rows. GPT-B's matrices make 192 to 2,048 programs.
        block = next_power_of_2(k)
        tiles = {"BLOCK_R": min(next_power_of_2(rows), MOST_MATVEC_ROWS), "BLOCK_K": block}
        tiles |= ALL_REGISTERS if rows > 1 else {}  # one row stays lean, to share an SM with the next kernel
        tiles |= {"BLOCK_N": 8 if n >= 16 * gpu.multiprocessors else 4, "num_warps": min(max(block // 256, 1), 8)}
    else:
        # Each tile of rows reads the matrix again from L2, and each tile of columns reads x: as wide as fills the GPU.
        height = 16 if rows <= 16 else 32
        enough = (w for w in (64, 32) if cdiv(rows, height) * cdiv(n, w) >= 0.9 * gpu.multiprocessors)
        tiles = {"BLOCK_R": height, "BLOCK_N": next(enough, 16), "BLOCK_K": 32 if x.dtype == torch.float32 else 128}
        tiles |= {"num_warps": 4, "num_stages": 4} | ALL_REGISTERS
    if gpu.architecture == "interpreter":  # where time goes by the program
        tiles["BLOCK_N"] = 256
    return tiles


# What a product leaves out, unless its launch says otherwise.
_NOTHING_FUSED: dict[str, Any] = dict.fromkeys(
    ("norm_ptr", "lse_ptr", "up_ptr", "rope_ptr", "cache_ptr", "position_ptr")
)
_NOTHING_FUSED |= {"eps": 0.0, "DIM": 0, "CAPACITY": 0, "SPLITS": 1, "ALIGNMENT": 1, "RESIDUAL": False}


def _launch(name: str, plan: Plan, x: Tensor, weight: Tensor, out: Tensor, **fused: Any) -> Tensor:
    rows, (n, k), dtype, device = out.shape[0], weight.shape, x.dtype, x.device
    if "up_ptr" in fused:
        n *= 2
    key = f"{size_key(rows, dtype)} {plan.route.name.lower()} n={n} k={k}"
    config = tuned(f"decode_{name}", key, _default_tiles(plan.route, rows, n, k, x), device)
    launch(
        _decode_linear_kernel,
        (cdiv(n, config["BLOCK_N"]), cdiv(rows, config["BLOCK_R"])),
        device,
        x_ptr=x,
        w_ptr=weight,
        out_ptr=out,
        rows=rows,
        N=n,
        K=k,
        MATVEC=plan.route == Route.MATVEC,
        PRECISION=dot_precision(dtype),
        **_NOTHING_FUSED | fused,
        **config,
        **overlap_options(plan.overlap),
    )
    return out


def layer_fwd(
    plan: Plan, x: Tensor, weights: Sequence[Tensor], rope: Tensor, cache: Tensor, position: Tensor, eps: float
) -> None:
    """Adds a layer's two branches to `x`, in five kernels."""
    attention_norm, wqkv, wo, ffn_norm, w1, w3, w2 = weights
    *_, capacity, dim = cache.shape
    q = _launch(
        "qkv",
        plan,
        x,
        wqkv,
        torch.empty_like(x),
        norm_ptr=attention_norm,
        eps=eps,
        rope_ptr=rope,
        cache_ptr=cache,
        position_ptr=position,
        DIM=dim,
        CAPACITY=capacity,
    )
    splits, lse = decode_attention(q, cache, position, plan.route == Route.MATVEC, plan.overlap)
    _launch("wo", plan, splits, wo, x, lse_ptr=lse, DIM=dim, SPLITS=splits.shape[0], RESIDUAL=True)
    hidden = x.new_empty((x.shape[0], w1.shape[0]))
    alignment = math.gcd(16, w1.data_ptr(), w3.data_ptr(), w1.shape[1] * w1.element_size())  # of each row, in bytes
    _launch("swiglu", plan, x, w1, hidden, norm_ptr=ffn_norm, eps=eps, up_ptr=w3, ALIGNMENT=alignment)
    _launch("w2", plan, hidden, w2, x, RESIDUAL=True)


def logits_fwd(plan: Plan, x: Tensor, norm: Tensor, weight: Tensor, eps: float) -> Tensor:
    logits = x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)
    return _launch("logits", plan, x, weight, logits, norm_ptr=norm, eps=eps)
