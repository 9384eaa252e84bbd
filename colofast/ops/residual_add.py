"""The end of a residual block, where no norm follows that could do the adding."""

from typing import Any

import torch
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, add_to_fresh, check_alike
from colofast.ops.dispatch import Ways, on_triton, op
from colofast.ops.kernel_op import kernel_op

if HAS_TRITON:
    from colofast.kernels.residual_add import residual_add_fwd


def check_activations(x: Tensor, residual: Tensor | None, **per_channel: Tensor | None) -> None:
    """Raise unless `x` is (N, C, ...), `residual` is like it, and the other tensors are (C,)."""
    if x.ndim < 2 or x.shape[1] == 0 or not x.is_floating_point():
        raise ValueError(f"x must be floating point and shaped (N, C, ...), and got {x.dtype} {tuple(x.shape)}")
    check_alike("shape", x=x, residual=residual)
    check_alike("dtype", x=x, residual=residual)
    check_alike("device", x=x, residual=residual, **per_channel)
    for name, vector in per_channel.items():
        if vector is not None and (vector.shape != x.shape[1:2] or not vector.is_floating_point()):
            raise ValueError(
                f"{name} must be floating point and shaped ({x.shape[1]},) to suit x {tuple(x.shape)}, "
                f"and got {vector.dtype} {tuple(vector.shape)}"
            )


def residual_add_ref(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return add_to_fresh(x + residual, bias.view(-1, *[1] * (x.ndim - 2)))


@kernel_op("residual_add")
def _forward(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return residual_add_fwd(x.contiguous(), residual.contiguous(), bias.contiguous())


@_forward.register_fake
def _(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Autograd casts the sum to the bias's dtype, which under autocast is wider than the gradient's.
    return grad, grad, grad.sum(tuple(range(grad.ndim - 1)), dtype=torch.float32) if ctx.needs_input_grad[2] else None


_forward.register_autograd(_gradients)


def _fused(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return _forward(x.movedim(1, -1), residual.movedim(1, -1), bias).movedim(-1, 1)


@op("residual_add", "nC* nC* C")
def _apply(x: Tensor, residual: Tensor, bias: Tensor) -> Ways:
    check_activations(x, residual, bias=bias)
    return on_triton(residual_add_ref, _fused)


def residual_add(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    """`x + residual + bias` in one pass, in the dtype of `x`.

    Args:
        x: (N, C, ...), best channels-last.
        residual: Like `x`.
        bias: (C,).

    Example:
        >>> y = ops.residual_add(*torch.randn(2, 1, 8, 4, 4), torch.ones(8))
    """
    return _apply(x, residual, bias)
