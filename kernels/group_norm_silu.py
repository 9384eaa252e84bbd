"""Launchers of GroupNorm + SiLU on channels-last activations, seen as (N samples, S pixels, C channels).

Each direction takes three kernels: partial sums per channel, a small one that merges them per group, and an
elementwise pass. Only the small one knows about groups, so the large ones load whole vectors at any group width.
"""

import torch
from torch import Tensor

from colofast.kernels.group_norm_backward import (
    _group_norm_silu_bwd_kernel,
    _group_norm_silu_bwd_merge_kernel,
    _group_norm_silu_bwd_sums_kernel,
)
from colofast.kernels.group_norm_forward import (
    _group_norm_silu_fwd_kernel,
    _group_norm_silu_moments_kernel,
    _group_norm_silu_stats_kernel,
)
from colofast.kernels.launch import (
    ALL_REGISTERS,
    Config,
    cdiv,
    dense_like,
    describe,
    first_stride,
    launch,
    next_power_of_2,
    precision_key,
)
from colofast.kernels.tables import tuned


class _Pass:
    """How one of the large kernels divides (N, S, C): each program takes `span` pixels of `BLOCK_C` channels."""

    def __init__(self, name: str, x: Tensor, variant: str = "") -> None:
        (samples, pixels, channels), gpu = x.shape, describe(x.device)
        default = {"tile": 2048, "widest": 128, "programs_per_sm": 16, "num_warps": 4, "STAGES": 3}
        if name == "moments" and gpu.architecture.startswith("sm_10"):
            default |= ALL_REGISTERS
        config = tuned(f"group_norm_silu_{name}", precision_key(x.dtype) + variant, default, x.device)
        divisor = channels & -channels  # the largest power of two that leaves no lane idle
        block_c = min(divisor if divisor >= 32 else next_power_of_2(channels), config.pop("widest"))
        block_s = config.pop("tile") // block_c
        columns = samples * cdiv(channels, block_c)
        programs = config.pop("programs_per_sm") * gpu.multiprocessors
        # Four tiles pay for a program's set-up; a cap keeps offsets within a span in 32 bits and the last wave short.
        steps = min(max(cdiv(columns * cdiv(pixels, block_s), programs), 4), 64)
        self.span = steps * block_s
        self.parts = cdiv(pixels, self.span)
        self.grid = (columns * self.parts,)
        self.meta: Config = {"C": channels, "BLOCK_S": block_s, "BLOCK_C": block_c, **config}


def _group_meta(channels: int, groups: int) -> Config:
    block_g = next_power_of_2(channels // groups)
    return {"C": channels, "GROUPS": groups, "BLOCK_P": max(1024 // block_g, 1), "BLOCK_G": block_g}


def _floats(x: Tensor, *leading: int) -> Tensor:
    """An fp32 table with a column for each channel of `x`."""
    return x.new_empty((*leading, x.shape[2]), dtype=torch.float32)


def group_norm_silu_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
) -> list[Tensor]:
    """[y, (centre, rstd) as (N, 2, C)], followed by the total when there is a residual. Each sample is contiguous."""
    samples, pixels, channels = x.shape
    y, stats = dense_like(x), _floats(x, samples, 2)
    total = None if residual is None else dense_like(x)
    # The bias goes into the total if one is written, and otherwise only into the statistics.
    early_bias, late_bias = (None, input_bias) if residual is None else (input_bias, None)
    stride_bn = input_bias.stride(0) if input_bias is not None and input_bias.ndim == 2 else 0

    first = _Pass("moments", x, "" if residual is None else " residual")
    parts = _floats(x, samples, first.parts, 2)
    launch(
        _group_norm_silu_moments_kernel,
        first.grid,
        x.device,
        x_ptr=x,
        residual_ptr=residual,
        input_bias_ptr=early_bias,
        total_ptr=total,
        parts_ptr=parts,
        S=pixels,
        span=first.span,
        stride_xn=x.stride(0),
        stride_rn=first_stride(residual),
        stride_bn=stride_bn,
        **first.meta,
    )
    launch(
        _group_norm_silu_stats_kernel,
        (samples * groups,),
        x.device,
        parts_ptr=parts,
        input_bias_ptr=late_bias,
        stats_ptr=stats,
        S=pixels,
        span=first.span,
        stride_bn=stride_bn,
        eps=eps,
        **_group_meta(channels, groups),
    )
    second, source = _Pass("fwd", x), x if total is None else total
    launch(
        _group_norm_silu_fwd_kernel,
        second.grid,
        x.device,
        x_ptr=source,
        stats_ptr=stats,
        weight_ptr=weight,
        bias_ptr=bias,
        y_ptr=y,
        S=pixels,
        span=second.span,
        stride_xn=source.stride(0),
        SILU=silu,
        **second.meta,
    )
    return [y, stats] if total is None else [y, stats, total]


def group_norm_silu_bwd(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    stats: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    silu: bool,
    sum_dx: bool,
) -> list[Tensor]:
    """[dx, (dweight, dbias) in fp32], followed by dx summed over pixels if `sum_dx`. `x` is the total, if any."""
    samples, pixels, channels = x.shape
    dx, daffine, slopes = dense_like(x), _floats(x, samples, 2), _floats(x, samples, 2)

    first = _Pass("bwd_sums", x)
    parts = _floats(x, samples, first.parts, 2)
    launch(
        _group_norm_silu_bwd_sums_kernel,
        first.grid,
        x.device,
        x_ptr=x,
        dy_ptr=dy,
        stats_ptr=stats,
        weight_ptr=weight,
        bias_ptr=bias,
        parts_ptr=parts,
        S=pixels,
        span=first.span,
        stride_xn=x.stride(0),
        stride_dyn=dy.stride(0),
        SILU=silu,
        **first.meta,
    )
    launch(
        _group_norm_silu_bwd_merge_kernel,
        (samples * groups,),
        x.device,
        parts_ptr=parts,
        weight_ptr=weight,
        daffine_ptr=daffine,
        slopes_ptr=slopes,
        S=pixels,
        span=first.span,
        **_group_meta(channels, groups),
    )
    second = _Pass("bwd", x)
    dx_sums = _floats(x, samples, second.parts) if sum_dx else None
    launch(
        _group_norm_silu_bwd_kernel,
        second.grid,
        x.device,
        x_ptr=x,
        dy_ptr=dy,
        dtotal_ptr=dtotal,
        stats_ptr=stats,
        slopes_ptr=slopes,
        weight_ptr=weight,
        bias_ptr=bias,
        dx_ptr=dx,
        dx_sums_ptr=dx_sums,
        S=pixels,
        span=second.span,
        stride_xn=x.stride(0),
        stride_dyn=dy.stride(0),
        stride_dtn=first_stride(dtotal),
        SILU=silu,
        **second.meta,
    )
    return [dx, daffine.sum(0)] if dx_sums is None else [dx, daffine.sum(0), dx_sums.sum(1)]
