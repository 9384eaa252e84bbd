"""Kernels between a KAN layer's own tensors and the layouts that the other KAN kernels use.

Packed weights are (outputs, bases + 1, width): the scaled coefficients, then the base weight, with the inputs padded
by zeros to `width`. Packed knots are (inputs, ORDER + knots + ORDER) fp32, with the outer ones repeated.
"""

import triton
import triton.language as tl

from colofast.kernels.kan_basis import as_operand

KNOTS_PER_STEP = tl.constexpr(2048)


@triton.jit
def _edges(
    block: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    BASES: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A block of edges: offsets in the layer's layout and in the packed one, and which exist in each."""
    padded_edge = block.to(tl.int64) * BLOCK_E + tl.arange(0, BLOCK_E)
    o, i = padded_edge // width, padded_edge % width
    return o * inputs + i, o * (BASES + 1) * width + i, (o < outputs) & (i < inputs), o < outputs


@triton.jit
def _pack_knots(
    grid_ptr: tl.tensor,
    knots_ptr: tl.tensor,
    spacing_ptr: tl.tensor,
    inputs: tl.tensor,
    stride_gi: tl.tensor,
    stride_gk: tl.tensor,
    tolerance: tl.tensor,
    BASES: tl.constexpr,
    ORDER: tl.constexpr,
) -> None:
    intervals: tl.constexpr = BASES + ORDER
    padded: tl.constexpr = intervals + 1 + 2 * ORDER
    first = tl.load(grid_ptr).to(tl.float32)
    step = (tl.load(grid_ptr + intervals * stride_gk).to(tl.float32) - first) / intervals
    uneven = tl.zeros((KNOTS_PER_STEP,), tl.int32)
    for start in range(0, inputs * padded, KNOTS_PER_STEP):
        n = tl.minimum(start + tl.arange(0, KNOTS_PER_STEP), inputs * padded - 1)
        k = tl.minimum(tl.maximum(n % padded - ORDER, 0), intervals)
        knot = tl.load(grid_ptr + (n // padded).to(tl.int64) * stride_gi + k * stride_gk).to(tl.float32)
        tl.store(knots_ptr + n, knot)
        uneven |= tl.where(tl.abs(first + k * step - knot) < tolerance * step, 0, 1)
    scale = tl.where(tl.max(uneven) == 0, 1 / step, 0.0)
    tl.store(spacing_ptr, scale)
    tl.store(spacing_ptr + 1, first * scale)


@triton.jit
def _kan_pack_kernel(
    base_ptr: tl.tensor,
    spline_ptr: tl.tensor,
    scaler_ptr: tl.tensor,
    grid_ptr: tl.tensor,
    w_ptr: tl.tensor,
    knots_ptr: tl.tensor,
    spacing_ptr: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    stride_gi: tl.tensor,
    stride_gk: tl.tensor,
    tolerance: tl.tensor,
    BASES: tl.constexpr,
    ORDER: tl.constexpr,
    HAS_SCALER: tl.constexpr,
    ROUND_TO_TF32: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Program 0 packs the knots, and finds whether they are within `tolerance` of an interval of being even."""
    if tl.program_id(0) == 0:
        _pack_knots(grid_ptr, knots_ptr, spacing_ptr, inputs, stride_gi, stride_gk, tolerance, BASES, ORDER)
    else:
        edge, packed, is_edge, is_packed = _edges(tl.program_id(0) - 1, inputs, outputs, width, BASES, BLOCK_E)
        base = tl.load(base_ptr + edge, mask=is_edge, other=0.0).to(tl.float32)
        tl.store(
            w_ptr + packed + BASES * width, as_operand(base, tl.float32) if ROUND_TO_TF32 else base, mask=is_packed
        )
        for start in range(0, BASES, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)[None, :]
            w = tl.load(spline_ptr + edge[:, None] * BASES + k, mask=is_edge[:, None] & (k < BASES), other=0.0)
            w = w.to(tl.float32)
            if HAS_SCALER:
                w *= tl.load(scaler_ptr + edge, mask=is_edge, other=0.0).to(tl.float32)[:, None]
            if ROUND_TO_TF32:
                w = as_operand(w, tl.float32)
            tl.store(w_ptr + packed[:, None] + k * width, w, mask=is_packed[:, None] & (k < BASES))


@triton.jit
def _kan_unpack_kernel(
    dw_ptr: tl.tensor,
    spline_ptr: tl.tensor,
    scaler_ptr: tl.tensor,
    d_base_ptr: tl.tensor,
    d_spline_ptr: tl.tensor,
    d_scaler_ptr: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    BASES: tl.constexpr,
    HAS_SCALER: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """From the gradient of the packed weights to those of the layer's own."""
    edge, packed, is_edge, _ = _edges(tl.program_id(0), inputs, outputs, width, BASES, BLOCK_E)
    tl.store(d_base_ptr + edge, tl.load(dw_ptr + packed + BASES * width, mask=is_edge), mask=is_edge)
    d_scaler = tl.zeros((BLOCK_E,), tl.float32)
    for start in range(0, BASES, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        offsets, mask = edge[:, None] * BASES + k, is_edge[:, None] & (k < BASES)
        dw = tl.load(dw_ptr + packed[:, None] + k * width, mask=mask, other=0.0).to(tl.float32)
        if HAS_SCALER:
            d_scaler += tl.sum(dw * tl.load(spline_ptr + offsets, mask=mask, other=0.0).to(tl.float32), axis=1)
            dw *= tl.load(scaler_ptr + edge, mask=is_edge, other=0.0).to(tl.float32)[:, None]
        tl.store(d_spline_ptr + offsets, dw, mask=mask)
    if HAS_SCALER:
        tl.store(d_scaler_ptr + edge, d_scaler, mask=is_edge)
