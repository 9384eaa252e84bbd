"""The step between two convolutions of an autoencoder or a UNet."""

import math
from functools import partial
from typing import Any, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops import group_norm_silu_native, native
from colofast.ops.backend import (
    HAS_TRITON,
    add_to_fresh,
    cast,
    channels_last,
    check_alike,
    may_overwrite,
    transform_obstacle,
)
from colofast.ops.dispatch import Way, Ways, beyond, op
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients
from colofast.ops.residual_add import check_activations

KERNELS: dict[str, Any] = {"native": group_norm_silu_native}
if HAS_TRITON:
    from colofast.kernels import group_norm_silu as triton_kernels

    KERNELS["triton"] = triton_kernels

MAX_GROUP_WIDTH = 4096  # one program merges a group's channels
MAX_CHANNELS = 65536  # offsets within a program's span of pixels are 32-bit
MIN_VALUES_TO_TRAIN = 2**15


def group_norm_silu_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
) -> tuple[Tensor, Tensor | None]:
    """(y, total) for (N, S, C) activations.

    Not `F.group_norm`: on a CPU its channels-last kernel takes the variance as E[x²] - E[x]².
    """
    total = None
    input_bias = None if input_bias is None else input_bias.unsqueeze(-2)
    if residual is not None:
        x = total = x + residual if input_bias is None else add_to_fresh(x + residual, input_bias)
        input_bias = None

    def group_mean(per_channel: Tensor) -> Tensor:
        grouped = per_channel.unflatten(2, (groups, -1))
        return grouped.mean(3, keepdim=True).expand_as(grouped).flatten(2)

    wide = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    means = wide.mean(1, keepdim=True)
    centre = group_mean(means) if input_bias is None else group_mean(means + input_bias) - input_bias
    # On a CPU fresh memory costs more than the arithmetic, so without gradients one buffer serves every step.
    scratch = None if torch.is_grad_enabled() or transform_obstacle() else torch.empty_like(wide)
    squares = torch.pow(torch.sub(wide, centre, out=scratch), 2, out=scratch)
    scale = weight * torch.rsqrt(group_mean(squares.mean(1, keepdim=True)) + eps)
    y = torch.addcmul(bias - centre * scale, wide, scale, out=scratch)
    return (F.silu(y, inplace=may_overwrite(y)) if silu else y).to(x.dtype), total


def _dense(backend: str, x: Tensor | None) -> Any:
    """A vector, or (N, S, C) with any stride between samples, as the kernels take them."""
    if x is None or (x.ndim == 3 and x.stride()[1:] == (x.shape[2], 1)):
        return x
    return group_norm_silu_native.channels_last(x) if backend == "native" and x.ndim == 3 else x.contiguous()


@kernel_op("group_norm_silu")
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    backend: str,
) -> list[Tensor]:
    tensors = (_dense(backend, tensor) for tensor in (x, weight, bias, input_bias, residual))
    return KERNELS[backend].group_norm_silu_fwd(*tensors, groups, eps, silu)


@_forward.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor | None, residual: Tensor | None, *_: Any) -> Any:
    y, stats = x.new_empty(x.shape), x.new_empty((x.shape[0], 2, x.shape[2]), dtype=torch.float32)
    return [y, stats] if residual is None else [y, stats, x.new_empty(x.shape)]


@kernel_op("group_norm_silu_backward")
def _backward(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    stats: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    silu: bool,
    sum_dx: bool,
    backend: str,
) -> list[Tensor]:
    tensors = (_dense(backend, tensor) for tensor in (dy, dtotal, x, stats.contiguous(), weight, bias))
    return KERNELS[backend].group_norm_silu_bwd(*tensors, groups, silu, sum_dx)


@_backward.register_fake
def _(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    stats: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    silu: bool,
    sum_dx: bool,
    backend: str,
) -> list[Tensor]:
    dx, daffine = x.new_empty(x.shape), stats.new_empty(stats.shape[1:])
    return [dx, daffine, stats.new_empty(x.shape[::2])] if sum_dx else [dx, daffine]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, input_bias, residual, ctx.groups, ctx.eps, ctx.silu, ctx.backend = inputs
    ctx.sum_dx = input_bias is not None and input_bias.requires_grad
    ctx.bias_shape = input_bias.shape if ctx.sum_dx else None
    source = (x, input_bias) if residual is None else (output[2], None)  # the total holds the bias
    ctx.save_for_backward(*source, output[1], weight, bias)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    x, input_bias, stats, weight, bias = ctx.saved_tensors
    dtotal = grads[2] if len(grads) > 2 else None
    if needs_reference(grads):

        def reference(x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor | None) -> Tensor:
            return group_norm_silu_ref(x, weight, bias, input_bias, None, ctx.groups, ctx.eps, ctx.silu)[0]

        dx, dweight, dbias, dinput_bias = reference_gradients(reference, (x, weight, bias, input_bias), grads[:1])
        if dtotal is not None:
            dx = dx + dtotal
            dinput_bias = dx.sum(1).sum_to_size(ctx.bias_shape) if ctx.sum_dx else None
    else:
        settings = ctx.groups, ctx.silu, ctx.sum_dx, ctx.backend
        dx, daffine, *dx_sum = _backward(grads[0], dtotal, x, stats, weight, bias, *settings)
        # Autograd casts the fp32 sums to their parameters' dtypes.
        (dweight, dbias), dinput_bias = daffine.unbind(), dx_sum[0].sum_to_size(ctx.bias_shape) if dx_sum else None
    return dx, dweight, dbias, dinput_bias, None if dtotal is None else dx, None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)


def check_norm(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float) -> None:
    """Raise unless these make a GroupNorm of (N, C, ...) activations."""
    check_activations(x, None, weight=weight, bias=bias)
    shape = x.shape
    if not isinstance(num_groups, int) or num_groups < 1 or shape[1] % num_groups:
        raise ValueError(f"num_groups must be an int divisor of the {shape[1]} channels, and got {num_groups!r}")
    if 0 in shape[2:]:
        raise ValueError(f"x must have at least one pixel to take statistics over, and got {tuple(shape)}")
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more, and got {eps}")


def _on_rows(
    backend: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
) -> Any:
    samples, channels, *spatial = x.shape

    def as_rows(images: Tensor) -> Tensor:
        return images.movedim(1, -1).reshape(samples, math.prod(spatial), channels)

    def as_images(rows: Tensor) -> Tensor:
        return rows.contiguous().view(samples, *spatial, channels).movedim(-1, 1)

    arguments = as_rows(x), weight, bias, input_bias, None if residual is None else as_rows(residual), groups
    if backend == "torch":
        y, total = group_norm_silu_ref(*arguments, eps, silu)
    else:
        y, _, *totals = _forward(*arguments, eps, silu, backend)
        total = totals[0] if totals else None
    return as_images(y) if total is None else (as_images(total), as_images(y))


def _in_few_steps(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
) -> Any:
    """For a GPU, and for small images on a CPU, where each step of autograd counts.

    Torch's own kernel wants the channels first, and has a stable variance there.
    """
    x = x if residual is None else x + residual
    x = x if input_bias is None else cast(x + input_bias.view(*input_bias.shape, *[1] * (x.ndim - 2)), x.dtype)
    total, dtype = None if residual is None else channels_last(x), x.dtype
    x = x.contiguous()  # each step rebinds `x`, which frees the one before
    x = torch.group_norm(x, groups, cast(weight, dtype), cast(bias, dtype), eps)
    x = channels_last(cast(F.silu(x, inplace=may_overwrite(x)) if silu else x, dtype))
    return x if total is None else (total, x)


@op("group_norm_silu", "nC* C C +C nC*")
def _apply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
) -> Ways:
    check_norm(x, groups, weight, bias, eps)
    per_sample = (
        input_bias is not None
        and input_bias.ndim == 2
        and input_bias.is_floating_point()
        and input_bias.shape == x.shape[:2]
    )
    check_activations(x, residual, input_bias=None if per_sample else input_bias)
    check_alike("device", x=x, input_bias=input_bias)

    obstacle = beyond(MAX_CHANNELS, x.shape[1], "channels") or beyond(
        MAX_GROUP_WIDTH, x.shape[1] // groups, "a group's channels"
    )
    backends = {"triton": Way(partial(_on_rows, "triton"), obstacle)}
    wins = x.is_cpu and native.is_worthwhile(x.numel(), MIN_VALUES_TO_TRAIN, x, weight, bias, input_bias, residual)
    if x.shape[0]:
        backends["native"] = Way(partial(_on_rows, "native"), wins=wins, otherwise=_in_few_steps)
    return Ways(_in_few_steps if x.is_cuda else partial(_on_rows, "torch"), backends, x.shape[1])


@overload
def group_norm_silu(
    x: Tensor,
    num_groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float = ...,
    *,
    input_bias: Tensor | None = ...,
    residual: None = ...,
    silu: bool = ...,
) -> Tensor: ...


@overload
def group_norm_silu(
    x: Tensor,
    num_groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float = ...,
    *,
    input_bias: Tensor | None = ...,
    residual: Tensor,
    silu: bool = ...,
) -> tuple[Tensor, Tensor]: ...


def group_norm_silu(
    x: Tensor,
    num_groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    residual: Tensor | None = None,
    silu: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """`SiLU(GroupNorm(total))`, where `total = x + input_bias + residual`.

    Args:
        x: (N, C, ...), best channels-last.
        num_groups: Divides C.
        weight: (C,). This and the two biases may have any floating dtype.
        bias: (C,).
        eps: The norm's.
        input_bias: The bias of the convolution that made `x`, which costs no pass here. It is (C,), or (N, C) as a
            UNet's time embedding is.
        residual: Like `x`.
        silu: False leaves the SiLU out.

    Returns:
        `y`, or with a residual `(total, y)`, channels-last and in the dtype of `x`.

    Example:
        >>> y = ops.group_norm_silu(torch.randn(2, 64, 8, 8), 32, torch.ones(64), torch.zeros(64))
    """
    return _apply(x, weight, bias, input_bias, residual, num_groups, eps, silu)
