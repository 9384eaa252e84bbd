"""x + residual + bias over contiguous (..., C), in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import cdiv, launch


@triton.jit
def _residual_add_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = first + tl.arange(0, BLOCK)
    inside = offsets < size
    x = tl.load(x_ptr + offsets, inside).to(tl.float32) + tl.load(residual_ptr + offsets, inside).to(tl.float32)
    tl.store(out_ptr + offsets, x + tl.load(bias_ptr + offsets % C).to(tl.float32), inside)


def residual_add_fwd(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    out, block = torch.empty_like(x), 2048
    grid = (cdiv(x.numel(), block),)
    launch(
        _residual_add_kernel,
        grid,
        x.device,
        x_ptr=x,
        residual_ptr=residual,
        bias_ptr=bias,
        out_ptr=out,
        size=x.numel(),
        C=x.shape[-1],
        BLOCK=block,
    )
    return out
