"""The step between two branches of an adaLN transformer block."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, broadcasts_to, check_alike, choose, compute_dtype, dense, triton_obstacle

if HAS_TRITON:
    from colofast.kernels.modulated_norm import modulated_norm_bwd, modulated_norm_fwd

MAX_WIDTH = 4096  # a row and its three running sums stay in one program's registers


def modulated_norm_ref(
    x: Tensor, shift: Tensor, scale: Tensor, branch: Tensor | None = None, gate: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    if branch is not None and gate is not None:
        x = torch.addcmul(x, gate, branch).to(x.dtype)
    return x, torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale).to(compute_dtype(x))


def _dense_rows(x: Tensor | None) -> Any:
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


@torch.library.custom_op("colofast::modulated_norm", mutates_args=())
def _forward(
    x: Tensor, shift: Tensor, scale: Tensor, branch: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> list[Tensor]:
    return modulated_norm_fwd(
        dense(x), _dense_rows(shift), _dense_rows(scale), dense(branch), _dense_rows(gate), eps, dtype
    )


@_forward.register_fake
def _(
    x: Tensor, shift: Tensor, scale: Tensor, branch: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> list[Tensor]:
    out = x.new_empty(x.shape, dtype=dtype)
    return [out] if branch is None else [out, x.new_empty(x.shape)]


@torch.library.custom_op("colofast::modulated_norm_backward", mutates_args=())
def _backward(
    grads: list[Tensor], residual: Tensor, scale: Tensor, branch: Tensor | None, gate: Tensor | None, eps: float
) -> list[Tensor]:
    dresidual = None if branch is None else dense(grads[1])
    return modulated_norm_bwd(
        dense(grads[0]), dresidual, dense(residual), _dense_rows(scale), dense(branch), _dense_rows(gate), eps
    )


@_backward.register_fake
def _(
    grads: list[Tensor], residual: Tensor, scale: Tensor, branch: Tensor | None, gate: Tensor | None, eps: float
) -> list[Tensor]:
    dx = residual.new_empty(residual.shape)
    sums = residual.new_empty((2 if branch is None else 3, *scale.shape), dtype=torch.float32)
    return [dx, sums] if branch is None else [dx, sums, branch.new_empty(branch.shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, scale, branch, gate, ctx.eps, _ = inputs
    ctx.save_for_backward(x if branch is None else output[1], scale, branch, gate)


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    residual, scale, branch, gate = ctx.saved_tensors
    dx, sums, *dbranch = _backward(grads, residual, scale, branch, gate, ctx.eps)
    dshift, dscale, *dgate = sums.to(scale.dtype).unbind()
    return dx, dshift, dscale, *(dbranch + dgate or (None, None)), None, None


_forward.register_autograd(_gradients, setup_context=_save)


def modulated_norm(
    x: Tensor, shift: Tensor, scale: Tensor, branch: Tensor | None = None, gate: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`residual = x + gate * branch` and `LayerNorm(residual) * (1 + scale) + shift`, in one pass.

    `x` and `branch` are (..., width); without a branch the residual is `x`. `shift`, `scale` and `gate` broadcast to
    `x`, such as (B, 1, 1, width) per clip or (B, F, 1, width) per frame. The residual keeps the dtype of `x`; under
    autocast the second result has autocast's dtype, ready for the linear layer that follows.
    """
    if (branch is None) != (gate is None):
        raise ValueError("branch and gate go together: give both or neither")
    if x.ndim == 0 or x.shape[-1] == 0 or not x.is_floating_point():
        raise ValueError(f"x must be floating point and shaped (..., width), and got {x.dtype} {tuple(x.shape)}")
    check_alike("shape", x=x, branch=branch)
    check_alike("device", x=x, shift=shift, scale=scale, branch=branch, gate=gate)
    check_alike("dtype", shift=shift, scale=scale, gate=gate)
    modulations = [shift, scale] if gate is None else [shift, scale, gate]
    for name, modulation in zip(("shift", "scale", "gate"), modulations, strict=False):
        if not broadcasts_to(modulation.shape, x.shape):
            raise ValueError(f"{name} {tuple(modulation.shape)} does not broadcast to x {tuple(x.shape)}")

    width = x.shape[-1]
    obstacle = triton_obstacle(x) or triton_obstacle(scale)
    if width > MAX_WIDTH:
        obstacle = f"it takes widths up to {MAX_WIDTH}, not {width}"
    if choose("modulated_norm", {"triton": obstacle}, "triton" if x.is_cuda else "torch") == "torch":
        return modulated_norm_ref(x, shift, scale, branch, gate, eps)

    # The leading axes along which any modulation varies become groups; the rest are rows that share one.
    varying = [x.ndim - m.ndim + axis + 1 for m in modulations for axis in range(m.ndim - 1) if m.shape[axis] != 1]
    split = max([0, *varying])
    groups, rows = math.prod(x.shape[:split]), math.prod(x.shape[split:-1])
    per_group = (*x.shape[:split], *[1] * (x.ndim - 1 - split), width)
    shift, scale, *gates = [m.expand(per_group).reshape(groups, width) for m in modulations]
    flat_branch = None if branch is None else branch.reshape(groups, rows, width)
    out, *residual = _forward(
        x.reshape(groups, rows, width), shift, scale, flat_branch, gates[0] if gates else None, eps, compute_dtype(x)
    )
    return residual[0].view(x.shape) if residual else x, out.view(x.shape)
