"""The learned mix of a spatial and a temporal path, with the temporal path's last residual add."""

from typing import Any

import torch
from torch import Tensor

from colofast.ops.add_layer_norm import check_groups, over_rows, per_group
from colofast.ops.backend import HAS_TRITON, add_to_fresh, broadcasts_to, cast, check_alike, dense
from colofast.ops.dispatch import Ways, on_triton, op
from colofast.ops.kernel_op import kernel_op, needs_reference

if HAS_TRITON:
    from colofast.kernels.blend import blend_bwd, blend_fwd


def blend_ref(x: Tensor, branch: Tensor, share: Tensor, base: Tensor | None, offset: Tensor | None) -> Tensor:
    share = cast(share, x.dtype).reshape(-1, 1, 1)
    out = torch.addcmul(x, share, branch) if base is None else torch.lerp(x, base + branch, share)
    return cast(out if offset is None else add_to_fresh(out, over_rows(offset)), x.dtype)


@kernel_op("blend")
def _forward(x: Tensor, branch: Tensor, share: Tensor, base: Tensor | None, offset: Tensor | None) -> Tensor:
    return blend_fwd(dense(x), dense(branch), share.expand(len(x)), dense(base), per_group(offset, x))


@_forward.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@kernel_op("blend_backward")
def _backward(
    dout: Tensor,
    share: Tensor,
    x: Tensor | None,
    branch: Tensor | None,
    base: Tensor | None,
    has_base: bool,
    summed: bool,
) -> list[Tensor]:
    return blend_bwd(dense(dout), share.expand(len(dout)), dense(x), dense(branch), dense(base), has_base, summed)


@_backward.register_fake
def _(
    dout: Tensor,
    share: Tensor,
    x: Tensor | None,
    branch: Tensor | None,
    base: Tensor | None,
    has_base: bool,
    summed: bool,
) -> list[Tensor]:
    sums = dout.new_empty((dout.shape[0], 2, dout.shape[2]), dtype=torch.float32)
    return [dout.new_empty(dout.shape) for _ in range(1 + has_base)] + [sums] * summed


def _backward_in_steps(
    dout: Tensor, share: Tensor, x: Any, branch: Tensor | None, base: Tensor | None, has_base: bool, summed: bool
) -> list[Tensor]:
    """What `_backward` gives, in plain PyTorch."""
    dbranch = dout * cast(share, dout.dtype).reshape(-1, 1, 1)
    gap = 0 if branch is None else branch if base is None else base + branch - x
    sums = torch.stack([each.sum(1, dtype=torch.float32) for each in (dout, dout * gap)], 1)
    return [dbranch] + [dout - dbranch] * has_base + [sums] * summed


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, branch, share, base, offset = inputs
    ctx.has_base = base is not None
    ctx.offset_shape = offset.shape if offset is not None and offset.requires_grad else None
    gap = (x if ctx.has_base else None, branch, base) if share.requires_grad else (None, None, None)
    ctx.save_for_backward(share, *gap)


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    share, x, branch, base = ctx.saved_tensors
    summed = branch is not None or ctx.offset_shape is not None
    backward = _backward_in_steps if needs_reference([dout]) else _backward
    dbranch, *rest = backward(dout, share, x, branch, base, ctx.has_base, summed)
    # Autograd casts the fp32 sums to their tensors' dtypes.
    dshare = None if branch is None else rest[-1][:, 1].sum(1).sum_to_size(share.shape)
    doffset = None if ctx.offset_shape is None else rest[-1][:, 0].sum_to_size(ctx.offset_shape)
    return (rest[0], dbranch, dshare, dbranch, doffset) if ctx.has_base else (dout, dbranch, dshare, None, doffset)


_forward.register_autograd(_gradients, setup_context=_save)


@op("blend", "*W *W * *W *W")
def _apply(x: Tensor, branch: Tensor, share: Tensor, base: Tensor | None, offset: Tensor | None) -> Ways:
    check_groups(x, offset, branch=branch, base=base)
    check_alike("device", x=x, share=share)
    if not broadcasts_to(share.shape, x.shape[:1]):
        raise ValueError(f"share {tuple(share.shape)} does not broadcast to (groups,) = {tuple(x.shape[:1])}")
    return on_triton(blend_ref, _forward)


def blend(x: Tensor, branch: Tensor, share: Tensor, base: Tensor | None = None, offset: Tensor | None = None) -> Tensor:
    """`(1 - share) * x + share * (base + branch) + offset` in one pass, in the dtype of `x`.

    Args:
        x: (groups, rows, width).
        branch: Like `x`.
        share: Broadcasts to (groups,), in any floating dtype.
        base: Like `x`. Without it, `x` is the base.
        offset: Broadcasts to (groups, width), in any floating dtype.

    Example:
        >>> spatial, temporal = torch.randn(2, 4, 10, 64)
        >>> mixed = ops.blend(spatial, temporal, torch.tensor([0.5]))
    """
    return _apply(x, branch, share, base, offset)
