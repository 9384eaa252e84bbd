"""The end of a residual block, where no norm follows that could do the adding."""

from typing import Any

import torch
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, check_alike, choose, triton_obstacle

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
    return (x + residual).add_(bias.view(-1, *[1] * (x.ndim - 2)))


@torch.library.custom_op("colofast::residual_add", mutates_args=())
def _forward(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return residual_add_fwd(x.contiguous(), residual.contiguous(), bias.contiguous())


@_forward.register_fake
def _(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Autograd casts the sum to the bias's dtype, which under autocast is wider than the gradient's.
    return grad, grad, grad.sum(tuple(range(grad.ndim - 1)), dtype=torch.float32) if ctx.needs_input_grad[2] else None


_forward.register_autograd(_gradients)


def residual_add(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    """`x + residual + bias` in one pass, for channels-last (N, C, ...) activations and a (C,) bias, in x's dtype."""
    check_activations(x, residual, bias=bias)
    if choose("residual_add", {"triton": triton_obstacle(x)}, "triton" if x.is_cuda else "torch") == "torch":
        return residual_add_ref(x, residual, bias)
    return _forward(x.movedim(1, -1), residual.movedim(1, -1), bias).movedim(-1, 1)
