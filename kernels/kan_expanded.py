"""The KAN kernels for wide layers: features go through memory, (rows, bases + 1, width), and cuBLAS multiplies them."""

import triton
import triton.language as tl

from colofast.kernels.kan_basis import basis, load_block, load_spacing, locate, silu, silu_slope

# Uneven knots take many more registers for each x, so that branch does its tile in slices.
UNEVEN_SLICES = tl.constexpr(4)


@triton.jit
def _visit_features(
    x_matrix: tl.tuple,
    layer: tl.tuple,
    features_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    m: tl.tensor,
    i: tl.tensor,
    ORDER: tl.constexpr,
    EVEN: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    rows, inputs = x_matrix[2], x_matrix[3]
    knots_ptr, spacing, bases, width = layer
    features_ptr += m.to(tl.int64) * (bases + 1) * width + i
    mask = (m < rows) & (i < width)
    x = load_block(x_matrix, m, i).to(tl.float32)
    located = locate(x, i, knots_ptr, inputs, bases, ORDER, EVEN, SLOPE)
    if SLOPE:
        dx = tl.load(features_ptr + bases * width, mask=mask, other=0.0).to(tl.float32) * silu_slope(x)
        for k in tl.range(bases, loop_unroll_factor=4):  # unrolled to keep several loads in flight
            d_basis = tl.load(features_ptr + k * width, mask=mask, other=0.0).to(tl.float32)
            dx += d_basis * basis(located, k, spacing, ORDER, EVEN, SLOPE)
        tl.store(dx_ptr + m.to(tl.int64) * inputs + i, dx, mask=(m < rows) & (i < inputs))
    else:
        tl.store(features_ptr + bases * width, silu(x), mask=mask)
        for k in range(bases):
            tl.store(features_ptr + k * width, basis(located, k, spacing, ORDER, EVEN, SLOPE), mask=mask)


@triton.jit(do_not_specialize=["rows", "bases"])
def _kan_expanded_kernel(
    x_ptr: tl.tensor,
    knots_ptr: tl.tensor,
    spacing_ptr: tl.tensor,
    features_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    bases: tl.tensor,
    width: tl.tensor,
    stride_xm: tl.tensor,
    ORDER: tl.constexpr,
    SLOPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_I: tl.constexpr,
) -> None:
    """Expands x to its features or, with SLOPE, contracts the features' gradient to dx."""
    input_blocks = tl.cdiv(width, BLOCK_I)
    first = tl.program_id(0) // input_blocks * BLOCK_M
    i = (tl.program_id(0) % input_blocks * BLOCK_I + tl.arange(0, BLOCK_I))[None, :]
    even, spacing = load_spacing(spacing_ptr)
    x_matrix, layer = (x_ptr, stride_xm, rows, inputs), (knots_ptr, spacing, bases, width)
    if even:
        m = first + tl.arange(0, BLOCK_M)[:, None]
        _visit_features(x_matrix, layer, features_ptr, dx_ptr, m, i, ORDER, True, SLOPE)
    else:
        SLICE: tl.constexpr = BLOCK_M // UNEVEN_SLICES
        for start in range(first, tl.minimum(first + BLOCK_M, rows), SLICE):
            m = start + tl.arange(0, SLICE)[:, None]
            _visit_features(x_matrix, layer, features_ptr, dx_ptr, m, i, ORDER, False, SLOPE)
