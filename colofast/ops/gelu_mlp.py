"""Linear, tanh GELU, linear. cuBLAS does the products; what is fused is the work between them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops import native
from colofast.ops.backend import HAS_TRITON, check_alike, choose, compute_dtype, triton_obstacle
from colofast.ops.linear import linear

if HAS_TRITON:
    from colofast.kernels.gelu_mlp import gelu_bwd


def gelu_of_fresh(hidden: Tensor, approximate: str) -> Tensor:
    """The GELU of a tensor that no one else holds. On a CPU fresh memory costs more than the arithmetic."""
    is_needed = hidden.requires_grad or native.transform_obstacle()
    return (F.gelu if is_needed else torch.ops.aten.gelu_)(hidden, approximate=approximate)


def gelu_mlp_ref(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return linear(gelu_of_fresh(linear(x, w1, b1), "tanh"), w2, b2)


@torch.library.custom_op("colofast::gelu_linear", mutates_args=())
def _gelu_linear(hidden: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    # `hidden` already holds b1. It is an input so that its gradient can come from the kernel that has dhidden on chip.
    return F.linear(F.gelu(hidden, approximate="tanh"), w2, b2)


@_gelu_linear.register_fake
def _(hidden: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return hidden.new_empty((hidden.shape[0], w2.shape[0]))


@torch.library.custom_op("colofast::gelu_linear_backward", mutates_args=())
def _backward(dout: Tensor, hidden: Tensor, w2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dhidden = (dout @ w2).to(hidden.dtype)  # a backward pass under autocast would otherwise change the dtype
    activation, db1 = gelu_bwd(hidden.contiguous(), dhidden)
    return dhidden, db1, activation


@_backward.register_fake
def _(dout: Tensor, hidden: Tensor, w2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(hidden.shape[1]), hidden.new_empty(hidden.shape)


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    dout = dout.contiguous()
    dhidden, db1, activation = _backward(dout, *ctx.saved_tensors)
    _, _, needs_w2, needs_b2 = ctx.needs_input_grad
    return dhidden, db1, dout.T @ activation if needs_w2 else None, dout.sum(0) if needs_b2 else None


_gelu_linear.register_autograd(
    _gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], inputs[2])
)


def gelu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """`linear(gelu(linear(x, w1, b1)), w2, b2)` with the tanh GELU; x is (..., in), w1 (hidden, in), w2 (out, hidden).

    Without gradients the bias and GELU run in cuBLAS's epilogue. With them the GELU's output is not kept, and the
    backward kernel makes it again.
    """
    fits = w1.ndim == w2.ndim == 2 and x.shape[-1:] == w1.shape[1:] and b2.shape == w2.shape[:1]
    if not (fits and b1.shape == w1.shape[:1] == w2.shape[1:]):
        found = ", ".join(str(tuple(tensor.shape)) for tensor in (x, w1, b1, w2, b2))
        raise ValueError(f"gelu_mlp takes (..., in), (hidden, in), (hidden,), (out, hidden), (out,), and got {found}")
    x, w1, b1, w2, b2 = (tensor.to(compute_dtype(tensor)) for tensor in (x, w1, b1, w2, b2))
    for attribute in "dtype", "device":
        check_alike(attribute, x=x, w1=w1, b1=b1, w2=w2, b2=b2)
    if choose("gelu_mlp", {"triton": triton_obstacle(x)}, "triton" if x.is_cuda else "torch") == "torch":
        return gelu_mlp_ref(x, w1, b1, w2, b2)

    rows = x.reshape(-1, x.shape[-1])
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, w1, b1, w2, b2))
    if x.is_cuda and not training:  # on a CPU this epilogue is the erf GELU
        out = F.linear(torch._addmm_activation(b1, rows, w1.T, use_gelu=True), w2, b2)
    else:
        out = _gelu_linear(F.linear(rows, w1, b1.detach()), b1, w2, b2)
    return out.view(*x.shape[:-1], w2.shape[0])
