"""A convolution with what surrounds it in a residual block. On a CPU it is one Winograd kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops import group_norm_silu_native, native
from colofast.ops.backend import channels_last, check_alike, dense, dense_rows, is_training
from colofast.ops.dispatch import Way, Ways, op
from colofast.ops.group_norm_silu import check_norm, group_norm_silu
from colofast.ops.kernel_op import kernel_op, needs_reference, reference_gradients, stand_in

Norm = tuple[int, Tensor, Tensor, float]
"""A GroupNorm, as `F.group_norm` takes it: the number of groups, weight, bias and eps."""

KERNEL_SIZES = ((3, 3), (3, 1), (1, 1))
MIN_PRODUCTS_TO_TRAIN = 2**20
MAX_REUSED_VALUES = 2**23  # a larger result is fresh memory, where the kernel gains by asking for huge pages


def fused_conv_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    upsample: bool,
) -> Tensor:
    if norm_weight is not None and norm_bias is not None:
        x = group_norm_silu(x, groups, norm_weight, norm_bias, eps)
    if upsample:
        x = F.interpolate(x, scale_factor=2.0, mode="nearest")
    per_sample = bias is not None and bias.ndim == 2
    y = F.conv2d(x, weight, None if per_sample else bias, padding=(weight.shape[2] // 2, weight.shape[3] // 2))
    if bias is not None and per_sample:
        y = y + bias[:, :, None, None].to(y.dtype)
    return channels_last(y if residual is None else y + residual)


def _pixels(images: Tensor | None) -> Any:
    """(N, C, H, W) as contiguous (N, H, W, C), which is a view of channels-last images."""
    if images is None:
        return None
    pixels = images.permute(0, 2, 3, 1)
    if pixels.is_contiguous() or not images.is_contiguous():
        return pixels.contiguous()
    return group_norm_silu_native.channels_last(pixels.flatten(1, 2)).view(pixels.shape)


def _channels_last_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels


def _empty_images(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_empty_strided(shape, _channels_last_strides(shape))


def _result_shape(x: Tensor, weight: Tensor, upsample: bool) -> tuple[int, int, int, int]:
    samples, _, height, width = x.shape
    return (samples, weight.shape[0], 2 * height, 2 * width) if upsample else (samples, weight.shape[0], height, width)


@kernel_op("fused_conv")
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    upsample: bool,
) -> list[Tensor]:
    """[y], followed by the norm's statistics if there is one."""
    pixels, y = _pixels(x), _empty_images(x, _result_shape(x, weight, upsample))
    stats = None if norm_weight is None else group_norm_silu_native.statistics(pixels.flatten(1, 2), groups, eps)[0]
    source = pixels, stats, dense(norm_weight), dense(norm_bias)
    added = group_norm_silu_native.per_sample(dense_rows(bias), x.shape[0]), _pixels(residual)
    native.run("conv_forward", *source, weight, False, *added, 2.0 if upsample else 1.0, into=[y.permute(0, 2, 3, 1)])
    return [y] if stats is None else [y, stats]


@_forward.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, norm_weight: Tensor | None, *rest: Any) -> list[Tensor]:
    y = _empty_images(x, _result_shape(x, weight, upsample=rest[-1]))
    return [y] if norm_weight is None else [y, x.new_empty((x.shape[0], 2, x.shape[1]))]


@kernel_op("fused_conv_input_backward")
def _input_gradient(
    dy: Tensor,
    x: Tensor,
    stats: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    weight: Tensor,
    groups: int,
    upsample: bool,
) -> list[Tensor]:
    """[dx as (N, H, W, C)], followed by the gradients of the norm's weight and bias, stacked, if there is one."""
    dx = x.new_empty((x.shape[0], *x.shape[2:], x.shape[1]))
    adjoint = weight.transpose(0, 1), True
    native.run("conv_forward", _pixels(dy), None, None, None, *adjoint, None, None, 0.5 if upsample else 1.0, into=[dx])
    if stats is None:
        return [dx]
    saved = _pixels(x).flatten(1, 2), stats.contiguous(), dense(norm_weight), dense(norm_bias)
    rows, daffine = group_norm_silu_native.group_norm_silu_bwd(dx.flatten(1, 2), None, *saved, groups, True, False)
    return [rows.view(dx.shape), daffine]


@_input_gradient.register_fake
def _(dy: Tensor, x: Tensor, stats: Tensor | None, *_: Any) -> list[Tensor]:
    dx = x.new_empty((x.shape[0], *x.shape[2:], x.shape[1]))
    return [dx] if stats is None else [dx, x.new_empty((2, x.shape[1]))]


@kernel_op("fused_conv_weight_backward")
def _weight_gradient(
    dy: Tensor,
    x: Tensor,
    stats: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    weight: Tensor,
    upsample: bool,
) -> Tensor:
    """The normalised input was never stored: the kernel makes it again as it reads `x`."""
    dweight, source = _empty_images(weight, weight.shape), (_pixels(x), *map(dense, (stats, norm_weight, norm_bias)))
    native.run("conv_weight_gradient", *source, _pixels(dy), upsample, into=[dweight.permute(0, 2, 3, 1)])
    return dweight


@_weight_gradient.register_fake
def _(dy: Tensor, x: Tensor, stats: Any, norm_weight: Any, norm_bias: Any, weight: Tensor, upsample: bool) -> Tensor:
    return _empty_images(weight, weight.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, norm_weight, norm_bias, _, ctx.groups, ctx.eps, ctx.upsample = inputs
    ctx.bias_axes = (2, 3) if bias is not None and bias.ndim == 2 else (0, 2, 3)
    ctx.x_shape, (for_x, for_weight, _, *for_norm) = x.shape, ctx.needs_input_grad[:5]
    needs_x = for_weight or (norm_weight is not None and (for_x or any(for_norm)))
    ctx.save_for_backward(
        x if needs_x else None, output[1] if len(output) > 1 else None, norm_weight, norm_bias, weight
    )
    ctx.mark_non_differentiable(*output[1:])


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    x, stats, norm_weight, norm_bias, weight = ctx.saved_tensors
    for_x, for_weight, for_bias, *for_norm, for_residual = ctx.needs_input_grad[:6]
    dy, dx, dweight, dnorm = grads[0], None, None, [None, None]
    if x is None:  # only its shape matters
        x = stand_in(ctx.x_shape, dy) if needs_reference(grads) else dy.new_zeros(()).expand(ctx.x_shape)
    saved = x, stats, norm_weight, norm_bias, weight
    if needs_reference(grads):

        def reference(x: Tensor, weight: Tensor, norm_weight: Tensor | None, norm_bias: Tensor) -> Tensor:
            return fused_conv_ref(x, weight, None, norm_weight, norm_bias, None, ctx.groups, ctx.eps, ctx.upsample)

        dx, dweight, *dnorm = reference_gradients(reference, (x, weight, norm_weight, norm_bias), [dy])
    else:
        dy = dy.contiguous(memory_format=torch.channels_last)  # once, for both kernels
        if for_x or any(for_norm):
            pixels, *daffine = _input_gradient(dy, *saved, ctx.groups, ctx.upsample)
            dx, dnorm = pixels.permute(0, 3, 1, 2), daffine[0].unbind() if daffine else dnorm
        if for_weight:
            dweight = _weight_gradient(dy, *saved, ctx.upsample)
    dbias = dy.sum(ctx.bias_axes) if for_bias else None
    return dx, dweight, dbias, *dnorm, dy if for_residual else None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)


def wins_as_product(rows: int, inputs: int, outputs: int, trains: bool) -> bool:
    """Whether the kernel beats torch's product of (rows, inputs) by (inputs, outputs), as measured on AMD's cores.

    With AVX-512, MKL reaches a third of their rate. With AVX2 it is level with us, but for the time that it takes to
    pack large weights for a few rows, and to fill a wide result with the bias first.
    """
    is_wide_or_short = outputs >= 2 * inputs or (rows <= 256 and inputs * outputs >= 2**20)
    return native.INSTRUCTION_SET == "avx512" or (native.IS_AMD and is_wide_or_short and not trains)


def _torch_is_faster(x: Tensor, weight: Tensor, is_bare: bool, *others: Tensor | None) -> bool:
    """By measurements with AVX2. `is_bare` says that there is no norm, residual or upsampling to fuse."""
    (samples, channels, height, width), (outputs, _, rows, columns) = x.shape, weight.shape
    layouts = (channels * rows * columns, rows * columns, columns, 1), _channels_last_strides(weight.shape)
    if weight.stride() not in layouts:  # torch's backward pass fails on some others
        return False
    if not native.is_worthwhile(x.numel() * outputs * rows * columns, MIN_PRODUCTS_TO_TRAIN, x, weight, *others):
        return True
    is_channels_last = x.is_contiguous(memory_format=torch.channels_last)
    if samples == 1 and height * width <= 36 and weight.numel() >= 2**16:  # transforming the weights is all the work
        return is_channels_last == weight.is_contiguous(memory_format=torch.channels_last)
    if not (is_bare and is_channels_last and samples * outputs * height * width < MAX_REUSED_VALUES):
        return False
    if rows == 1:
        return not wins_as_product(samples * height * width, channels, outputs, is_training(x, weight))
    return channels <= 4 and outputs <= (16 if is_training(x, weight) else 128)  # most lanes would be empty


def _fused(*arguments: Any) -> Tensor:
    return _forward(*arguments)[0]


@op("fused_conv")
def _apply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    upsample: bool,
) -> Ways:
    shape, taps = x.shape, weight.shape
    if len(shape) != 4 or 0 in shape[1:] or not x.is_floating_point():
        raise ValueError(f"x must be floating point and (N, C, H, W) with pixels, and got {x.dtype} {tuple(shape)}")
    if taps[2:] not in (KERNEL_SIZES[:1] if upsample else KERNEL_SIZES) or taps[1] != shape[1] or not taps[0]:
        raise ValueError(
            f"weight must be (K, {shape[1]}, 3, 3), or without upsampling 3x1 or 1x1, to suit x {tuple(shape)}, "
            f"and got {tuple(taps)}"
        )
    if bias is not None and bias.shape != (taps[:1] if bias.ndim == 1 else (shape[0], taps[0])):
        raise ValueError(f"bias must be ({taps[0]},) or {(shape[0], taps[0])}, and got {tuple(bias.shape)}")
    if residual is not None and residual.shape != (result := _result_shape(x, weight, upsample)):
        raise ValueError(f"residual must be shaped like the result, {result}, and got {tuple(residual.shape)}")
    check_alike("device", x=x, weight=weight, bias=bias, residual=residual)
    if norm_weight is not None and norm_bias is not None:
        check_norm(x, groups, norm_weight, norm_bias, eps)
    if not shape[0]:
        return Ways(fused_conv_ref)
    is_bare = norm_weight is None and residual is None and not upsample
    wins = native.is_preferred(x) and not _torch_is_faster(x, weight, is_bare, bias, norm_weight, norm_bias, residual)
    return Ways(fused_conv_ref, {"native": Way(_fused, wins=wins)}, weight.numel())


def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    upsample: bool = False,
) -> Tensor:
    """`conv(upsample(SiLU(GroupNorm(x)))) + bias + residual`, padded with zeros to keep the size.

    Args:
        x: (N, C, H, W), best channels-last.
        weight: (K, C, 3, 3). Without upsampling it may also be (K, C, 3, 1) or (K, C, 1, 1).
        bias: (K,), or (N, K) as a UNet's time embedding is.
        norm: `(num_groups, weight, bias, eps)`. Without it there is no SiLU either.
        residual: Shaped like the result.
        upsample: Whether to double the height and width first, by repeating pixels.

    Returns:
        (N, K, H, W), or (N, K, 2H, 2W), channels-last.

    Example:
        >>> x, conv, gn = torch.randn(1, 64, 8, 8), torch.nn.Conv2d(64, 64, 3), torch.nn.GroupNorm(32, 64)
        >>> y = ops.fused_conv(x, conv.weight, conv.bias, norm=(32, gn.weight, gn.bias, gn.eps), residual=x)
    """
    if upsample not in (False, True):
        raise ValueError(f"upsample doubles each side, so it must be True or False, and got {upsample!r}")
    if norm is None:
        return _apply(x, weight, bias, None, None, residual, 0, 0.0, bool(upsample))
    if not isinstance(norm, tuple | list) or len(norm) != 4 or norm[1] is None or norm[2] is None:
        raise ValueError("norm must be (num_groups, weight, bias, eps), with both tensors")
    return _apply(x, weight, bias, norm[1], norm[2], residual, norm[0], float(norm[3]), bool(upsample))
