"""The step between two branches of an adaLN transformer block."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops import modulated_norm_native, native
from colofast.ops.backend import (
    HAS_TRITON,
    add_product,
    broadcasts_to,
    cast,
    check_alike,
    compute_dtype,
    dense,
    dense_rows,
    is_training,
)
from colofast.ops.dispatch import Way, Ways, beyond, op
from colofast.ops.fp8 import FP8, Fp8Rows, hardware_obstacle, to_fp8_ref
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients

KERNELS: dict[str, Any] = {"native": modulated_norm_native}
if HAS_TRITON:
    from colofast.kernels import modulated_norm as triton_kernels

    KERNELS["triton"] = triton_kernels

MAX_WIDTH = 4096  # a row and its three running sums stay in one program's registers
MIN_VALUES_TO_TRAIN = 2**15


def modulated_norm_ref(
    x: Tensor, shift: Tensor, scale: Tensor, branch: Tensor | None = None, gate: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    if branch is not None and gate is not None:
        x = cast(add_product(x, gate, branch), x.dtype)
    return x, cast(add_product(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale), compute_dtype(x))


@kernel_op("modulated_norm")
def _forward(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    code: Tensor | None,
    code_repeat: int,
    backend: str,
) -> list[Tensor]:
    modulated = dense(x), dense_rows(shift), dense_rows(scale), dense(branch), dense_rows(gate)
    return KERNELS[backend].modulated_norm_fwd(*modulated, eps, dtype, dense(code), code_repeat)


@_forward.register_fake
def _(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    code: Tensor | None,
    code_repeat: int,
    backend: str,
) -> list[Tensor]:
    fp8_scales = [x.new_empty((*x.shape[:2], 1), dtype=torch.float32)] if dtype == FP8 else []
    residual = [] if branch is None and code is None else [x.new_empty(x.shape)]
    return [x.new_empty(x.shape, dtype=dtype), *fp8_scales, *residual]


@kernel_op("modulated_norm_backward")
def _backward(
    grads: list[Tensor],
    residual: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    backend: str,
) -> list[Tensor]:
    dresidual = None if branch is None else dense(grads[1])
    return KERNELS[backend].modulated_norm_bwd(
        dense(grads[0]), dresidual, dense(residual), dense_rows(scale), dense(branch), dense_rows(gate), eps
    )


@_backward.register_fake
def _(
    grads: list[Tensor],
    residual: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    backend: str,
) -> list[Tensor]:
    dx = residual.new_empty(residual.shape)
    sums = residual.new_empty((2 if branch is None else 3, *scale.shape), dtype=torch.float32)
    return [dx, sums] if branch is None else [dx, sums, branch.new_empty(branch.shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, scale, branch, gate, ctx.eps, *_, ctx.backend = inputs  # no call with a code, or to fp8, has a gradient
    ctx.save_for_backward(x if branch is None else output[1], scale, branch, gate)


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    residual, scale, branch, gate = ctx.saved_tensors
    if needs_reference(grads):
        return *_gradients_through_reference(grads, residual, scale, branch, gate, ctx.eps), *[None] * 5
    dx, sums, *dbranch = _backward(grads, residual, scale, branch, gate, ctx.eps, ctx.backend)
    dshift, dscale, *dgate = sums.to(scale.dtype).unbind()
    return dx, dshift, dscale, *(dbranch + dgate or (None, None)), *[None] * 5


def _gradients_through_reference(
    grads: list[Tensor], residual: Tensor, scale: Tensor, branch: Tensor | None, gate: Tensor | None, eps: float
) -> tuple[Tensor | None, ...]:
    def reference(residual: Tensor, scale: Tensor) -> Tensor:
        return modulated_norm_ref(residual, scale.new_zeros(()), scale[:, None], eps=eps)[1]

    dx, dscale = reference_gradients(reference, (residual, scale), grads[:1])
    if branch is None or gate is None:
        return dx, grads[0].sum(1), dscale, None, None
    dx = dx + grads[1]
    return dx, grads[0].sum(1), dscale, dx * gate[:, None], (dx * branch).sum(1)


_forward.register_autograd(_gradients, setup_context=_save)


def _check(
    x: Tensor, shift: Tensor, scale: Tensor, branch: Tensor | None, gate: Tensor | None, code: Tensor | None
) -> None:
    if (branch is None) != (gate is None):
        raise ValueError("branch and gate go together: give both or neither")
    if x.ndim == 0 or x.shape[-1] == 0 or not x.is_floating_point():
        raise ValueError(f"x must be floating point and shaped (..., width), and got {x.dtype} {tuple(x.shape)}")
    check_alike("shape", x=x, branch=branch)
    check_alike("device", x=x, shift=shift, scale=scale, branch=branch, gate=gate, code=code)
    check_alike("dtype", shift=shift, scale=scale, gate=gate)
    for name, operand in ("shift", shift), ("scale", scale), ("gate", gate), ("code", code):
        if operand is not None and not broadcasts_to(operand.shape, x.shape):
            raise ValueError(f"{name} {tuple(operand.shape)} does not broadcast to x {tuple(x.shape)}")


def _table_of(shape: Sequence[int], *operands: Tensor) -> tuple[tuple[int, ...], int, int]:
    """What operands that broadcast to `shape` vary over, its rows, and how many rows of `shape` share one of those."""
    varying = [len(shape) - m.ndim + axis + 1 for m in operands for axis in range(m.ndim - 1) if m.shape[axis] != 1]
    split = max([0, *varying])
    return (
        (*shape[:split], *[1] * (len(shape) - 1 - split), shape[-1]),
        math.prod(shape[:split]),
        math.prod(shape[split:-1]),
    )


def _as_matrix(operand: Tensor, kept: tuple[int, ...], rows: int) -> Tensor:
    return (operand if operand.numel() == rows * kept[-1] else operand.expand(kept)).reshape(rows, kept[-1])


def _unfused(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    code: Tensor | None,
    fp8: bool,
) -> tuple[Tensor, Any]:
    residual, out = modulated_norm_ref(x if code is None else x + code, shift, scale, branch, gate, eps)
    return residual, to_fp8_ref(out) if fp8 else out


def _after_adding_code(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    code: Tensor,
    fp8: bool,
) -> tuple[Tensor, Any]:
    return _apply(x + code, shift, scale, branch, gate, eps, None, fp8)


def _fused(
    backend: str,
    table: tuple[tuple[int, ...], int, int],
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    code: Tensor | None,
    fp8: bool,
) -> tuple[Tensor, Any]:
    kept, groups, rows = table
    grouped, code_repeat = (groups, rows, kept[-1]), 1
    shift, scale = _as_matrix(shift, kept, groups), _as_matrix(scale, kept, groups)
    if branch is not None and gate is not None:
        branch, gate = branch.reshape(grouped), _as_matrix(gate, kept, groups)
    if code is not None:  # the kernel goes round it again for each index of the axes that it lacks
        kept, groups, code_repeat = _table_of(x.shape[-max(code.ndim, 1) :], code)
        code = _as_matrix(code, kept, groups)
    dtype = FP8 if fp8 else compute_dtype(x)
    out, *rest = _forward(x.reshape(grouped), shift, scale, branch, gate, eps, dtype, code, code_repeat, backend)
    normed = Fp8Rows(out.view(x.shape), rest.pop(0).view(*x.shape[:-1], 1)) if fp8 else out.view(x.shape)
    return rest[0].view(x.shape) if rest else x, normed


@op("modulated_norm", "*W")
def _apply(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    code: Tensor | None,
    fp8: bool,
) -> Ways:
    _check(x, shift, scale, branch, gate, code)
    tensors, table = (
        (x, shift, scale, branch, gate, code),
        _table_of(x.shape, shift, scale, *([] if gate is None else [gate])),
    )
    if code is not None and (is_training(*tensors) or code.dtype != x.dtype):
        return Ways(_after_adding_code)
    obstacle = beyond(MAX_WIDTH, x.shape[-1], "widths") or (hardware_obstacle(x.device) if fp8 else None)
    backends = {"triton": Way(partial(_fused, "triton", table), obstacle)}
    if not fp8 and x.numel():
        wins = x.is_cpu and native.is_worthwhile(x.numel(), MIN_VALUES_TO_TRAIN, *tensors)
        backends["native"] = Way(partial(_fused, "native", table), wins=wins)
    return Ways(_unfused, backends)


def modulated_norm(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = 1e-6,
    *,
    code: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`residual = x + code + gate * branch` and `LayerNorm(residual) * (1 + scale) + shift`, in one pass.

    Args:
        x: (..., width).
        shift: Broadcasts to `x`, such as (B, 1, 1, width) for each clip or (B, F, 1, width) for each frame.
        scale: Like `shift`.
        branch: Like `x`. With no branch or code, the residual is `x`.
        gate: Like `shift`. It goes with `branch`.
        eps: The norm's.
        code: Broadcasts to `x`, such as (P, width) for positions.

    Returns:
        The residual, in the dtype of `x + code`, and its modulated norm. Under autocast that has autocast's dtype,
            ready for the linear layer that follows.

    Example:
        >>> x, branch = torch.randn(2, 4, 10, 64)
        >>> shift, scale, gate = torch.randn(3, 4, 1, 64)
        >>> x, normed = ops.modulated_norm(x, shift, scale, branch, gate)
    """
    return _apply(x, shift, scale, branch, gate, eps, code, False)


@torch.no_grad()
def modulated_norm_fp8(
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = 1e-6,
    *,
    code: Tensor | None = None,
) -> tuple[Tensor, Fp8Rows]:
    """`modulated_norm` with `to_fp8` of its second result in the same pass. It has no gradient."""
    return _apply(x, shift, scale, branch, gate, eps, code, True)
