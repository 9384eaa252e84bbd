"""GroupNorm + SiLU backward: each span's sums, their merge for each group, and dx."""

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
def _through_silu(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    centre: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    SILU: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One tile's normalised input, and the gradient ahead of the activation, which is zero outside `mask`."""
    xhat = (tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32) - centre) * rstd
    dz = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    if SILU:
        z = xhat * weight + bias
        gate = tl.sigmoid(z)
        dz *= gate * (1 + z * (1 - gate))
    return xhat, dz


@triton.jit
def _group_norm_silu_bwd_sums_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    S: tl.tensor,
    span: tl.tensor,
    stride_xn: tl.tensor,
    stride_dyn: tl.tensor,
    C: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each channel's sums of dz * xhat and of dz over one span, where z = xhat * weight + bias."""
    sample, part, first, count, channels = own_span(S, span, C, BLOCK_C, True)
    x_ptr += sample * stride_xn + first * C
    dy_ptr += sample * stride_dyn + first * C
    centre, rstd = load_pair(stats_ptr, sample, channels, C)
    weight, bias = load_channels(weight_ptr, channels, C), load_channels(bias_ptr, channels, C)
    dweight = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    dbias = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    for start in tl.range(0, count, BLOCK_S, num_stages=STAGES):
        offsets, mask = span_tile(start, count, channels, C, BLOCK_S)
        xhat, dz = _through_silu(x_ptr, dy_ptr, offsets, mask, centre, rstd, weight, bias, SILU)
        dweight += dz * xhat
        dbias += dz
    store_pair(parts_ptr, part, channels, channels < C, tl.sum(dweight, 0), tl.sum(dbias, 0), C)


@triton.jit
def _group_norm_silu_bwd_merge_kernel(
    parts_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    daffine_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    S: tl.tensor,
    span: tl.tensor,
    C: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> None:
    """Adds up one sample's (dweight, dbias), and from them its group's means of dxhat * xhat and of dxhat."""
    sample, channels, live = own_group(C, GROUPS, BLOCK_G)
    parts = tl.cdiv(S, span)
    dweight = tl.zeros((BLOCK_G,), tl.float32)
    dbias = tl.zeros((BLOCK_G,), tl.float32)
    for start in range(0, parts, BLOCK_P):
        dweights, dbiases, _, _ = group_tile(parts_ptr, sample, start, parts, channels, live, C, BLOCK_P)
        dweight += tl.sum(dweights, 0)
        dbias += tl.sum(dbiases, 0)
    store_pair(daffine_ptr, sample, channels, live, dweight, dbias, C)
    weight = tl.load(weight_ptr + channels, mask=live, other=0.0).to(tl.float32) / S / (C // GROUPS)
    store_pair(slopes_ptr, sample, channels, live, tl.sum(weight * dweight), tl.sum(weight * dbias), C)


@triton.jit
def _group_norm_silu_bwd_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dtotal_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dx_sums_ptr: tl.tensor,
    S: tl.tensor,
    span: tl.tensor,
    stride_xn: tl.tensor,
    stride_dyn: tl.tensor,
    stride_dtn: tl.tensor,
    C: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """dx, and its sum over each span, which is the input bias's gradient."""
    sample, part, first, count, channels = own_span(S, span, C, BLOCK_C, False)
    x_ptr += sample * stride_xn + first * C
    dy_ptr += sample * stride_dyn + first * C
    dx_ptr += (sample * S + first) * C
    if dtotal_ptr is not None:
        dtotal_ptr += sample * stride_dtn + first * C
    centre, rstd = load_pair(stats_ptr, sample, channels, C)
    slope, level = load_pair(slopes_ptr, sample, channels, C)
    weight, bias = load_channels(weight_ptr, channels, C), load_channels(bias_ptr, channels, C)
    dx_sums = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    for start in tl.range(0, count, BLOCK_S, num_stages=STAGES):
        offsets, mask = span_tile(start, count, channels, C, BLOCK_S)
        xhat, dz = _through_silu(x_ptr, dy_ptr, offsets, mask, centre, rstd, weight, bias, SILU)
        dx = (dz * weight - xhat * slope - level) * rstd
        if dtotal_ptr is not None:
            dx += tl.load(dtotal_ptr + offsets, mask=mask).to(tl.float32)
        tl.store(dx_ptr + offsets, dx, mask=mask)
        if dx_sums_ptr is not None:
            dx_sums += tl.where(mask, dx, 0.0)
    if dx_sums_ptr is not None:
        tl.store(dx_sums_ptr + part * C + channels, tl.sum(dx_sums, 0), mask=channels < C)
