"""x + share * (base + branch - x) + offset in one pass over contiguous (groups, rows, width).

Without a base, `x` stands in for it. `share` is (groups,) and `offset` is (groups, width), with any first stride.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import first_stride, launch
from colofast.kernels.row_bands import Bands, band, band_tile


@triton.jit
def _gap(x: tl.tensor, branch_ptr: tl.tensor, base_ptr: tl.tensor, offsets: tl.tensor, live: tl.tensor) -> tl.tensor:
    gap = tl.load(branch_ptr + offsets, live, 0.0).to(tl.float32)
    if base_ptr is not None:
        gap += tl.load(base_ptr + offsets, live, 0.0).to(tl.float32) - x
    return gap


@triton.jit
def _blend_fwd_kernel(
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    base_ptr: tl.tensor,
    share_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_share: tl.tensor,
    stride_offset: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    group, _, first, count, cols = band(rows, WIDTH, BLOCK_R, BLOCK_C, STEPS)
    share = tl.load(share_ptr + group * stride_share).to(tl.float32)
    for step in range(STEPS):
        row, live = band_tile(step, first, count, cols, WIDTH, BLOCK_R)
        offsets = row * WIDTH + cols[None, :]
        x = tl.load(x_ptr + offsets, live, 0.0).to(tl.float32)
        x += share * _gap(x, branch_ptr, base_ptr, offsets, live)
        if offset_ptr is not None:
            x += tl.load(offset_ptr + group * stride_offset + cols, cols < WIDTH).to(tl.float32)[None, :]
        tl.store(out_ptr + offsets, x, live)


@triton.jit
def _blend_bwd_kernel(
    dout_ptr: tl.tensor,
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    base_ptr: tl.tensor,
    share_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dbranch_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    stride_share: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    group, index, first, count, cols = band(rows, WIDTH, BLOCK_R, BLOCK_C, STEPS)
    share = tl.load(share_ptr + group * stride_share).to(tl.float32)
    doffset = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    dshare = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for step in range(STEPS):
        row, live = band_tile(step, first, count, cols, WIDTH, BLOCK_R)
        offsets = row * WIDTH + cols[None, :]
        dout = tl.load(dout_ptr + offsets, live, 0.0).to(tl.float32)
        doffset += dout
        if branch_ptr is not None:
            x = 0.0 if x_ptr is None else tl.load(x_ptr + offsets, live, 0.0).to(tl.float32)
            dshare += dout * _gap(x, branch_ptr, base_ptr, offsets, live)
        tl.store(dbranch_ptr + offsets, dout * share, live)
        if dx_ptr is not None:
            tl.store(dx_ptr + offsets, dout * (1 - share), live)
    if sums_ptr is not None:
        tl.store(sums_ptr + index * 2 * WIDTH + cols, tl.sum(doffset, 0), cols < WIDTH)
        tl.store(sums_ptr + index * 2 * WIDTH + WIDTH + cols, tl.sum(dshare, 0), cols < WIDTH)


def blend_fwd(x: Tensor, branch: Tensor, share: Tensor, base: Tensor | None, offset: Tensor | None) -> Tensor:
    out, bands = torch.empty_like(x), Bands("blend_fwd", x, steps=1)
    launch(
        _blend_fwd_kernel,
        bands.grid,
        x.device,
        x_ptr=x,
        branch_ptr=branch,
        base_ptr=base,
        share_ptr=share,
        offset_ptr=offset,
        out_ptr=out,
        stride_share=share.stride(0),
        stride_offset=first_stride(offset),
        rows=x.shape[1],
        **bands.meta,
    )
    return out


def blend_bwd(
    dout: Tensor,
    share: Tensor,
    x: Tensor | None,
    branch: Tensor | None,
    base: Tensor | None,
    has_base: bool,
    summed: bool,
) -> list[Tensor]:
    """[dbranch], then dx if `has_base`, then if `summed` (doffset, dshare by column) as fp32 (groups, 2, width).

    Only dshare reads the forward pass's inputs, and it is zero without them.
    """
    groups, rows, width = dout.shape
    bands = Bands("blend_bwd", dout, steps=4)
    dbranch, dx = torch.empty_like(dout), torch.empty_like(dout) if has_base else None
    sums = dout.new_empty((groups, bands.count, 2, width), dtype=torch.float32) if summed else None
    launch(
        _blend_bwd_kernel,
        bands.grid,
        dout.device,
        dout_ptr=dout,
        x_ptr=x,
        branch_ptr=branch,
        base_ptr=base,
        share_ptr=share,
        dx_ptr=dx,
        dbranch_ptr=dbranch,
        sums_ptr=sums,
        stride_share=share.stride(0),
        rows=rows,
        **bands.meta,
    )
    return [result for result in (dbranch, dx, None if sums is None else sums.sum(1)) if result is not None]
