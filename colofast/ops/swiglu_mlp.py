"""Llama's feed-forward branch. cuBLAS does the products; what is fused is the work between them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, check_mlp, in_compute_dtype
from colofast.ops.dispatch import Ways, on_triton, op
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients
from colofast.ops.linear import linear

if HAS_TRITON:
    from colofast.kernels.swiglu_mlp import swiglu_bwd, swiglu_fwd


def swiglu_mlp_ref(x: Tensor, w1: Tensor, w3: Tensor, w2: Tensor) -> Tensor:
    return linear(F.silu(linear(x, w1)) * linear(x, w3), w2)


@kernel_op("swiglu_linear")
def _swiglu_linear(hidden: Tensor, w2: Tensor) -> Tensor:
    return F.linear(swiglu_fwd(hidden.contiguous()), w2)


@_swiglu_linear.register_fake
def _(hidden: Tensor, w2: Tensor) -> Tensor:
    return hidden.new_empty((hidden.shape[0], w2.shape[0]))


@kernel_op("swiglu_linear_backward")
def _backward(dout: Tensor, hidden: Tensor, w2: Tensor) -> tuple[Tensor, Tensor]:
    grad = (dout @ w2).to(hidden.dtype)  # a backward pass under autocast would otherwise change the dtype
    return swiglu_bwd(hidden.contiguous(), grad), grad


@_backward.register_fake
def _(dout: Tensor, hidden: Tensor, w2: Tensor) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), hidden.new_empty((hidden.shape[0], w2.shape[1]))


def _in_steps(hidden: Tensor, w2: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, 1)
    return F.linear(F.silu(gate) * value, w2)


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    if needs_reference([dout]):
        return tuple(reference_gradients(_in_steps, ctx.saved_tensors, [dout]))
    dout = dout.contiguous()
    dhidden, activation = _backward(dout, *ctx.saved_tensors)
    return dhidden, dout.T @ activation if ctx.needs_input_grad[1] else None


_swiglu_linear.register_autograd(_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


def _fused(*tensors: Tensor) -> Tensor:
    x, w1, w3, w2 = in_compute_dtype(*tensors)
    out = _swiglu_linear(F.linear(x.reshape(-1, x.shape[-1]), torch.cat([w1, w3])), w2)
    return out.view(*x.shape[:-1], w2.shape[0])


@op("swiglu_mlp", "+I OI")
def _apply(x: Tensor, w1: Tensor, w3: Tensor, w2: Tensor) -> Ways:
    fits = w1.ndim == w2.ndim == 2 and w1.shape == w3.shape == (w2.shape[1], *x.shape[-1:])
    check_mlp("swiglu_mlp", "(..., in), (hidden, in), (hidden, in), (out, hidden)", fits, x=x, w1=w1, w3=w3, w2=w2)
    return on_triton(swiglu_mlp_ref, _fused)


def swiglu_mlp(x: Tensor, w1: Tensor, w3: Tensor, w2: Tensor) -> Tensor:
    """`w2(SiLU(w1 x) * w3 x)`.

    The first two products are one. Only their result is kept, and the backward kernel makes the activation again.

    Args:
        x: (..., in).
        w1: (hidden, in).
        w3: (hidden, in).
        w2: (out, hidden).

    Example:
        >>> y = ops.swiglu_mlp(torch.randn(4, 16), *torch.randn(2, 32, 16), torch.randn(16, 32))
    """
    return _apply(x, w1, w3, w2)
