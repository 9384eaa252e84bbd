"""GroupNorm + SiLU forward: each span's moments, each group's statistics, and the output."""

import triton
import triton.language as tl

from colofast.kernels.group_norm_spans import (
    group_tile,
    load_channels,
    load_pair,
    own_group,
    own_span,
    span_tile,
    store_pair,
)


@triton.jit
def _group_norm_silu_moments_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    input_bias_ptr: tl.tensor,
    total_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    S: tl.tensor,
    span: tl.tensor,
    stride_xn: tl.tensor,
    stride_rn: tl.tensor,
    stride_bn: tl.tensor,
    C: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each channel's mean and sum of squared deviations over one span. With a residual, also writes the total."""
    sample, part, first, count, channels = own_span(S, span, C, BLOCK_C, True)
    x_ptr += sample * stride_xn + first * C
    if residual_ptr is not None:
        residual_ptr += sample * stride_rn + first * C
        total_ptr += (sample * S + first) * C
        if input_bias_ptr is not None:
            input_bias = load_channels(input_bias_ptr + sample * stride_bn, channels, C)

    # Welford's update, kept per element of the tile so that the loop needs nothing from other threads.
    means = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    for step in tl.range(tl.cdiv(count, BLOCK_S), num_stages=STAGES):
        offsets, mask = span_tile(step * BLOCK_S, count, channels, C, BLOCK_S)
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
    store_pair(parts_ptr, part, channels, channels < C, mean, tl.sum(squares + seen * means * means, 0), C)


@triton.jit
def _group_norm_silu_stats_kernel(
    parts_ptr: tl.tensor,
    input_bias_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    S: tl.tensor,
    span: tl.tensor,
    stride_bn: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> None:
    """Merges a group's moments into each channel's (centre, rstd). A bias only moves a mean, so it is added here."""
    sample, channels, live = own_group(C, GROUPS, BLOCK_G)
    parts = tl.cdiv(S, span)
    input_bias = tl.zeros((BLOCK_G,), tl.float32)
    if input_bias_ptr is not None:
        input_bias = tl.load(input_bias_ptr + sample * stride_bn + channels, mask=live, other=0.0).to(tl.float32)

    # Chan's merge of what has been read so far with the next tile of parts.
    seen, mean, squares = 0.0, 0.0, 0.0
    for start in range(0, parts, BLOCK_P):
        means, part_squares, part, mask = group_tile(parts_ptr, sample, start, parts, channels, live, C, BLOCK_P)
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
    store_pair(stats_ptr, sample, channels, live, mean - input_bias, rstd.to(tl.float32), C)


@triton.jit
def _group_norm_silu_fwd_kernel(
    x_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    S: tl.tensor,
    span: tl.tensor,
    stride_xn: tl.tensor,
    C: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    sample, _, first, count, channels = own_span(S, span, C, BLOCK_C, False)
    x_ptr += sample * stride_xn + first * C
    y_ptr += (sample * S + first) * C
    centre, rstd = load_pair(stats_ptr, sample, channels, C)
    scale, bias = rstd * load_channels(weight_ptr, channels, C), load_channels(bias_ptr, channels, C)
    for start in tl.range(0, count, BLOCK_S, num_stages=STAGES):
        offsets, mask = span_tile(start, count, channels, C, BLOCK_S)
        y = (tl.load(x_ptr + offsets, mask=mask).to(tl.float32) - centre) * scale + bias
        if SILU:
            y /= 1 + tl.exp(-y)
        tl.store(y_ptr + offsets, y, mask=mask)
