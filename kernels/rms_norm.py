"""Dropout, residual add and RMSNorm in one pass over contiguous (rows, width) activations.

The dropout mask is never stored: the backward pass draws it again from the same seed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import ALL_REGISTERS, cdiv, describe, launch, next_power_of_2
from colofast.kernels.tables import tuned


@triton.jit
def _drop(
    x: tl.tensor, seed_ptr: tl.tensor, row: tl.tensor, rate: tl.tensor, gain: tl.tensor, BLOCK_D: tl.constexpr
) -> tl.tensor:
    # All four of Philox's outputs are used, on adjacent channels.
    bits0, bits1, bits2, bits3 = tl.randint4x(tl.load(seed_ptr), row * (BLOCK_D // 4) + tl.arange(0, BLOCK_D // 4))
    draws = tl.uint_to_uniform_float(tl.interleave(tl.interleave(bits0, bits2), tl.interleave(bits1, bits3)))
    return tl.where(draws >= rate, x * gain, 0.0)


@triton.jit
def _rms_norm_fwd_kernel(
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rate: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK_D)
    inside, offsets = cols < WIDTH, row * WIDTH + cols

    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, inside).to(tl.float32)
    if branch_ptr is not None:
        branch = tl.load(branch_ptr + offsets, inside, 0.0).to(tl.float32)
        if seed_ptr is not None:
            branch = _drop(branch, seed_ptr, row, rate, gain, BLOCK_D)
        # Normalise the rounded sum: that is what the backward pass reads.
        residual = (x + branch).to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + offsets, residual, inside)
        x = residual.to(tl.float32)
    tl.store(out_ptr + offsets, x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps) * weight, inside)


@triton.jit
def _rms_norm_bwd_kernel(
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    dresidual_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dbranch_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    rows: tl.tensor,
    chunk_rows: tl.tensor,
    rate: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # A program walks one chunk of rows, and leaves its share of the weight's gradient in dweight[program].
    first = tl.program_id(0) * chunk_rows
    cols = tl.arange(0, BLOCK_D)
    inside = cols < WIDTH
    weight = tl.load(weight_ptr + cols, inside, 0.0).to(tl.float32)
    dweight = tl.zeros([BLOCK_D], tl.float32)
    for step in tl.range(tl.minimum(chunk_rows, rows - first), num_stages=STAGES):
        row = (first + step).to(tl.int64)
        offsets = row * WIDTH + cols
        x = tl.load(residual_ptr + offsets, inside, 0.0).to(tl.float32)
        dout = tl.load(dout_ptr + offsets, inside, 0.0).to(tl.float32)
        if dbranch_ptr is not None:
            dresidual = tl.load(dresidual_ptr + offsets, inside, 0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)
        normed, dnormed = x * rstd, dout * weight
        dweight += dout * normed
        dx = (dnormed - normed * (tl.sum(dnormed * normed, 0) / WIDTH)) * rstd
        if dbranch_ptr is not None:
            dx += dresidual
            dbranch = dx if seed_ptr is None else _drop(dx, seed_ptr, row, rate, gain, BLOCK_D)
            tl.store(dbranch_ptr + offsets, dbranch, inside)
        tl.store(dx_ptr + offsets, dx, inside)
    tl.store(dweight_ptr + tl.program_id(0) * WIDTH + cols, dweight, inside)


def _block(width: int) -> int:
    return max(next_power_of_2(width), 4)


def _gain(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def rms_norm_fwd(
    x: Tensor, weight: Tensor, branch: Tensor | None, seed: Tensor | None, rate: float, eps: float, dtype: torch.dtype
) -> list[Tensor]:
    """[the norm in `dtype`], followed by the new residual when there is a branch. Without a seed nothing drops."""
    rows, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    residual = None if branch is None else torch.empty_like(x)
    block = _block(width)
    config = tuned("rms_norm_fwd", f"block={block}", {"num_warps": min(max(block // 256, 1), 16)}, x.device)
    launch(
        _rms_norm_fwd_kernel,
        (rows,),
        x.device,
        x_ptr=x,
        branch_ptr=branch,
        weight_ptr=weight,
        seed_ptr=seed,
        residual_ptr=residual,
        out_ptr=out,
        rate=rate,
        gain=_gain(rate),
        eps=eps,
        WIDTH=width,
        BLOCK_D=block,
        **config,
    )
    return [out] if residual is None else [out, residual]


def rms_norm_bwd(
    dout: Tensor,
    dresidual: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    seed: Tensor | None,
    rate: float,
    eps: float,
    branch_dtype: torch.dtype | None,
) -> list[Tensor]:
    """[dx, dweight], followed by dbranch when there is a branch."""
    rows, width = residual.shape
    block = _block(width)
    default = {"num_warps": min(max(block // 256, 1), 16), "STAGES": 1, "programs_per_sm": 8}
    if block <= 1024:
        default |= ALL_REGISTERS
    config = tuned("rms_norm_bwd", f"block={block}", default, residual.device)
    chunk_rows = max(cdiv(rows, config.pop("programs_per_sm") * describe(residual.device).multiprocessors), 4)
    chunks = cdiv(rows, chunk_rows)

    dx = torch.empty_like(residual)
    dbranch = None if branch_dtype is None else torch.empty_like(residual, dtype=branch_dtype)
    shares = residual.new_empty((chunks, width), dtype=torch.float32)
    launch(
        _rms_norm_bwd_kernel,
        (chunks,),
        residual.device,
        residual_ptr=residual,
        weight_ptr=weight,
        seed_ptr=seed,
        dresidual_ptr=dresidual,
        dout_ptr=dout,
        dx_ptr=dx,
        dbranch_ptr=dbranch,
        dweight_ptr=shares,
        rows=rows,
        chunk_rows=chunk_rows,
        rate=rate,
        gain=_gain(rate),
        eps=eps,
        WIDTH=width,
        BLOCK_D=block,
        **config,
    )
    dweight = shares.sum(0).to(weight.dtype)
    return [dx, dweight] if dbranch is None else [dx, dweight, dbranch]
