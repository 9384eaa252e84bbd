"""`v + lam * embed` on its own, ahead of a library's attention. PyTorch would read a packed v one element at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.head_tiles import as_view, rows_of
from colofast.kernels.launch import cdiv, dense_like, launch

FORWARD_ROWS, BACKWARD_ROWS, BLOCK_C = 16, 32, 128


@triton.jit
def _locate(
    length: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tuple:
    # A program takes ROWS tokens and BLOCK_C of the heads × dim channels.
    chunks: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    tile = tl.program_id(0) // chunks
    sequence = tile // tl.cdiv(length, ROWS)
    token = tile % tl.cdiv(length, ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(0) % chunks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    return sequence // positions, token, sequence % positions, col, (token < length) & (col < WIDTH), tile


@triton.jit
def _add_embedding_fwd_kernel(
    v_view: tl.tuple,
    embed_view: tl.tuple,
    lam_ptr: tl.tensor,
    out_view: tl.tuple,
    length: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    batch, token, position, col, live, _ = _locate(length, positions, WIDTH, DIM, ROWS, BLOCK_C)
    v = tl.load(rows_of(v_view, batch, token, position, col // DIM) + col % DIM, live)
    embed = tl.load(rows_of(embed_view, batch, token, position, col // DIM) + col % DIM, live)
    lam = tl.load(lam_ptr + col, col < WIDTH).to(v.dtype)
    tl.store(rows_of(out_view, batch, token, position, 0) + col, v + lam * embed, live)


@triton.jit
def _add_embedding_bwd_kernel(
    dout_view: tl.tuple,
    embed_view: tl.tuple,
    lam_ptr: tl.tensor,
    dembed_view: tl.tuple,
    dlam_ptr: tl.tensor,
    length: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    batch, token, position, col, live, tile = _locate(length, positions, WIDTH, DIM, ROWS, BLOCK_C)
    dout = tl.load(rows_of(dout_view, batch, token, position, col // DIM) + col % DIM, live, 0.0).to(tl.float32)
    embed = tl.load(rows_of(embed_view, batch, token, position, col // DIM) + col % DIM, live, 0.0).to(tl.float32)
    lam = tl.load(lam_ptr + col, col < WIDTH).to(tl.float32)
    tl.store(rows_of(dembed_view, batch, token, position, 0) + col, dout * lam, live)
    tl.store(dlam_ptr + tile.to(tl.int64) * WIDTH + col, tl.sum(dout * embed, 0)[None, :], col < WIDTH)


def _tiles(embed: Tensor, rows: int) -> int:
    batch, length, positions, _, _ = embed.shape
    return batch * positions * cdiv(length, rows)


def _launch(kernel: Any, rows: int, embed: Tensor, lam: Tensor, **tensors: Any) -> None:
    _, length, positions, heads, dim = embed.shape
    grid = (_tiles(embed, rows) * cdiv(heads * dim, BLOCK_C),)
    launch(
        kernel,
        grid,
        embed.device,
        embed_view=as_view(embed),
        lam_ptr=lam,
        **tensors,
        length=length,
        positions=positions,
        WIDTH=heads * dim,
        DIM=dim,
        ROWS=rows,
        BLOCK_C=BLOCK_C,
    )


def add_embedding_fwd(v: Tensor, embed: Tensor, lam: Tensor) -> Tensor:
    out = dense_like(v)
    _launch(_add_embedding_fwd_kernel, FORWARD_ROWS, embed, lam, v_view=as_view(v), out_view=as_view(out))
    return out


def add_embedding_bwd(dout: Tensor, embed: Tensor, lam: Tensor) -> tuple[Tensor, Tensor]:
    """dembed and dlam; dv is dout itself."""
    dembed = dense_like(embed)
    dlam = embed.new_empty((_tiles(embed, BACKWARD_ROWS), *lam.shape), dtype=torch.float32)
    _launch(
        _add_embedding_bwd_kernel,
        BACKWARD_ROWS,
        embed,
        lam,
        dout_view=as_view(dout),
        dembed_view=as_view(dembed),
        dlam_ptr=dlam,
    )
    return dembed, dlam.sum(0).to(lam.dtype)
