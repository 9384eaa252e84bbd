"""Gate, residual add, LayerNorm and modulation in one pass over the rows.

Activations are contiguous (groups, rows, width). `shift`, `scale` and `gate` are (groups, width) with any row stride.
`code` is a contiguous table whose rows are added in turn, each to `code_repeat` rows of x, over and over.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.fp8 import store_fp8_row
from colofast.kernels.launch import ALL_REGISTERS, cdiv, describe, first_stride, launch, next_power_of_2
from colofast.kernels.tables import tuned


@triton.jit
def _normalise(x: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    # Centre before squaring, and keep padded lanes out of the variance.
    centred = tl.where(inside, x - tl.sum(x, 0) / WIDTH, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 0) / WIDTH + eps)
    return centred * rstd, rstd


@triton.jit
def _modulated_norm_fwd_kernel(
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    code_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    fp8_scales_ptr: tl.tensor,
    stride_gate: tl.tensor,
    stride_shift: tl.tensor,
    stride_scale: tl.tensor,
    rows: tl.tensor,
    code_repeat: tl.tensor,
    code_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    group = (tl.program_id(0) // rows).to(tl.int64)
    cols = tl.arange(0, BLOCK_D)
    inside = cols < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + cols

    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    scale = tl.load(scale_ptr + group * stride_scale + cols, inside, 0.0)
    shift = tl.load(shift_ptr + group * stride_shift + cols, inside, 0.0)
    if code_ptr is not None:
        code_row = (tl.program_id(0) // code_repeat % code_rows).to(tl.int64)
        x += tl.load(code_ptr + code_row * WIDTH + cols, inside, 0.0).to(tl.float32)
    if branch_ptr is not None:
        branch = tl.load(branch_ptr + offsets, inside, 0.0).to(tl.float32)
        x += tl.load(gate_ptr + group * stride_gate + cols, inside, 0.0).to(tl.float32) * branch
    if residual_ptr is not None:
        # Normalise the rounded sum: that is what the backward pass reads.
        residual = x.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + offsets, residual, inside)
        x = residual.to(tl.float32)
    normed, _ = _normalise(x, inside, eps, WIDTH)
    out = normed * (1.0 + scale.to(tl.float32)) + shift.to(tl.float32)
    if fp8_scales_ptr is not None:
        store_fp8_row(out_ptr + offsets, fp8_scales_ptr + tl.program_id(0), out, inside)
    else:
        tl.store(out_ptr + offsets, out, inside)


@triton.jit
def _modulated_norm_bwd_kernel(
    residual_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    dresidual_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dbranch_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    stride_gate: tl.tensor,
    stride_scale: tl.tensor,
    rows: tl.tensor,
    chunk_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # A program walks one chunk of one group's rows, and leaves its column sums in sums[:, program].
    program = tl.program_id(0).to(tl.int64)
    chunks = tl.cdiv(rows, chunk_rows)
    group = program // chunks
    first = (tl.program_id(0) % chunks) * chunk_rows
    cols = tl.arange(0, BLOCK_D)
    inside = cols < WIDTH

    scale = 1.0 + tl.load(scale_ptr + group * stride_scale + cols, inside, 0.0).to(tl.float32)
    if branch_ptr is not None:
        gate = tl.load(gate_ptr + group * stride_gate + cols, inside, 0.0).to(tl.float32)
    dshift = tl.zeros([BLOCK_D], tl.float32)
    dscale = tl.zeros([BLOCK_D], tl.float32)
    dgate = tl.zeros([BLOCK_D], tl.float32)
    for row in tl.range(first, tl.minimum(first + chunk_rows, rows), num_stages=STAGES):
        offsets = (group * rows + row) * WIDTH + cols
        x = tl.load(residual_ptr + offsets, inside, 0.0).to(tl.float32)
        dout = tl.load(dout_ptr + offsets, inside, 0.0).to(tl.float32)
        if branch_ptr is not None:
            branch = tl.load(branch_ptr + offsets, inside, 0.0).to(tl.float32)
            dresidual = tl.load(dresidual_ptr + offsets, inside, 0.0).to(tl.float32)
        normed, rstd = _normalise(x, inside, eps, WIDTH)
        dshift += dout
        dscale += dout * normed
        dnormed = dout * scale
        dx = (dnormed - (tl.sum(dnormed, 0) + normed * tl.sum(dnormed * normed, 0)) / WIDTH) * rstd
        if branch_ptr is not None:
            dx += dresidual
            dgate += dx * branch
            tl.store(dbranch_ptr + offsets, dx * gate, inside)
        tl.store(dx_ptr + offsets, dx, inside)

    plane = tl.num_programs(0).to(tl.int64) * WIDTH
    sums_ptr += program * WIDTH + cols
    tl.store(sums_ptr, dshift, inside)
    tl.store(sums_ptr + plane, dscale, inside)
    if branch_ptr is not None:
        tl.store(sums_ptr + 2 * plane, dgate, inside)


def modulated_norm_fwd(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    code: Tensor | None = None,
    code_repeat: int = 1,
) -> list[Tensor]:
    """[modulated output in `dtype`], then its rows' scales if that is fp8, then the residual if anything was added."""
    groups, rows, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    fp8_scales = x.new_empty((groups, rows, 1), dtype=torch.float32) if dtype == torch.float8_e4m3fn else None
    residual = None if branch is None and code is None else torch.empty_like(x)
    block = next_power_of_2(width)
    config = tuned("modulated_norm_fwd", f"block={block}", {"num_warps": min(max(block // 512, 1), 16)}, x.device)
    launch(
        _modulated_norm_fwd_kernel,
        (groups * rows,),
        x.device,
        x_ptr=x,
        branch_ptr=branch,
        gate_ptr=gate,
        shift_ptr=shift,
        scale_ptr=scale,
        code_ptr=code,
        residual_ptr=residual,
        out_ptr=out,
        fp8_scales_ptr=fp8_scales,
        stride_gate=first_stride(gate),
        stride_shift=shift.stride(0),
        stride_scale=scale.stride(0),
        rows=rows,
        code_repeat=code_repeat,
        code_rows=1 if code is None else code.shape[0],
        eps=eps,
        WIDTH=width,
        BLOCK_D=block,
        **config,
    )
    return [result for result in (out, fp8_scales, residual) if result is not None]


def modulated_norm_bwd(
    dout: Tensor,
    dresidual: Tensor | None,
    residual: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
) -> list[Tensor]:
    """[dx, (dshift, dscale[, dgate]) stacked in fp32], followed by dbranch when there is a branch."""
    groups, rows, width = residual.shape
    block = next_power_of_2(width)
    default = {"num_warps": min(max(block // 256, 1), 16), "STAGES": 1, "programs_per_sm": 4}
    if branch is None and block <= 1024:
        default |= ALL_REGISTERS
    config = tuned("modulated_norm_bwd", f"block={block}", default, residual.device)
    programs = config.pop("programs_per_sm") * describe(residual.device).multiprocessors
    chunk_rows = max(cdiv(rows, max(programs // max(groups, 1), 1)), 4)
    chunks = cdiv(rows, chunk_rows)

    dx = torch.empty_like(residual)
    dbranch = None if branch is None else torch.empty_like(branch)
    sums = residual.new_empty((2 if branch is None else 3, groups, chunks, width), dtype=torch.float32)
    launch(
        _modulated_norm_bwd_kernel,
        (groups * chunks,),
        residual.device,
        residual_ptr=residual,
        branch_ptr=branch,
        gate_ptr=gate,
        scale_ptr=scale,
        dresidual_ptr=dresidual,
        dout_ptr=dout,
        dx_ptr=dx,
        dbranch_ptr=dbranch,
        sums_ptr=sums,
        stride_gate=first_stride(gate),
        stride_scale=scale.stride(0),
        rows=rows,
        chunk_rows=chunk_rows,
        eps=eps,
        WIDTH=width,
        BLOCK_D=block,
        **config,
    )
    return [dx, sums.sum(2)] if dbranch is None else [dx, sums.sum(2), dbranch]
