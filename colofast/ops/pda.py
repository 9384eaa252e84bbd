"""DepthPilot's prior distribution alignment (Eq. 1 of its paper), with the sum that follows it."""

import math
from typing import Any

import torch
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, check_alike, dense
from colofast.ops.dispatch import Ways, beyond, on_triton, op
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients

if HAS_TRITON:
    from colofast.kernels.pda import pda_bwd, pda_fwd

MAX_FRAME_VALUES = 2**30  # offsets within a frame are 32-bit


def pda_ref(hidden: Tensor, depth: Tensor, gamma: Tensor, eps: float = 1e-5) -> Tensor:
    wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
    within_frame = tuple(range(1, hidden.ndim))
    mean = wide.mean(within_frame, keepdim=True)
    variance = (wide - mean).square().mean(within_frame, keepdim=True)  # on a CPU, torch.var is several times slower
    return torch.addcmul(wide, depth - mean, gamma.reshape(()) * torch.rsqrt(variance + eps)).to(hidden.dtype)


@kernel_op("pda")
def _forward(h: Tensor, z: Tensor, gamma: Tensor, eps: float) -> list[Tensor]:
    return pda_fwd(dense(h), dense(z), gamma, eps)


@_forward.register_fake
def _(h: Tensor, z: Tensor, gamma: Tensor, eps: float) -> list[Tensor]:
    return [h.new_empty(h.shape), h.new_empty((h.shape[0], 2), dtype=torch.float32)]


@kernel_op("pda_backward")
def _backward(dout: Tensor, h: Tensor | None, z: Tensor, gamma: Tensor, stats: Tensor) -> list[Tensor]:
    return pda_bwd(dense(dout), dense(h), dense(z), gamma, dense(stats))


@_backward.register_fake
def _(dout: Tensor, h: Tensor | None, z: Tensor, gamma: Tensor, stats: Tensor) -> list[Tensor]:
    gradients = [z.new_empty(z.shape), stats.new_empty(())]
    return gradients if h is None else [*gradients, h.new_empty(h.shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    h, z, gamma, ctx.eps = inputs
    # Above a frozen block, as in DepthPilot's second stage, h is neither kept nor read again.
    ctx.save_for_backward(h if h.requires_grad else None, z, gamma, output[1])
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    h, z, gamma, stats = ctx.saved_tensors
    if needs_reference(grads):

        def reference(h: Tensor | None, z: Tensor, gamma: Tensor) -> Tensor:
            mean, inverse_deviation = stats.split(1, 1)
            return (z - mean) * inverse_deviation * gamma if h is None else pda_ref(h, z, gamma, ctx.eps)

        return *reference_gradients(reference, (h, z, gamma), grads[:1]), None
    dz, dgamma, *dh = _backward(grads[0], h, z, gamma, stats)
    return dh[0] if dh else None, dz, dgamma, None


_forward.register_autograd(_gradients, setup_context=_save)


def _fused(hidden: Tensor, depth: Tensor, gamma: Tensor, eps: float) -> Tensor:
    # The order of a frame's values does not matter, so they are read in the order that `hidden` keeps them.
    channel_axis = -1 if hidden.stride(1) == 1 else 1
    h, z = hidden.movedim(1, channel_axis), depth.movedim(1, channel_axis)
    out, _ = _forward(h.flatten(1), z.flatten(1), gamma.reshape(()), eps)
    return out.view(h.shape).movedim(channel_axis, 1)


@op("pda", "nC* nC* *")
def _apply(hidden: Tensor, depth: Tensor, gamma: Tensor, eps: float) -> Ways:
    if hidden.ndim < 2 or 0 in hidden.shape[1:]:
        raise ValueError(f"hidden must be (frames, C, ...) with values in each frame, and got {tuple(hidden.shape)}")
    check_alike("shape", hidden=hidden, depth=depth)
    check_alike("device", hidden=hidden, depth=depth, gamma=gamma)
    if gamma.numel() != 1:
        raise ValueError(f"gamma must hold one value, and got {tuple(gamma.shape)}")
    if not all(x.is_floating_point() for x in (hidden, depth, gamma)):
        raise ValueError(f"pda takes floating-point tensors, and got {hidden.dtype}, {depth.dtype} and {gamma.dtype}")
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more, and got {eps}")
    return on_triton(pda_ref, _fused, beyond(MAX_FRAME_VALUES, math.prod(hidden.shape[1:]), "values in a frame"))


def pda(hidden: Tensor, depth: Tensor, gamma: Tensor, eps: float = 1e-5) -> Tensor:
    """`hidden + gamma * (depth - mean) / sqrt(var + eps)`, with the mean and variance of each frame of `hidden`.

    Args:
        hidden: (frames, C, ...). The result has its dtype; the others may each have their own.
        depth: Like `hidden`, and best in the same layout.
        gamma: One value.
        eps: Added to the variance.

    Example:
        >>> aligned = ops.pda(*torch.randn(2, 4, 8, 6, 6), torch.tensor(0.1))
    """
    return _apply(hidden, depth, gamma, eps)
