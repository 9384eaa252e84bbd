"""The step between two branches of a Llama block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, cast, check_alike, compute_dtype, dense
from colofast.ops.dispatch import Ways, beyond, on_triton, op
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients

if HAS_TRITON:
    from colofast.kernels.rms_norm import rms_norm_bwd, rms_norm_fwd

MAX_WIDTH = 4096  # a row and its running sum stay in one program's registers


def rms_norm_ref(
    x: Tensor, weight: Tensor, branch: Tensor | None = None, dropout: float = 0.0, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    if branch is not None:
        x = cast(x + (F.dropout(branch, dropout) if dropout else branch), x.dtype)
    if x.is_cuda and x.dtype == weight.dtype == compute_dtype(x):  # one kernel, which widens as it goes
        return x, F.rms_norm(x, x.shape[-1:], weight, eps)
    wide = cast(x, torch.promote_types(x.dtype, torch.float32))
    normed = cast(F.rms_norm(wide, x.shape[-1:], eps=eps), x.dtype)
    return x, cast(normed * weight, compute_dtype(x))


@kernel_op("rms_norm")
def _forward(
    x: Tensor, weight: Tensor, branch: Tensor | None, seed: Tensor | None, rate: float, eps: float, dtype: torch.dtype
) -> list[Tensor]:
    return rms_norm_fwd(dense(x), dense(weight), dense(branch), seed, rate, eps, dtype)


@_forward.register_fake
def _(
    x: Tensor, weight: Tensor, branch: Tensor | None, seed: Tensor | None, rate: float, eps: float, dtype: torch.dtype
) -> list[Tensor]:
    out = x.new_empty(x.shape, dtype=dtype)
    return [out] if branch is None else [out, x.new_empty(x.shape)]


@kernel_op("rms_norm_backward")
def _backward(
    grads: list[Tensor],
    residual: Tensor,
    weight: Tensor,
    seed: Tensor | None,
    rate: float,
    eps: float,
    branch_dtype: torch.dtype | None,
) -> list[Tensor]:
    dresidual = None if branch_dtype is None else dense(grads[1])
    return rms_norm_bwd(dense(grads[0]), dresidual, dense(residual), dense(weight), seed, rate, eps, branch_dtype)


@_backward.register_fake
def _(
    grads: list[Tensor],
    residual: Tensor,
    weight: Tensor,
    seed: Tensor | None,
    rate: float,
    eps: float,
    branch_dtype: torch.dtype | None,
) -> list[Tensor]:
    results = [residual.new_empty(residual.shape), weight.new_empty(weight.shape)]
    return results if branch_dtype is None else [*results, residual.new_empty(residual.shape, dtype=branch_dtype)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, branch, seed, rate, eps, _ = inputs
    ctx.settings = rate, eps, None if branch is None else branch.dtype
    ctx.save_for_backward(x if branch is None else output[1], weight, seed)


def _backward_in_steps(
    grads: list[Tensor],
    residual: Tensor,
    weight: Tensor,
    seed: Tensor | None,
    rate: float,
    eps: float,
    branch_dtype: torch.dtype | None,
) -> list[Tensor]:
    """What `_backward` gives, in plain PyTorch."""
    dx, dweight = reference_gradients(lambda x, w: rms_norm_ref(x, w, eps=eps)[1], (residual, weight), grads[:1])
    if branch_dtype is None:
        return [dx, dweight]
    dx = dx + grads[1]
    if seed is None:
        return [dx, dweight, dx]
    ones = torch.ones_like(residual, dtype=torch.float32)
    _, gains = _forward(0 * ones, weight.detach(), ones, seed, rate, eps, ones.dtype)  # only the kernel knows the mask
    return [dx, dweight, dx * gains]


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    backward = _backward_in_steps if needs_reference(grads) else _backward
    dx, dweight, *dbranch = backward(grads, *ctx.saved_tensors, *ctx.settings)
    return dx, dweight, dbranch[0] if dbranch else None, None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)


def _fused(x: Tensor, weight: Tensor, branch: Tensor | None, dropout: float, eps: float) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    # A seed that torch draws onto the device follows its generators, checkpointing and graph replay, with no sync.
    seed = torch.randint(2**62, (1,), device=x.device) if dropout and branch is not None else None
    flat_branch = None if branch is None else branch.reshape(-1, width)
    out, *residual = _forward(x.reshape(-1, width), weight, flat_branch, seed, float(dropout), eps, compute_dtype(x))
    return residual[0].view(x.shape) if residual else x, out.view(x.shape)


@op("rms_norm", "*W W *W", trial=lambda work, x, weight, branch, _, eps: work(x, weight, branch, 0.0, eps))
def _apply(x: Tensor, weight: Tensor, branch: Tensor | None, dropout: float, eps: float) -> Ways:
    if x.ndim == 0 or x.shape[-1] == 0 or not x.is_floating_point() or weight.shape != x.shape[-1:]:
        raise ValueError(
            f"x must be floating point and shaped (..., width), and weight (width,), "
            f"and got {x.dtype} {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a probability, from 0 to 1, and got {dropout!r}")
    check_alike("shape", x=x, branch=branch)
    check_alike("device", x=x, weight=weight, branch=branch)
    return on_triton(rms_norm_ref, _fused, beyond(MAX_WIDTH, x.shape[-1], "widths"))


def rms_norm(
    x: Tensor, weight: Tensor, branch: Tensor | None = None, dropout: float = 0.0, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """`residual = x + dropout(branch)` and `RMSNorm(residual) * weight`, in one pass.

    Args:
        x: (..., width).
        weight: (width,).
        branch: Like `x`. Without it the residual is `x`.
        dropout: The share of `branch` that is dropped.
        eps: The norm's.

    Returns:
        The residual, in the dtype of `x`, and its norm. Under autocast that has autocast's dtype, ready for the linear
            layer that follows.

    Example:
        >>> x, branch = torch.randn(2, 4, 10, 64)
        >>> x, normed = ops.rms_norm(x, torch.ones(64), branch)
    """
    return _apply(x, weight, branch, dropout, eps)
