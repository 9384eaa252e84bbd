"""How the attention kernels address and multiply heads.

Every tensor is (batch, sequence, position, head, dim) and reaches a kernel as a *view*: its pointer and four strides.
The strides are in units of 8 elements, which proves to the compiler that 16-byte loads are safe at head dim 72 too.

A *tile* is some rows of one such tensor, as a tuple of one or two blocks whose widths are powers of two: dim 72 is
64 + 16 columns instead of 128.
"""

import math
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import dot_precision

STRIDE_UNIT = tl.constexpr(8)
LOG2_E = tl.constexpr(math.log2(math.e))
Tile: TypeAlias = tl.tuple


@triton.constexpr_function
def _main_width(dim: int) -> int:
    return max(16, 1 << (dim.bit_length() - 1))


@triton.constexpr_function
def _tail_width(dim: int) -> int:
    rest = dim - max(16, 1 << (dim.bit_length() - 1))
    return max(16, 1 << (rest - 1).bit_length()) if rest > 0 else 0


@triton.jit
def rows_of(view: tl.tuple, batch: tl.tensor, token: tl.tensor, position: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to the first channel of each row."""
    sequence = tl.cast(batch, tl.int64) * view[1] + tl.cast(position, tl.int64) * view[3]
    return view[0] + (sequence + tl.cast(head, tl.int64) * view[4] + tl.cast(token, tl.int64) * view[2]) * STRIDE_UNIT


@triton.jit
def _block(rows: tl.tensor, live: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    cols = START + tl.arange(0, WIDTH)[None, :]
    mask = live[:, None]
    if START + WIDTH > DIM:
        mask = mask & (cols < DIM)
    return rows[:, None] + cols, mask


@triton.jit
def load_tile(rows: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> Tile:
    """Rows that are not `live`, and padding columns, read as zero."""
    pointers, mask = _block(rows, live, 0, _main_width(DIM), DIM)
    tile: Tile = (tl.load(pointers, mask, 0.0),)
    if _tail_width(DIM) > 0:
        tail_pointers, tail_mask = _block(rows, live, _main_width(DIM), _tail_width(DIM), DIM)
        tile = (tile[0], tl.load(tail_pointers, tail_mask, 0.0))
    return tile


@triton.jit
def store_tile(rows: tl.tensor, live: tl.tensor, tile: Tile, DIM: tl.constexpr) -> None:
    for part in tl.static_range(len(tile)):
        pointers, mask = _block(rows, live, part * _main_width(DIM), tile[part].shape[1], DIM)
        tl.store(pointers, tile[part], mask)


@triton.jit
def zeros_tile(ROWS: tl.constexpr, DIM: tl.constexpr) -> Tile:
    tile: Tile = (tl.zeros([ROWS, _main_width(DIM)], tl.float32),)
    if _tail_width(DIM) > 0:
        tile = (tile[0], tl.zeros([ROWS, _tail_width(DIM)], tl.float32))
    return tile


@triton.jit
def scaled(tile: Tile, factor: tl.tensor) -> Tile:
    result: Tile = (tile[0] * factor,)
    if len(tile) == 2:
        result = (result[0], tile[1] * factor)
    return result


@triton.jit
def product(a: Tile, b: Tile) -> Tile:
    result: Tile = (a[0].to(tl.float32) * b[0].to(tl.float32),)
    if len(a) == 2:
        result = (result[0], a[1].to(tl.float32) * b[1].to(tl.float32))
    return result


@triton.jit
def with_embedding(v: Tile, embed: Tile, lam: Tile) -> Tile:
    """v + lam * embed, in the dtype of v: one packed multiply-add for two half-precision values."""
    result: Tile = (v[0] + lam[0].to(v[0].dtype) * embed[0],)
    if len(v) == 2:
        result = (result[0], v[1] + lam[1].to(v[1].dtype) * embed[1])
    return result


@triton.jit
def row_products(a: Tile, b: Tile, PRECISION: tl.constexpr) -> tl.tensor:
    """a bᵀ: (rows of a, rows of b) in fp32."""
    result = tl.dot(a[0], tl.trans(b[0]), input_precision=PRECISION)
    if len(a) == 2:
        result = tl.dot(a[1], tl.trans(b[1]), result, input_precision=PRECISION)
    return result


@triton.jit
def add_weighted_rows(total: Tile, weights: tl.tensor, tile: Tile, PRECISION: tl.constexpr) -> Tile:
    """total + weights @ tile, in fp32."""
    weights = weights.to(tile[0].dtype)
    result: Tile = (tl.dot(weights, tile[0], total[0], input_precision=PRECISION),)
    if len(tile) == 2:
        result = (result[0], tl.dot(weights, tile[1], total[1], input_precision=PRECISION))
    return result


@triton.jit
def store_head_sums(rows: tl.tensor, live: tl.tensor, tile: Tile, DIM: tl.constexpr) -> None:
    """Cut the tile into as many equal runs of rows as there are pointers, and store the sum of each."""
    HEADS: tl.constexpr = rows.shape[0]
    RUN: tl.constexpr = tile[0].shape[0] // HEADS
    sums: Tile = (tl.sum(tl.reshape(tile[0], [HEADS, RUN, _main_width(DIM)]), 1),)
    if len(tile) == 2:
        sums = (sums[0], tl.sum(tl.reshape(tile[1], [HEADS, RUN, _tail_width(DIM)]), 1))
    store_tile(rows, live, sums, DIM)


def as_view(x: Tensor | None) -> tuple[Any, ...] | None:
    """`x` as kernels take it. It is copied only if its heads are not dense and aligned, as in an expanded gradient."""
    if x is None:
        return None
    unit = STRIDE_UNIT.value
    batch, length, positions, heads, _ = x.shape
    stride_b, stride_l, stride_p, stride_h, stride_d = x.stride()
    # An axis of size 1 is never stepped along, and torch gives it any stride.
    stride_b, stride_l = stride_b * (batch > 1), stride_l * (length > 1)
    stride_p, stride_h = stride_p * (positions > 1), stride_h * (heads > 1)
    if stride_d != 1 or math.gcd(stride_b, stride_l, stride_p, stride_h) % unit:
        return as_view(x.clone(memory_format=torch.contiguous_format))
    return x, stride_b // unit, stride_l // unit, stride_p // unit, stride_h // unit


def input_views(q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None, lam: Tensor | None) -> dict[str, Any]:
    """The arguments by which every attention kernel takes its inputs."""
    return {
        "q_view": as_view(q),
        "k_view": as_view(k),
        "v_view": as_view(v),
        "embed_view": as_view(embed),
        "lam_ptr": lam,
    }


def head_constants(dim: int, dtype: torch.dtype) -> dict[str, Any]:
    return {"DIM": dim, "SCALE": dim**-0.5, "PRECISION": dot_precision(dtype)}
