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


def _varying_axes(rank: int, *operands: Tensor | None) -> int:
    """How many leading axes, of a tensor of this rank, the operands that broadcast to it vary over."""
    given = [m for m in operands if m is not None]
    return max([0, *[rank - m.ndim + axis + 1 for m in given for axis in range(m.ndim - 1) if m.shape[axis] != 1]])


def _table_shape(shape: Sequence[int], axes: int) -> tuple[int, ...]:
    return *shape[:axes], *[1] * (len(shape) - 1 - axes), shape[-1]


def _table(operand: Tensor | None, shape: Sequence[int], axes: int) -> Any:
    """(groups, width), with a row for each index of the leading `axes` of `shape`."""
    if operand is None:
        return None
    return dense_rows(operand.expand(_table_shape(shape, axes)).reshape(math.prod(shape[:axes]), shape[-1]))


def _groups(x: Tensor | None, axes: int) -> Any:
    """(groups, rows, width), contiguous."""
    return x if x is None else x.contiguous().view(math.prod(x.shape[:axes]), math.prod(x.shape[axes:-1]), x.shape[-1])


# The views are taken inside the operators, where autograd does not record them and a replay skips them.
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
    axes: int,
    backend: str,
) -> list[Tensor]:
    """[y], then its rows' scales if it is fp8, then the residual if anything was added."""
    code_repeat = 1
    if code is not None:  # the kernel goes round it again for each index of the axes that it lacks
        covered = x.shape[-max(code.ndim, 1) :]
        code_axes = _varying_axes(len(covered), code)
        code, code_repeat = dense(_table(code, covered, code_axes)), math.prod(covered[code_axes:-1])
    shift, scale, gate = (_table(operand, x.shape, axes) for operand in (shift, scale, gate))
    grouped = _groups(x, axes), shift, scale, _groups(branch, axes), gate
    results = KERNELS[backend].modulated_norm_fwd(*grouped, eps, dtype, code, code_repeat)
    return [y.view(*x.shape[:-1], y.shape[2]) for y in results]


@_forward.register_fake
def _(x: Tensor, shift: Any, scale: Any, branch: Any, gate: Any, eps: float, dtype: Any, code: Any, *_: Any) -> Any:
    fp8_scales = [x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)] if dtype == FP8 else []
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
    axes: int,
    backend: str,
) -> list[Tensor]:
    """[dx, the gradients of shift, scale and any gate, stacked], then that of any branch."""
    shape = residual.shape
    given = [_groups(x, axes) for x in (grads[0], None if branch is None else grads[1], residual)]
    operands = _table(scale, shape, axes), _groups(branch, axes), _table(gate, shape, axes)
    dx, sums, *dbranch = KERNELS[backend].modulated_norm_bwd(*given, *operands, eps)
    sums = cast(sums, scale.dtype).view(len(sums), *_table_shape(shape, axes))
    return [dx.view(shape), sums, *(each.view(shape) for each in dbranch)]


@_backward.register_fake
def _(grads: Any, residual: Tensor, scale: Tensor, branch: Any, gate: Any, eps: float, axes: int, backend: str) -> Any:
    dx = residual.new_empty(residual.shape)
    sums = scale.new_empty((2 if branch is None else 3, *_table_shape(dx.shape, axes)))
    return [dx, sums] if branch is None else [dx, sums, branch.new_empty(branch.shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, scale, branch, gate, eps, *_, axes, backend = inputs  # no call with a code, or to fp8, has a gradient
    ctx.settings = eps, axes, backend
    ctx.save_for_backward(x if branch is None else output[1], scale, branch, gate)


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Autograd sums each gradient over the axes that its tensor was broadcast along."""
    residual, scale, branch, gate = ctx.saved_tensors
    if needs_reference(grads):

        def reference(residual: Tensor, scale: Tensor) -> Tensor:
            return modulated_norm_ref(residual, scale.new_zeros(()), scale, eps=ctx.settings[0])[1]

        dx, dscale = reference_gradients(reference, (residual, scale), grads[:1])
        dx = dx if branch is None else dx + grads[1]
        return dx, grads[0], dscale, *((None, None) if branch is None else (dx * gate, dx * branch)), *[None] * 5
    dx, sums, *dbranch = _backward(grads, residual, scale, branch, gate, *ctx.settings)
    dshift, dscale, *dgate = sums.unbind()
    return dx, dshift, dscale, *(dbranch + dgate or (None, None)), *[None] * 5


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
    axes: int,
    x: Tensor,
    shift: Tensor,
    scale: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    eps: float,
    code: Tensor | None,
    fp8: bool,
) -> tuple[Tensor, Any]:
    out, *rest = _forward(x, shift, scale, branch, gate, eps, FP8 if fp8 else compute_dtype(x), code, axes, backend)
    normed = Fp8Rows(out, rest.pop(0)) if fp8 else out
    return rest[0] if rest else x, normed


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
    tensors, axes = (x, shift, scale, branch, gate, code), _varying_axes(x.ndim, shift, scale, gate)
    if code is not None and (is_training(*tensors) or code.dtype != x.dtype):
        return Ways(_after_adding_code)
    obstacle = beyond(MAX_WIDTH, x.shape[-1], "widths") or (hardware_obstacle(x.device) if fp8 else None)
    backends = {"triton": Way(partial(_fused, "triton", axes), obstacle)}
    if not fp8 and x.numel():
        wins = x.is_cpu and native.is_worthwhile(x.numel(), MIN_VALUES_TO_TRAIN, *tensors)
        backends["native"] = Way(partial(_fused, "native", axes), wins=wins)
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
