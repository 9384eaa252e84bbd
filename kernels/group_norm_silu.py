"""GroupNorm + SiLU on channels-last activations, seen as (N samples, S pixels, C channels).

Each direction takes three kernels: partial sums per channel, a small one that merges them per group, and an
elementwise pass. Only the small one knows about groups, so the large ones load whole vectors at any group width.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import Config, describe, launch, precision_key
from colofast.kernels.tables import tuned


@triton.jit
def _span(
    S: tl.tensor, span: tl.tensor,
    C: tl.constexpr, BLOCK_C: tl.constexpr, REVERSE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's sample, its part of that sample's pixels (index, first, count) and its channels.

    Passes alternate in direction, so that each starts on what the one before it left in L2.
    """
    program = tl.program_id(0)
    if REVERSE:
        program = tl.num_programs(0) - 1 - program
    c_blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    channels = program % c_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    part = (program // c_blocks).to(tl.int64)  # counted over all samples
    parts = tl.cdiv(S, span)
    first = part % parts * span
    return part // parts, part, first, tl.minimum(S - first, span).to(tl.int32), channels


@triton.jit
def _load_channels(ptr: tl.tensor, channels: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + channels, mask=channels < C, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _load_pair(ptr: tl.tensor, row: tl.tensor, channels: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both halves of one row of a (rows, 2, C) table."""
    return _load_channels(ptr + row * 2 * C, channels, C), _load_channels(ptr + row * 2 * C + C, channels, C)


@triton.jit
def _store_pair(
    ptr: tl.tensor, row: tl.tensor, channels: tl.tensor, mask: tl.tensor, first: tl.tensor, second: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(ptr + row * 2 * C + channels, first, mask=mask)
    tl.store(ptr + row * 2 * C + C + channels, second, mask=mask)


@triton.jit
def _tile(
    start: tl.tensor, count: tl.tensor, channels: tl.tensor,
    C: tl.constexpr, BLOCK_S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Offsets from a span's first pixel, and which of them exist."""
    pixels = start + tl.arange(0, BLOCK_S)
    return pixels[:, None] * C + channels[None, :], (pixels < count)[:, None] & (channels < C)[None, :]


@triton.jit
def _group_tile(
    parts_ptr: tl.tensor, sample: tl.tensor, start: tl.tensor, parts: tl.tensor, channels: tl.tensor, live: tl.tensor,
    C: tl.constexpr, BLOCK_P: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Some parts' pairs of sums, for the channels of one group."""
    part = start + tl.arange(0, BLOCK_P)
    mask = (part < parts)[:, None] & live[None, :]
    ptrs = parts_ptr + (sample * parts + part[:, None]) * 2 * C + channels[None, :]
    return tl.load(ptrs, mask=mask, other=0.0), tl.load(ptrs + C, mask=mask, other=0.0), part, mask


@triton.jit
def _group(C: tl.constexpr, GROUPS: tl.constexpr, BLOCK_G: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sample, and the channels of its group."""
    lanes = tl.arange(0, BLOCK_G)
    program = tl.program_id(0)
    return (program // GROUPS).to(tl.int64), program % GROUPS * (C // GROUPS) + lanes, lanes < C // GROUPS


@triton.jit
def _through_silu(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor, centre: tl.tensor, rstd: tl.tensor,
    weight: tl.tensor, bias: tl.tensor,
    SILU: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One tile's normalised input, and the gradient ahead of the activation, which is zero outside `mask`."""
    xhat = (tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32) - centre) * rstd
    dz = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    if SILU:
        z = xhat * weight + bias
        gate = tl.sigmoid(z)
        dz *= gate * (1 + z * (1 - gate))
    return xhat, dz


@triton.jit
def _group_norm_silu_moments_kernel(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, input_bias_ptr: tl.tensor, total_ptr: tl.tensor, parts_ptr: tl.tensor,
    S: tl.tensor, span: tl.tensor, stride_xn: tl.tensor, stride_rn: tl.tensor, stride_bn: tl.tensor,
    C: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each channel's mean and sum of squared deviations over one span. With a residual, also writes the total."""
    sample, part, first, count, channels = _span(S, span, C, BLOCK_C, True)
    x_ptr += sample * stride_xn + first * C
    if residual_ptr is not None:
        residual_ptr += sample * stride_rn + first * C
        total_ptr += (sample * S + first) * C
        if input_bias_ptr is not None:
            input_bias = _load_channels(input_bias_ptr + sample * stride_bn, channels, C)

    # Welford's update, kept per element of the tile so that the loop needs nothing from other threads.
    means = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    for step in tl.range(tl.cdiv(count, BLOCK_S), num_stages=STAGES):
        offsets, mask = _tile(step * BLOCK_S, count, channels, C, BLOCK_S)
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        if residual_ptr is not None:
            x += tl.load(residual_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
            if input_bias_ptr is not None:
                x += input_bias
            total = x.to(total_ptr.dtype.element_ty)
            tl.store(total_ptr + offsets, total, mask=mask)
            x = total.to(tl.float32)  # the next pass normalises the rounded values
        delta = tl.where(mask, x - means, 0.0)
        means += delta * (1.0 / (step + 1))
        squares += delta * (x - means)

    seen = ((count + BLOCK_S - 1 - tl.arange(0, BLOCK_S)) // BLOCK_S).to(tl.float32)[:, None]  # by each row of the tile
    mean = tl.sum(means * seen, 0) / count
    means -= mean[None, :]
    _store_pair(parts_ptr, part, channels, channels < C, mean, tl.sum(squares + seen * means * means, 0), C)


@triton.jit
def _group_norm_silu_stats_kernel(
    parts_ptr: tl.tensor, input_bias_ptr: tl.tensor, stats_ptr: tl.tensor, S: tl.tensor, span: tl.tensor,
    stride_bn: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, GROUPS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_G: tl.constexpr,
) -> None:  # fmt: skip
    """Merges a group's moments into each channel's (centre, rstd). A bias only moves a mean, so it is added here."""
    sample, channels, live = _group(C, GROUPS, BLOCK_G)
    parts = tl.cdiv(S, span)
    input_bias = tl.zeros((BLOCK_G,), tl.float32)
    if input_bias_ptr is not None:
        input_bias = tl.load(input_bias_ptr + sample * stride_bn + channels, mask=live, other=0.0).to(tl.float32)

    # Chan's merge of what has been read so far with the next tile of parts.
    seen, mean, squares = 0.0, 0.0, 0.0
    for start in range(0, parts, BLOCK_P):
        means, part_squares, part, mask = _group_tile(parts_ptr, sample, start, parts, channels, live, C, BLOCK_P)
        counts = tl.where(mask, tl.minimum(S - part.to(tl.int64) * span, span).to(tl.float32)[:, None], 0.0)
        means += input_bias[None, :]
        count = tl.sum(counts)
        tile_mean = tl.sum(means * counts) / count
        means -= tile_mean
        delta, share = tile_mean - mean, count / (seen + count)
        squares += tl.sum(part_squares + counts * means * means) + seen * share * delta * delta
        mean += delta * share
        seen += count
    rstd = 1 / tl.sqrt(squares / seen + eps) + tl.zeros((BLOCK_G,), tl.float32)
    _store_pair(stats_ptr, sample, channels, live, mean - input_bias, rstd.to(tl.float32), C)


@triton.jit
def _group_norm_silu_fwd_kernel(
    x_ptr: tl.tensor, stats_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, S: tl.tensor,
    span: tl.tensor, stride_xn: tl.tensor,
    C: tl.constexpr, SILU: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    sample, _, first, count, channels = _span(S, span, C, BLOCK_C, False)
    x_ptr += sample * stride_xn + first * C
    y_ptr += (sample * S + first) * C
    centre, rstd = _load_pair(stats_ptr, sample, channels, C)
    scale, bias = rstd * _load_channels(weight_ptr, channels, C), _load_channels(bias_ptr, channels, C)
    for start in tl.range(0, count, BLOCK_S, num_stages=STAGES):
        offsets, mask = _tile(start, count, channels, C, BLOCK_S)
        y = (tl.load(x_ptr + offsets, mask=mask).to(tl.float32) - centre) * scale + bias
        if SILU:
            y /= 1 + tl.exp(-y)
        tl.store(y_ptr + offsets, y, mask=mask)


@triton.jit
def _group_norm_silu_bwd_sums_kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, stats_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    parts_ptr: tl.tensor, S: tl.tensor, span: tl.tensor, stride_xn: tl.tensor, stride_dyn: tl.tensor,
    C: tl.constexpr, SILU: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each channel's sums of dz * xhat and of dz over one span, where z = xhat * weight + bias."""
    sample, part, first, count, channels = _span(S, span, C, BLOCK_C, True)
    x_ptr += sample * stride_xn + first * C
    dy_ptr += sample * stride_dyn + first * C
    centre, rstd = _load_pair(stats_ptr, sample, channels, C)
    weight, bias = _load_channels(weight_ptr, channels, C), _load_channels(bias_ptr, channels, C)
    dweight = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    dbias = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    for start in tl.range(0, count, BLOCK_S, num_stages=STAGES):
        offsets, mask = _tile(start, count, channels, C, BLOCK_S)
        xhat, dz = _through_silu(x_ptr, dy_ptr, offsets, mask, centre, rstd, weight, bias, SILU)
        dweight += dz * xhat
        dbias += dz
    _store_pair(parts_ptr, part, channels, channels < C, tl.sum(dweight, 0), tl.sum(dbias, 0), C)


@triton.jit
def _group_norm_silu_bwd_merge_kernel(
    parts_ptr: tl.tensor, weight_ptr: tl.tensor, daffine_ptr: tl.tensor, slopes_ptr: tl.tensor, S: tl.tensor,
    span: tl.tensor,
    C: tl.constexpr, GROUPS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_G: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up one sample's (dweight, dbias), and from them its group's means of dxhat * xhat and of dxhat."""
    sample, channels, live = _group(C, GROUPS, BLOCK_G)
    parts = tl.cdiv(S, span)
    dweight = tl.zeros((BLOCK_G,), tl.float32)
    dbias = tl.zeros((BLOCK_G,), tl.float32)
    for start in range(0, parts, BLOCK_P):
        dweights, dbiases, _, _ = _group_tile(parts_ptr, sample, start, parts, channels, live, C, BLOCK_P)
        dweight += tl.sum(dweights, 0)
        dbias += tl.sum(dbiases, 0)
    _store_pair(daffine_ptr, sample, channels, live, dweight, dbias, C)
    weight = tl.load(weight_ptr + channels, mask=live, other=0.0).to(tl.float32) / S / (C // GROUPS)
    _store_pair(slopes_ptr, sample, channels, live, tl.sum(weight * dweight), tl.sum(weight * dbias), C)


@triton.jit
def _group_norm_silu_bwd_kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, dtotal_ptr: tl.tensor, stats_ptr: tl.tensor, slopes_ptr: tl.tensor,
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, dx_ptr: tl.tensor, dx_sums_ptr: tl.tensor, S: tl.tensor,
    span: tl.tensor, stride_xn: tl.tensor, stride_dyn: tl.tensor, stride_dtn: tl.tensor,
    C: tl.constexpr, SILU: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """dx, and its sum over each span, which is the input bias's gradient."""
    sample, part, first, count, channels = _span(S, span, C, BLOCK_C, False)
    x_ptr += sample * stride_xn + first * C
    dy_ptr += sample * stride_dyn + first * C
    dx_ptr += (sample * S + first) * C
    if dtotal_ptr is not None:
        dtotal_ptr += sample * stride_dtn + first * C
    centre, rstd = _load_pair(stats_ptr, sample, channels, C)
    slope, level = _load_pair(slopes_ptr, sample, channels, C)
    weight, bias = _load_channels(weight_ptr, channels, C), _load_channels(bias_ptr, channels, C)
    dx_sums = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    for start in tl.range(0, count, BLOCK_S, num_stages=STAGES):
        offsets, mask = _tile(start, count, channels, C, BLOCK_S)
        xhat, dz = _through_silu(x_ptr, dy_ptr, offsets, mask, centre, rstd, weight, bias, SILU)
        dx = (dz * weight - xhat * slope - level) * rstd
        if dtotal_ptr is not None:
            dx += tl.load(dtotal_ptr + offsets, mask=mask).to(tl.float32)
        tl.store(dx_ptr + offsets, dx, mask=mask)
        if dx_sums_ptr is not None:
            dx_sums += tl.where(mask, dx, 0.0)
    if dx_sums_ptr is not None:
        tl.store(dx_sums_ptr + part * C + channels, tl.sum(dx_sums, 0), mask=channels < C)


class _Pass:
    """How one of the large kernels divides (N, S, C): each program takes `span` pixels of `BLOCK_C` channels."""

    def __init__(self, name: str, x: Tensor, variant: str = "") -> None:
        samples, pixels, channels = x.shape
        default = {"tile": 2048, "widest": 128, "programs_per_sm": 16, "num_warps": 4, "STAGES": 3}
        config = tuned(f"group_norm_silu_{name}", precision_key(x.dtype) + variant, default, x.device)
        divisor = channels & -channels  # the largest power of two that leaves no lane idle
        block_c = min(divisor if divisor >= 32 else triton.next_power_of_2(channels), config.pop("widest"))
        block_s = config.pop("tile") // block_c
        columns = samples * triton.cdiv(channels, block_c)
        programs = config.pop("programs_per_sm") * describe(x.device).multiprocessors
        # Four tiles pay for a program's set-up; a cap keeps offsets within a span in 32 bits and the last wave short.
        steps = min(max(triton.cdiv(columns * triton.cdiv(pixels, block_s), programs), 4), 64)
        self.span = steps * block_s
        self.parts = triton.cdiv(pixels, self.span)
        self.grid = (columns * self.parts,)
        self.meta: Config = {"C": channels, "BLOCK_S": block_s, "BLOCK_C": block_c, **config}


def _group_meta(channels: int, groups: int) -> Config:
    block_g = triton.next_power_of_2(channels // groups)
    return {"C": channels, "GROUPS": groups, "BLOCK_P": max(1024 // block_g, 1), "BLOCK_G": block_g}


def _floats(x: Tensor, *leading: int) -> Tensor:
    """An fp32 table with a column for each channel of `x`."""
    return x.new_empty((*leading, x.shape[2]), dtype=torch.float32)


def group_norm_silu_fwd(
    x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor | None, residual: Tensor | None,
    groups: int, eps: float, silu: bool,
) -> list[Tensor]:  # fmt: skip
    """[y, (centre, rstd) as (N, 2, C)], followed by the total when there is a residual. Each sample is contiguous."""
    samples, pixels, channels = x.shape
    y, stats = x.new_empty(x.shape), _floats(x, samples, 2)
    total = None if residual is None else x.new_empty(x.shape)
    # The bias goes into the total if one is written, and otherwise only into the statistics.
    early_bias, late_bias = (None, input_bias) if residual is None else (input_bias, None)
    stride_bn = input_bias.stride(0) if input_bias is not None and input_bias.ndim == 2 else 0

    first = _Pass("moments", x, "" if residual is None else " residual")
    parts = _floats(x, samples, first.parts, 2)
    launch(
        _group_norm_silu_moments_kernel, first.grid, x.device, x, residual, early_bias, total, parts,
        pixels, first.span, x.stride(0), 0 if residual is None else residual.stride(0), stride_bn, **first.meta,
    )  # fmt: skip
    launch(
        _group_norm_silu_stats_kernel, (samples * groups,), x.device, parts, late_bias, stats,
        pixels, first.span, stride_bn, eps, **_group_meta(channels, groups),
    )  # fmt: skip
    second, source = _Pass("fwd", x), x if total is None else total
    launch(
        _group_norm_silu_fwd_kernel, second.grid, x.device, source, stats, weight, bias, y,
        pixels, second.span, source.stride(0), SILU=silu, **second.meta,
    )  # fmt: skip
    return [y, stats] if total is None else [y, stats, total]


def group_norm_silu_bwd(
    dy: Tensor, dtotal: Tensor | None, x: Tensor, stats: Tensor, weight: Tensor, bias: Tensor,
    groups: int, silu: bool, sum_dx: bool,
) -> list[Tensor]:  # fmt: skip
    """[dx, (dweight, dbias) in fp32], followed by dx summed over pixels if `sum_dx`. `x` is the total, if any."""
    samples, pixels, channels = x.shape
    dx, daffine, slopes = x.new_empty(x.shape), _floats(x, samples, 2), _floats(x, samples, 2)

    first = _Pass("bwd_sums", x)
    parts = _floats(x, samples, first.parts, 2)
    launch(
        _group_norm_silu_bwd_sums_kernel, first.grid, x.device, x, dy, stats, weight, bias, parts,
        pixels, first.span, x.stride(0), dy.stride(0), SILU=silu, **first.meta,
    )  # fmt: skip
    launch(
        _group_norm_silu_bwd_merge_kernel, (samples * groups,), x.device, parts, weight, daffine, slopes,
        pixels, first.span, **_group_meta(channels, groups),
    )  # fmt: skip
    second = _Pass("bwd", x)
    dx_sums = _floats(x, samples, second.parts) if sum_dx else None
    launch(
        _group_norm_silu_bwd_kernel, second.grid, x.device, x, dy, dtotal, stats, slopes, weight, bias, dx, dx_sums,
        pixels, second.span, x.stride(0), dy.stride(0), 0 if dtotal is None else dtotal.stride(0),
        SILU=silu, **second.meta,
    )  # fmt: skip
    return [dx, daffine.sum(0)] if dx_sums is None else [dx, daffine.sum(0), dx_sums.sum(1)]
