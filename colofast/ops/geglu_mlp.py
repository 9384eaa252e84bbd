"""Linear, GEGLU, linear: the feed-forward branch of diffusers' transformer blocks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops import native
from colofast.ops.backend import HAS_TRITON, check_mlp, in_compute_dtype, is_training
from colofast.ops.dispatch import Ways, on_triton, op
from colofast.ops.gelu_mlp import gelu_of_fresh, gradients_in_steps, save_all_but_b2
from colofast.ops.kernel_op import kernel_op, needs_reference
from colofast.ops.linear import linear

if HAS_TRITON:
    from colofast.kernels.geglu_mlp import geglu_bwd, geglu_fwd, geglu_linear_fwd

BLOCK_VALUES = 3 * 2**20  # of a CPU's hidden activations. Larger ones are fresh memory, which is slow to touch


def geglu_mlp_ref(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    # Two products, since a CPU's elementwise kernels are slower on the strided halves of one.
    value, gate = (linear(x, weight, bias) for weight, bias in zip(w1.chunk(2), b1.chunk(2), strict=True))
    gate = gelu_of_fresh(gate, "none")
    return linear(value * gate if torch.is_grad_enabled() else value.mul_(gate), w2, b2)


def _in_blocks(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    blocks = rows.chunk(-(-len(rows) * w2.shape[1] // BLOCK_VALUES))
    return torch.cat([geglu_mlp_ref(block, w1, b1, w2, b2) for block in blocks]).view(*x.shape[:-1], len(w2))


@kernel_op("linear_geglu")
def _linear_geglu(x: Tensor, w1: Tensor, b1: Tensor) -> Tensor:
    return geglu_linear_fwd(x.contiguous(), w1.contiguous(), b1.contiguous())


@_linear_geglu.register_fake
def _(x: Tensor, w1: Tensor, b1: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], w1.shape[0] // 2))


@kernel_op("geglu_linear")
def _geglu_linear(hidden: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    # `hidden` already holds b1. It is an input so that its gradient can come from the kernel that has dhidden on chip.
    return F.linear(geglu_fwd(hidden.contiguous()), w2, b2)


@_geglu_linear.register_fake
def _(hidden: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return hidden.new_empty((hidden.shape[0], w2.shape[0]))


@kernel_op("geglu_linear_backward")
def _backward(dout: Tensor, hidden: Tensor, w2: Tensor, trains: bool) -> list[Tensor]:
    grad = (dout @ w2).to(hidden.dtype)  # a backward pass under autocast would otherwise change the dtype
    return geglu_bwd(hidden.contiguous(), grad, trains)


@_backward.register_fake
def _(dout: Tensor, hidden: Tensor, w2: Tensor, trains: bool) -> list[Tensor]:
    shapes = [hidden.shape, hidden.shape[1:], (hidden.shape[0], w2.shape[1])]
    return [hidden.new_empty(shape) for shape in shapes[: 3 if trains else 1]]


def _geglu(hidden: Tensor) -> Tensor:
    value, gate = hidden.chunk(2, 1)
    return value * F.gelu(gate)


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    if needs_reference([dout]):
        return gradients_in_steps(_geglu, ctx, dout)
    hidden, _, w2 = ctx.saved_tensors
    dout = dout.contiguous()
    _, needs_b1, needs_w2, needs_b2 = ctx.needs_input_grad
    dhidden, *rest = _backward(dout, hidden, w2, needs_b1 or needs_w2)
    db1, dw2 = rest[0] if needs_b1 else None, dout.T @ rest[1] if needs_w2 else None
    return dhidden, db1, dw2, dout.sum(0) if needs_b2 else None


_geglu_linear.register_autograd(_gradients, setup_context=save_all_but_b2)


def _fused(*tensors: Tensor) -> Tensor:
    x, w1, b1, w2, b2 = in_compute_dtype(*tensors)
    rows = x.reshape(-1, x.shape[-1])
    if is_training(*tensors):
        out = _geglu_linear(F.linear(rows, w1, b1.detach()), b1, w2, b2)
    else:
        out = F.linear(_linear_geglu(rows, w1, b1), w2, b2)
    return out.view(*x.shape[:-1], w2.shape[0])


@op("geglu_mlp", "+I HI H OH O")
def _apply(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Ways:
    fits = w1.ndim == w2.ndim == 2 and x.shape[-1:] == w1.shape[1:] and b2.shape == w2.shape[:1]
    fits = fits and b1.shape == w1.shape[:1] == (2 * w2.shape[1],) and w1.numel() > 0
    layout = "(..., in), (2 * hidden, in), (2 * hidden,), (out, hidden), (out,)"
    check_mlp("geglu_mlp", layout, fits, x=x, w1=w1, b1=b1, w2=w2, b2=b2)
    in_blocks = native.is_preferred(x) and not torch.is_grad_enabled()
    in_blocks = in_blocks and x.numel() * w2.shape[1] > BLOCK_VALUES * x.shape[-1]
    return on_triton(_in_blocks if in_blocks else geglu_mlp_ref, _fused)


def geglu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """`linear(value * gelu(gate), w2, b2)` with the exact GELU; value and gate are the halves of `linear(x, w1, b1)`.

    Without gradients a narrow layer never writes its halves to memory. With them only the halves are kept, and the
    backward pass makes the rest again.

    Args:
        x: (..., in).
        w1: (2 * hidden, in).
        b1: (2 * hidden,).
        w2: (out, hidden).
        b2: (out,).

    Example:
        >>> first, second = torch.nn.Linear(16, 64), torch.nn.Linear(32, 16)
        >>> y = ops.geglu_mlp(torch.randn(4, 16), first.weight, first.bias, second.weight, second.bias)
    """
    return _apply(x, w1, b1, w2, b2)
