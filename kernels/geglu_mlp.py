"""GEGLU, value * GELU(gate): as the epilogue of its matrix product, as a pass of its own, and backward.

`hidden` is contiguous (rows, 2 * width), values first. The GELU is the exact one.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import cdiv, launch
from colofast.kernels.row_bands import Bands, band, band_tile
from colofast.kernels.tables import tuned

SQRT_HALF = tl.constexpr(math.sqrt(0.5))
NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
# A product this shallow is bound by writing its result, and the epilogue writes half as much and rereads nothing.
# Deeper ones are bound by arithmetic, which is cuBLAS's to do. `colofast tune --op geglu_mlp` tries both.
FUSED_DEPTH = 640


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * SQRT_HALF)


@triton.jit
def _geglu_linear_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Neighbouring programs share their rows of x, and the whole weight stays in L2.
    chunks: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    first, first_col = (tl.program_id(0) // chunks).to(tl.int64) * BLOCK_M, tl.program_id(0) % chunks * BLOCK_N
    row, count = tl.arange(0, BLOCK_M)[:, None], tl.minimum(rows - first, BLOCK_M).to(tl.int32)
    # Each value's column is followed by its gate's: one wide product, which leaves every pair in one thread.
    lanes = tl.arange(0, 2 * BLOCK_N)
    paired = tl.minimum(first_col + lanes // 2, WIDTH - 1) + lanes % 2 * WIDTH
    k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + first * DEPTH + (tl.minimum(row, count - 1) * DEPTH + k[None, :])
    weight_ptrs = weight_ptr + (paired[None, :] * DEPTH + k[:, None])

    hidden = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        if DEPTH % BLOCK_K == 0:
            x, weight = tl.load(x_ptrs + start), tl.load(weight_ptrs + start)
        else:
            x = tl.load(x_ptrs + start, start + k[None, :] < DEPTH, 0.0)
            weight = tl.load(weight_ptrs + start, start + k[:, None] < DEPTH, 0.0)
        hidden = tl.dot(x, weight, hidden)
    hidden += tl.load(bias_ptr + paired).to(tl.float32)[None, :]
    value, gate = tl.split(tl.reshape(hidden, (BLOCK_M, BLOCK_N, 2)))
    cols = first_col + tl.arange(0, BLOCK_N)[None, :]
    out = value * gate * _normal_cdf(gate)
    tl.store(out_ptr + first * WIDTH + (row * WIDTH + cols), out, (row < count) & (cols < WIDTH))


@triton.jit
def _halves(
    hidden_ptr: tl.tensor, row: tl.tensor, cols: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    ptrs = hidden_ptr + row * 2 * WIDTH + cols[None, :]
    return tl.load(ptrs, live, 0.0).to(tl.float32), tl.load(ptrs + WIDTH, live, 0.0).to(tl.float32)


@triton.jit
def _geglu_fwd_kernel(
    hidden_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    _, _, first, count, cols = band(rows, WIDTH, BLOCK_R, BLOCK_C, STEPS)
    for step in range(STEPS):
        row, live = band_tile(step, first, count, cols, WIDTH, BLOCK_R)
        value, gate = _halves(hidden_ptr, row, cols, live, WIDTH)
        tl.store(out_ptr + row * WIDTH + cols[None, :], value * gate * _normal_cdf(gate), live)


@triton.jit
def _geglu_bwd_kernel(
    hidden_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    dhidden_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    _, index, first, count, cols = band(rows, WIDTH, BLOCK_R, BLOCK_C, STEPS)
    dvalues = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    dgates = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for step in range(STEPS):
        row, live = band_tile(step, first, count, cols, WIDTH, BLOCK_R)
        value, gate = _halves(hidden_ptr, row, cols, live, WIDTH)
        grad_ptrs = grad_ptr + row * WIDTH + cols[None, :]
        grad = tl.load(grad_ptrs, live, 0.0).to(tl.float32)
        cdf = _normal_cdf(gate)
        dvalue = grad * gate * cdf
        dgate = grad * value * (cdf + gate * NORMAL_PEAK * tl.exp(-0.5 * gate * gate))
        dhidden_ptrs = dhidden_ptr + row * 2 * WIDTH + cols[None, :]
        tl.store(dhidden_ptrs, dvalue, live)
        tl.store(dhidden_ptrs + WIDTH, dgate, live)
        if dbias_ptr is not None:
            tl.store(grad_ptrs, value * gate * cdf, live)
            dvalues += dvalue
            dgates += dgate
    if dbias_ptr is not None:
        tl.store(dbias_ptr + index * 2 * WIDTH + cols, tl.sum(dvalues, 0), cols < WIDTH)
        tl.store(dbias_ptr + index * 2 * WIDTH + WIDTH + cols, tl.sum(dgates, 0), cols < WIDTH)


def geglu_fwd(hidden: Tensor) -> Tensor:
    out = hidden.new_empty((hidden.shape[0], hidden.shape[1] // 2))
    bands = Bands("geglu_fwd", out, steps=1)
    launch(_geglu_fwd_kernel, bands.grid, out.device, hidden_ptr=hidden, out_ptr=out, rows=out.shape[0], **bands.meta)
    return out


def geglu_linear_fwd(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """GEGLU of `x @ weight.T + bias`, for contiguous (rows, depth), (2 * width, depth) and (2 * width,)."""
    (rows, depth), width = x.shape, weight.shape[0] // 2
    default = {"fused": int(depth <= FUSED_DEPTH), "BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 64}
    config = tuned("geglu_linear", f"depth={depth}", default | {"num_warps": 8, "num_stages": 3}, x.device)
    if not config.pop("fused") or x.dtype == torch.float32 or weight.numel() >= 2**31:
        return geglu_fwd(torch.addmm(bias, x, weight.T))
    out = x.new_empty((rows, width))
    grid = (cdiv(rows, config["BLOCK_M"]) * cdiv(width, config["BLOCK_N"]),)
    launch(
        _geglu_linear_kernel,
        grid,
        x.device,
        x_ptr=x,
        weight_ptr=weight,
        bias_ptr=bias,
        out_ptr=out,
        rows=rows,
        DEPTH=depth,
        WIDTH=width,
        **config,
    )
    return out


def geglu_bwd(hidden: Tensor, grad: Tensor, trains: bool) -> list[Tensor]:
    """[dhidden], from the contiguous gradient of GEGLU(hidden).

    If the weights train, dhidden's column sums follow, and then `grad` itself, overwritten with GEGLU(hidden).
    """
    dhidden, bands = torch.empty_like(hidden), Bands("geglu_bwd", grad, steps=8)
    dbias = hidden.new_empty((bands.count, hidden.shape[1]), dtype=torch.float32) if trains else None
    launch(
        _geglu_bwd_kernel,
        bands.grid,
        hidden.device,
        hidden_ptr=hidden,
        grad_ptr=grad,
        dhidden_ptr=dhidden,
        dbias_ptr=dbias,
        rows=grad.shape[0],
        **bands.meta,
    )
    return [dhidden] if dbias is None else [dhidden, dbias.sum(0).to(hidden.dtype), grad]
