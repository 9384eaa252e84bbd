"""Linear, tanh GELU, linear. cuBLAS does the products; what is fused is the work between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, check_mlp, in_compute_dtype, is_training, may_overwrite
from colofast.ops.dispatch import Ways, on_triton, op
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients
from colofast.ops.linear import linear

if HAS_TRITON:
    from colofast.kernels.gelu_mlp import gelu_bwd


def gelu_of_fresh(hidden: Tensor, approximate: str) -> Tensor:
    """The GELU of a tensor that no one else holds. On a CPU fresh memory costs more than the arithmetic."""
    return (torch.ops.aten.gelu_ if may_overwrite(hidden) else F.gelu)(hidden, approximate=approximate)


def gelu_mlp_ref(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return linear(gelu_of_fresh(linear(x, w1, b1), "tanh"), w2, b2)


@kernel_op("gelu_linear")
def _gelu_linear(hidden: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    # `hidden` already holds b1. It is an input so that its gradient can come from the kernel that has dhidden on chip.
    return F.linear(F.gelu(hidden, approximate="tanh"), w2, b2)


@_gelu_linear.register_fake
def _(hidden: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return hidden.new_empty((hidden.shape[0], w2.shape[0]))


@kernel_op("gelu_linear_backward")
def _backward(dout: Tensor, hidden: Tensor, w2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dhidden = (dout @ w2).to(hidden.dtype)  # a backward pass under autocast would otherwise change the dtype
    activation, db1 = gelu_bwd(hidden.contiguous(), dhidden)
    return dhidden, db1, activation


@_backward.register_fake
def _(dout: Tensor, hidden: Tensor, w2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(hidden.shape[1]), hidden.new_empty(hidden.shape)


def save_all_but_b2(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def gradients_in_steps(activation: Callable[[Tensor], Tensor], ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    """Those of `linear(activation(hidden), w2, b2)` in plain PyTorch, where `hidden` holds a detached b1."""

    def reference(hidden: Tensor, b1: Tensor, w2: Tensor) -> Tensor:
        return F.linear(activation(hidden + (b1 - b1.detach())), w2)

    return *reference_gradients(reference, ctx.saved_tensors, [dout]), dout.sum(0)


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    if needs_reference([dout]):
        return gradients_in_steps(partial(F.gelu, approximate="tanh"), ctx, dout)
    hidden, _, w2 = ctx.saved_tensors
    dout = dout.contiguous()
    dhidden, db1, activation = _backward(dout, hidden, w2)
    _, _, needs_w2, needs_b2 = ctx.needs_input_grad
    return dhidden, db1, dout.T @ activation if needs_w2 else None, dout.sum(0) if needs_b2 else None


_gelu_linear.register_autograd(_gradients, setup_context=save_all_but_b2)


def _fused(*tensors: Tensor) -> Tensor:
    x, w1, b1, w2, b2 = in_compute_dtype(*tensors)
    out = _gelu_linear(F.linear(x.reshape(-1, x.shape[-1]), w1, b1.detach()), b1, w2, b2)
    return out.view(*x.shape[:-1], w2.shape[0])


def _in_epilogue(*tensors: Tensor) -> Tensor:
    x, w1, b1, w2, b2 = in_compute_dtype(*tensors)
    hidden = torch._addmm_activation(b1, x.reshape(-1, x.shape[-1]), w1.T, use_gelu=True)
    return F.linear(hidden, w2, b2).view(*x.shape[:-1], w2.shape[0])


@op("gelu_mlp", "+I HI H OH O")
def _apply(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Ways:
    fits = w1.ndim == w2.ndim == 2 and x.shape[-1:] == w1.shape[1:] and b2.shape == w2.shape[:1]
    fits = fits and b1.shape == w1.shape[:1] == w2.shape[1:]
    layout = "(..., in), (hidden, in), (hidden,), (out, hidden), (out,)"
    check_mlp("gelu_mlp", layout, fits, x=x, w1=w1, b1=b1, w2=w2, b2=b2)
    # Without gradients the epilogue is all that is fused, so it is the op's route. On a CPU it is erf's GELU.
    return on_triton(gelu_mlp_ref, _in_epilogue if x.is_cuda and not is_training(x, w1, b1, w2, b2) else _fused)


def gelu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """`linear(gelu(linear(x, w1, b1)), w2, b2)` with the tanh GELU.

    Without gradients the bias and GELU run in cuBLAS's epilogue. With them the GELU's output is not kept, and the
    backward kernel makes it again.

    Args:
        x: (..., in).
        w1: (hidden, in).
        b1: (hidden,).
        w2: (out, hidden).
        b2: (out,).

    Example:
        >>> first, second = torch.nn.Linear(16, 32), torch.nn.Linear(32, 16)
        >>> y = ops.gelu_mlp(torch.randn(4, 16), first.weight, first.bias, second.weight, second.bias)
    """
    return _apply(x, w1, b1, w2, b2)
