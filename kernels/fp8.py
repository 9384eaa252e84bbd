"""Rows to fp8 (e4m3), each with its own scale, for torch's scaled matrix product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.gelu_mlp import gelu_gate
from colofast.kernels.launch import launch, next_power_of_2
from colofast.kernels.tables import tuned

LARGEST = tl.constexpr(448.0)  # in e4m3
SMALLEST_PEAK = tl.constexpr(1e-12)  # a row of zeros must not divide by zero


@triton.jit
def store_fp8_row(values_ptr: tl.tensor, scale_ptr: tl.tensor, row: tl.tensor, inside: tl.tensor) -> None:
    """`row` is fp32, and zero where it is not `inside`."""
    peak = tl.maximum(tl.max(tl.abs(row), 0), SMALLEST_PEAK)
    tl.store(values_ptr, (row * (LARGEST / peak)).to(tl.float8e4nv), inside)
    tl.store(scale_ptr, peak / LARGEST)


@triton.jit
def _to_fp8_fwd_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    stride_x: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HAS_GELU: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK_D)
    inside = cols < WIDTH
    x = tl.load(x_ptr + row * stride_x + cols, inside, 0.0).to(tl.float32)
    if HAS_GELU:
        x *= gelu_gate(x)
    store_fp8_row(values_ptr + row * WIDTH + cols, scales_ptr + row, x, inside)


def to_fp8_fwd(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    """The values and the (rows, 1) scales of a matrix whose rows are contiguous, or of its GELU."""
    rows, width = x.shape
    values, scales = x.new_empty((rows, width), dtype=torch.float8_e4m3fn), x.new_empty((rows, 1), dtype=torch.float32)
    block = next_power_of_2(width)
    config = tuned("to_fp8_fwd", f"block={block}", {"num_warps": max(block // 1024, 1)}, x.device)
    launch(
        _to_fp8_fwd_kernel,
        (rows,),
        x.device,
        x_ptr=x,
        values_ptr=values,
        scales_ptr=scales,
        stride_x=x.stride(0),
        WIDTH=width,
        BLOCK_D=block,
        HAS_GELU=gelu,
        **config,
    )
    return values, scales
