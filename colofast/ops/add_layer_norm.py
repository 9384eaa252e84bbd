"""The step between two branches of a pre-norm transformer block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, broadcasts_to, cast, check_alike, dense
from colofast.ops.dispatch import Ways, beyond, on_triton, op
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients

if HAS_TRITON:
    from colofast.kernels.add_layer_norm import add_layer_norm_bwd, add_layer_norm_fwd

MAX_WIDTH = 4096  # a row and its three running sums stay in one program's registers


def check_groups(x: Tensor, offset: Tensor | None, **alike: Tensor | None) -> None:
    """Raise unless `x` is (groups, rows, width), `offset` broadcasts to (groups, width), and the rest are like `x`."""
    if x.ndim != 3 or x.shape[2] == 0 or not x.is_floating_point():
        raise ValueError(f"x must be floating point and (groups, rows, width), and got {x.dtype} {tuple(x.shape)}")
    check_alike("shape", x=x, **alike)
    check_alike("dtype", x=x, **alike)
    check_alike("device", x=x, offset=offset, **alike)
    if offset is not None and not broadcasts_to(offset.shape, x.shape[::2]):
        raise ValueError(f"offset {tuple(offset.shape)} does not broadcast to (groups, width) = {tuple(x.shape[::2])}")


def per_group(offset: Tensor | None, x: Tensor) -> Any:
    """`offset` as (groups, width) with dense rows."""
    if offset is None:
        return None
    offset = offset.expand(x.shape[::2])
    return offset if offset.stride(1) == 1 else offset.contiguous()


def over_rows(offset: Tensor) -> Tensor:
    """What broadcasts to (groups, width), made to broadcast to (groups, rows, width)."""
    return offset.unsqueeze(1) if offset.ndim == 2 else offset.reshape(1, 1, -1)


def add_layer_norm_ref(
    x: Tensor, weight: Tensor, bias: Tensor, branch: Tensor | None, offset: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = x if branch is None else x + branch
    moved = total if offset is None else total + over_rows(offset)
    if weight.dtype != moved.dtype:
        moved = moved.to(torch.promote_types(moved.dtype, weight.dtype))
    y = F.layer_norm(moved, x.shape[2:], cast(weight, moved.dtype), cast(bias, moved.dtype), eps)
    return total, cast(y, x.dtype)


@kernel_op("add_layer_norm")
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor, branch: Tensor | None, offset: Tensor | None, eps: float
) -> list[Tensor]:
    return add_layer_norm_fwd(dense(x), dense(weight), dense(bias), dense(branch), per_group(offset, x), eps)


@_forward.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor, branch: Tensor | None, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if branch is None else 2)]


@kernel_op("add_layer_norm_backward")
def _backward(
    dy: Tensor, dtotal: Tensor | None, total: Tensor, weight: Tensor, offset: Tensor | None, eps: float, summed: bool
) -> list[Tensor]:
    offset = per_group(offset, total)
    return add_layer_norm_bwd(dense(dy), dense(dtotal), dense(total), dense(weight), offset, eps, summed)


@_backward.register_fake
def _(
    dy: Tensor, dtotal: Tensor | None, total: Tensor, weight: Tensor, offset: Tensor | None, eps: float, summed: bool
) -> list[Tensor]:
    dx = total.new_empty(total.shape)
    return [dx, dx.new_empty((dx.shape[0], 3, dx.shape[2]), dtype=torch.float32)] if summed else [dx]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, branch, offset, ctx.eps = inputs
    ctx.summed = any(vector is not None and vector.requires_grad for vector in (weight, bias, offset))
    ctx.save_for_backward(x if branch is None else output[1], weight, offset)


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    total, weight, offset = ctx.saved_tensors
    dtotal = grads[1] if len(grads) > 1 else None
    if needs_reference(grads):

        def reference(total: Tensor, weight: Tensor, offset: Tensor | None) -> Tensor:
            return add_layer_norm_ref(total, weight, torch.zeros_like(weight), None, offset, ctx.eps)[1]

        dx, dweight, doffset = reference_gradients(reference, (total, weight, offset), grads[:1])
        dx = dx if dtotal is None else dx + dtotal
        return dx, dweight, grads[0].sum((0, 1), dtype=torch.float32), None if dtotal is None else dx, doffset, None
    dx, *sums = _backward(grads[0], dtotal, total, weight, offset, ctx.eps, ctx.summed)
    # Autograd casts the fp32 sums to their tensors' dtypes.
    dweight, dbias = sums[0][:, :2].sum(0) if sums else (None, None)
    doffset = sums[0][:, 2].sum_to_size(offset.shape) if sums and offset is not None else None
    return dx, dweight, dbias, None if dtotal is None else dx, doffset, None


_forward.register_autograd(_gradients, setup_context=_save)


def _fused(
    x: Tensor, weight: Tensor, bias: Tensor, branch: Tensor | None, offset: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    y, *total = _forward(x, weight, bias, branch, offset, eps)
    return total[0] if total else x, y


@op("add_layer_norm", "*W W W *W *W")
def _apply(x: Tensor, weight: Tensor, bias: Tensor, branch: Tensor | None, offset: Tensor | None, eps: float) -> Ways:
    check_groups(x, offset, branch=branch)
    check_alike("device", x=x, weight=weight, bias=bias)
    width = x.shape[2]
    if not weight.shape == bias.shape == (width,):
        raise ValueError(f"weight and bias must be ({width},), and got {tuple(weight.shape)} and {tuple(bias.shape)}")
    return on_triton(add_layer_norm_ref, _fused, beyond(MAX_WIDTH, width, "widths"))


def add_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    branch: Tensor | None = None,
    offset: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`total = x + branch` and `LayerNorm(total + offset)`, in one pass. The offset stays out of the total.

    Args:
        x: (groups, rows, width).
        weight: (width,). This, `bias` and `offset` may have any floating dtype.
        bias: (width,).
        branch: Like `x`.
        offset: Broadcasts to (groups, width).
        eps: The norm's.

    Returns:
        The total and its norm, in the dtype of `x`, under autocast too.

    Example:
        >>> x, branch = torch.randn(2, 4, 10, 64)
        >>> x, normed = ops.add_layer_norm(x, torch.ones(64), torch.zeros(64), branch)
    """
    return _apply(x, weight, bias, branch, offset, eps)
