"""total = x + branch and LayerNorm(total + offset), in one pass over contiguous (groups, rows, width).

`offset` is (groups, width) with any first stride. A program takes several rows, since a UNet's can be 320 wide.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import Config, cdiv, describe, first_stride, launch, next_power_of_2
from colofast.kernels.tables import tuned


@triton.jit
def _load_row(ptr: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + cols, cols < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _normalise(x: tl.tensor, live: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # Centre before squaring, and keep padded lanes out of the variance.
    centred = tl.where(live, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)
    return centred * rstd, rstd


@triton.jit
def _add_layer_norm_fwd_kernel(
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    total_ptr: tl.tensor,
    y_ptr: tl.tensor,
    stride_offset: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    tiles = tl.cdiv(rows, BLOCK_R)
    group = (tl.program_id(0) // tiles).to(tl.int64)
    row, cols = tl.program_id(0) % tiles * BLOCK_R + tl.arange(0, BLOCK_R)[:, None], tl.arange(0, BLOCK_D)[None, :]
    offsets, live = (group * rows + row) * WIDTH + cols, (row < rows) & (cols < WIDTH)
    x = tl.load(x_ptr + offsets, live, 0.0).to(tl.float32)
    if branch_ptr is not None:
        total = (x + tl.load(branch_ptr + offsets, live, 0.0).to(tl.float32)).to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + offsets, total, live)
        x = total.to(tl.float32)  # the backward pass reads the rounded sum
    # Vectors are loaded once for each row, from L1. In a layout of their own, the tile would go through shared memory.
    cols = tl.broadcast_to(cols, (BLOCK_R, BLOCK_D))
    if offset_ptr is not None:
        x += _load_row(offset_ptr + group * stride_offset, cols, WIDTH)
    normed, _ = _normalise(x, live, eps, WIDTH)
    tl.store(y_ptr + offsets, normed * _load_row(weight_ptr, cols, WIDTH) + _load_row(bias_ptr, cols, WIDTH), live)


@triton.jit
def _add_layer_norm_bwd_kernel(
    total_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dtotal_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    stride_offset: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # A program walks `span` rows of one group, and leaves its column sums in sums[program].
    spans = tl.cdiv(rows, span)
    group, first = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * span
    cols = tl.arange(0, BLOCK_D)[None, :]
    weight = _load_row(weight_ptr, cols, WIDTH)
    if offset_ptr is not None:
        offset = _load_row(offset_ptr + group * stride_offset, cols, WIDTH)
    dweight = tl.zeros((BLOCK_R, BLOCK_D), tl.float32)
    dbias = tl.zeros((BLOCK_R, BLOCK_D), tl.float32)
    doffset = tl.zeros((BLOCK_R, BLOCK_D), tl.float32)
    for start in range(first, tl.minimum(first + span, rows), BLOCK_R):
        row = start + tl.arange(0, BLOCK_R)[:, None]
        offsets, live = (group * rows + row) * WIDTH + cols, (row < rows) & (cols < WIDTH)
        x = tl.load(total_ptr + offsets, live, 0.0).to(tl.float32)
        dy = tl.load(dy_ptr + offsets, live, 0.0).to(tl.float32)
        if dtotal_ptr is not None:
            dtotal = tl.load(dtotal_ptr + offsets, live, 0.0).to(tl.float32)
        if offset_ptr is not None:
            x += offset
        normed, rstd = _normalise(x, live, eps, WIDTH)
        dnormed = dy * weight
        dx = (dnormed - (tl.sum(dnormed, 1)[:, None] + normed * tl.sum(dnormed * normed, 1)[:, None]) / WIDTH) * rstd
        if sums_ptr is not None:
            dweight += dy * normed
            dbias += dy
            if offset_ptr is not None:
                doffset += dx
        if dtotal_ptr is not None:
            dx += dtotal
        tl.store(dx_ptr + offsets, dx, live)
    if sums_ptr is not None:
        sums_ptr += tl.program_id(0).to(tl.int64) * 3 * WIDTH + cols
        tl.store(sums_ptr, tl.sum(dweight, 0)[None, :], cols < WIDTH)
        tl.store(sums_ptr + WIDTH, tl.sum(dbias, 0)[None, :], cols < WIDTH)
        tl.store(sums_ptr + 2 * WIDTH, tl.sum(doffset, 0)[None, :], cols < WIDTH)


def _config(name: str, x: Tensor, per_thread: int, **more: int) -> Config:
    block = next_power_of_2(x.shape[2])
    block_r = max(2048 // block, 1)
    default = {"BLOCK_R": block_r, "num_warps": block_r * block // (32 * per_thread), **more}
    return {"WIDTH": x.shape[2], "BLOCK_D": block, **tuned(name, f"block={block}", default, x.device)}


def add_layer_norm_fwd(
    x: Tensor, weight: Tensor, bias: Tensor, branch: Tensor | None, offset: Tensor | None, eps: float
) -> list[Tensor]:
    """[y], followed by the total when there is a branch."""
    groups, rows, _ = x.shape
    y, total = torch.empty_like(x), None if branch is None else torch.empty_like(x)
    config = _config("add_layer_norm_fwd", x, per_thread=16)
    launch(
        _add_layer_norm_fwd_kernel,
        (groups * cdiv(rows, config["BLOCK_R"]),),
        x.device,
        x_ptr=x,
        branch_ptr=branch,
        offset_ptr=offset,
        weight_ptr=weight,
        bias_ptr=bias,
        total_ptr=total,
        y_ptr=y,
        stride_offset=first_stride(offset),
        rows=rows,
        eps=eps,
        **config,
    )
    return [y] if total is None else [y, total]


def add_layer_norm_bwd(
    dy: Tensor, dtotal: Tensor | None, total: Tensor, weight: Tensor, offset: Tensor | None, eps: float, summed: bool
) -> list[Tensor]:
    """[dx], followed if `summed` by each group's (dweight, dbias, doffset) as fp32 (groups, 3, width)."""
    groups, rows, width = total.shape
    config = _config("add_layer_norm_bwd", total, per_thread=8, programs_per_sm=6)
    programs = config.pop("programs_per_sm") * describe(total.device).multiprocessors
    span = config["BLOCK_R"] * max(cdiv(groups * cdiv(rows, config["BLOCK_R"]), programs), 2)
    spans, dx = cdiv(rows, span), torch.empty_like(total)
    sums = total.new_empty((groups, spans, 3, width), dtype=torch.float32) if summed else None
    launch(
        _add_layer_norm_bwd_kernel,
        (groups * spans,),
        total.device,
        total_ptr=total,
        offset_ptr=offset,
        weight_ptr=weight,
        dy_ptr=dy,
        dtotal_ptr=dtotal,
        dx_ptr=dx,
        sums_ptr=sums,
        stride_offset=first_stride(offset),
        rows=rows,
        span=span,
        eps=eps,
        **config,
    )
    return [dx] if sums is None else [dx, sums.sum(1)]
