"""SiLU(gate) * up and its gradient. `hidden` is contiguous (rows, 2 × width): a row's gates, then its ups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import cdiv, launch
from colofast.kernels.tables import tuned


@triton.jit
def _swiglu_kernel(
    hidden_ptr: tl.tensor, activation_ptr: tl.tensor, dhidden_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    # Given dhidden, `activation` holds its own gradient on entry.
    chunks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // chunks).to(tl.int64)
    cols = tl.program_id(0) % chunks * BLOCK + tl.arange(0, BLOCK)
    inside, gates, activations = cols < WIDTH, row * 2 * WIDTH + cols, row * WIDTH + cols
    gate = tl.load(hidden_ptr + gates, inside, 0.0).to(tl.float32)
    up = tl.load(hidden_ptr + gates + WIDTH, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    if dhidden_ptr is not None:
        grad = tl.load(activation_ptr + activations, inside, 0.0).to(tl.float32)
        tl.store(dhidden_ptr + gates, grad * up * (sigmoid + silu * (1.0 - sigmoid)), inside)
        tl.store(dhidden_ptr + gates + WIDTH, grad * silu, inside)
    tl.store(activation_ptr + activations, silu * up, inside)


def _run(name: str, hidden: Tensor, activation: Tensor, dhidden: Tensor | None) -> None:
    rows, width = activation.shape
    config = tuned(name, "any", {"BLOCK": 1024, "num_warps": 4}, hidden.device)
    grid = (rows * cdiv(width, config["BLOCK"]),)
    launch(
        _swiglu_kernel,
        grid,
        hidden.device,
        hidden_ptr=hidden,
        activation_ptr=activation,
        dhidden_ptr=dhidden,
        WIDTH=width,
        **config,
    )


def swiglu_fwd(hidden: Tensor) -> Tensor:
    activation = hidden.new_empty((hidden.shape[0], hidden.shape[1] // 2))
    _run("swiglu_fwd", hidden, activation, None)
    return activation


def swiglu_bwd(hidden: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `hidden`. `grad`, that of the activation, is turned into the activation itself in place."""
    dhidden = torch.empty_like(hidden)
    _run("swiglu_bwd", hidden, grad, dhidden)
    return dhidden
