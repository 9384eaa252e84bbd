"""The middle of an MLP's backward pass: the GELU again, its gradient, and the bias gradient, in one pass."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import cdiv, launch
from colofast.kernels.tables import tuned

# With u = LINEAR x + CUBIC x³, the tanh GELU is x sigmoid(u).
LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def gelu_gate(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(x * (LINEAR + CUBIC * x * x))


@triton.jit
def _gelu_bwd_kernel(
    hidden_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    activation_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    chunks: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    band = (tl.program_id(0) // chunks).to(tl.int64)
    col = tl.program_id(0) % chunks * BLOCK_C + tl.arange(0, BLOCK_C)
    dbias = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    for step in range(STEPS):
        row = (band * STEPS + step) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
        offsets, live = row * WIDTH + col[None, :], (row < rows) & (col[None, :] < WIDTH)
        x = tl.load(hidden_ptr + offsets, live, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + offsets, live, 0.0).to(tl.float32)
        gate = gelu_gate(x)
        activation = x * gate
        grad *= gate + activation * (1.0 - gate) * (LINEAR + 3 * CUBIC * x * x)
        tl.store(activation_ptr + offsets, activation, live)
        tl.store(grad_ptr + offsets, grad, live)
        dbias += grad
    tl.store(dbias_ptr + band * WIDTH + col, tl.sum(dbias, 0), col < WIDTH)


def gelu_bwd(hidden: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Turns `grad` from the gradient of GELU(hidden) into that of `hidden`, in place. Both are contiguous matrices.

    Returns GELU(hidden) and the column sums of the new `grad`.
    """
    rows, width = hidden.shape
    config = tuned("gelu_bwd", "any", {"BLOCK_R": 8, "BLOCK_C": 256, "STEPS": 8, "num_warps": 4}, hidden.device)
    bands = cdiv(rows, config["BLOCK_R"] * config["STEPS"])
    activation = torch.empty_like(hidden)
    dbias = hidden.new_empty((bands, width), dtype=torch.float32)
    grid = (bands * cdiv(width, config["BLOCK_C"]),)
    launch(
        _gelu_bwd_kernel,
        grid,
        hidden.device,
        hidden_ptr=hidden,
        grad_ptr=grad,
        activation_ptr=activation,
        dbias_ptr=dbias,
        rows=rows,
        WIDTH=width,
        **config,
    )
    return activation, dbias.sum(0).to(hidden.dtype)
