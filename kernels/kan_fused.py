"""The fused KAN kernels: features are built in registers and go straight to the tensor cores.

`w_ptr` is the packed weights, (outputs, bases + 1, width). Each kernel branches once, on whether the knots are even.
Uneven knots differ by input and take many more registers, so that branch works on a thinner slice of x.

Helpers take `x_matrix` and `dy_matrix` as `load_block` does, `weights` as (pointer, outputs, bases, width), and `knots`
as (pointer, spacing, inputs, bases).
"""

import triton
import triton.language as tl

from colofast.kernels.kan_basis import as_operand, basis, load_block, load_spacing, locate, silu, silu_slope

UNEVEN_BLOCK = tl.constexpr(16)


@triton.jit
def _weight_offsets(o: tl.tensor, k: tl.tensor, i: tl.tensor, bases: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (o.to(tl.int64) * (bases + 1) + k) * width + i


@triton.jit
def _load_weights(weights: tl.tuple, o: tl.tensor, k: tl.tensor, i: tl.tensor) -> tl.tensor:
    w_ptr, outputs, bases, width = weights
    return tl.load(w_ptr + _weight_offsets(o, k, i, bases, width), mask=(o < outputs) & (i < width), other=0.0)


@triton.jit
def _add_product(acc: tl.tensor, features: tl.tensor, w: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(as_operand(features, w.dtype), w, acc, input_precision=PRECISION)


@triton.jit
def _store_y(
    x_matrix: tl.tuple,
    weights: tl.tuple,
    knots: tl.tuple,
    y_ptr: tl.tensor,
    m: tl.tensor,
    o: tl.tensor,
    ORDER: tl.constexpr,
    EVEN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_I: tl.constexpr,
) -> None:
    knots_ptr, spacing, inputs, bases = knots
    rows, outputs, width = x_matrix[2], weights[1], weights[3]
    y = tl.zeros((m.shape[0], o.shape[1]), tl.float32)
    for start in range(0, width, BLOCK_I):
        i = start + tl.arange(0, BLOCK_I)
        x = load_block(x_matrix, m, i[None, :]).to(tl.float32)
        y = _add_product(y, silu(x), _load_weights(weights, o, bases, i[:, None]), PRECISION)
        located = locate(x, i[None, :], knots_ptr, inputs, bases, ORDER, EVEN, False)
        for k in range(bases):
            w = _load_weights(weights, o, k, i[:, None])
            y = _add_product(y, basis(located, k, spacing, ORDER, EVEN, False), w, PRECISION)
    tl.store(y_ptr + m.to(tl.int64) * outputs + o, y, mask=(m < rows) & (o < outputs))


@triton.jit(do_not_specialize=["rows", "bases"])
def _kan_fused_fwd_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    knots_ptr: tl.tensor,
    spacing_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    bases: tl.tensor,
    width: tl.tensor,
    stride_xm: tl.tensor,
    ORDER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_O: tl.constexpr,
) -> None:
    output_blocks = tl.cdiv(outputs, BLOCK_O)
    first_m = tl.program_id(0) // output_blocks * BLOCK_M
    o = (tl.program_id(0) % output_blocks * BLOCK_O + tl.arange(0, BLOCK_O))[None, :]
    even, spacing = load_spacing(spacing_ptr)
    x_matrix = (x_ptr, stride_xm, rows, inputs)
    weights, knots = (w_ptr, outputs, bases, width), (knots_ptr, spacing, inputs, bases)
    if even:
        m = first_m + tl.arange(0, BLOCK_M)[:, None]
        _store_y(x_matrix, weights, knots, y_ptr, m, o, ORDER, True, PRECISION, BLOCK_I)
    else:
        for start_m in range(first_m, tl.minimum(first_m + BLOCK_M, rows), BLOCK_M // 2):
            m = start_m + tl.arange(0, BLOCK_M // 2)[:, None]
            _store_y(x_matrix, weights, knots, y_ptr, m, o, ORDER, False, PRECISION, UNEVEN_BLOCK)


@triton.jit
def _feature_gradient(
    dy_matrix: tl.tuple,
    weights: tl.tuple,
    m: tl.tensor,
    k: tl.tensor,
    i: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_O: tl.constexpr,
) -> tl.tensor:
    outputs = weights[1]
    acc = tl.zeros((m.shape[0], i.shape[1]), tl.float32)
    for start in range(0, outputs, BLOCK_O):
        o = start + tl.arange(0, BLOCK_O)
        dy = load_block(dy_matrix, m, o[None, :])
        acc = tl.dot(dy, _load_weights(weights, o[:, None], k, i), acc, input_precision=PRECISION)
    return acc


@triton.jit
def _store_dx(
    x_matrix: tl.tuple,
    dy_matrix: tl.tuple,
    weights: tl.tuple,
    knots: tl.tuple,
    dx_ptr: tl.tensor,
    m: tl.tensor,
    i: tl.tensor,
    ORDER: tl.constexpr,
    EVEN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_O: tl.constexpr,
) -> None:
    knots_ptr, spacing, inputs, bases = knots
    rows = x_matrix[2]
    x = load_block(x_matrix, m, i).to(tl.float32)
    dx = _feature_gradient(dy_matrix, weights, m, bases, i, PRECISION, BLOCK_O)
    if EVEN:
        x += dx * 0  # moves x to the accumulator's layout here; Triton would otherwise move every slope
    dx *= silu_slope(x)
    located = locate(x, i, knots_ptr, inputs, bases, ORDER, EVEN, True)
    for k in tl.range(bases, flatten=True):  # flattened, so that the next basis's loads overlap this one's slope
        d_basis = _feature_gradient(dy_matrix, weights, m, k, i, PRECISION, BLOCK_O)
        dx += d_basis * basis(located, k, spacing, ORDER, EVEN, True)
    tl.store(dx_ptr + m.to(tl.int64) * inputs + i, dx, mask=(m < rows) & (i < inputs))


@triton.jit(do_not_specialize=["rows", "bases"])
def _kan_fused_dx_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    w_ptr: tl.tensor,
    knots_ptr: tl.tensor,
    spacing_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    bases: tl.tensor,
    width: tl.tensor,
    stride_xm: tl.tensor,
    stride_dym: tl.tensor,
    ORDER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_O: tl.constexpr,
) -> None:
    input_blocks = tl.cdiv(width, BLOCK_I)
    first_m, first_i = tl.program_id(0) // input_blocks * BLOCK_M, tl.program_id(0) % input_blocks * BLOCK_I
    even, spacing = load_spacing(spacing_ptr)
    x_matrix, dy_matrix = (x_ptr, stride_xm, rows, inputs), (dy_ptr, stride_dym, rows, outputs)
    weights, knots = (w_ptr, outputs, bases, width), (knots_ptr, spacing, inputs, bases)
    if even:
        m, i = first_m + tl.arange(0, BLOCK_M)[:, None], first_i + tl.arange(0, BLOCK_I)[None, :]
        _store_dx(x_matrix, dy_matrix, weights, knots, dx_ptr, m, i, ORDER, True, PRECISION, BLOCK_O)
    else:
        for start_m in range(first_m, tl.minimum(first_m + BLOCK_M, rows), BLOCK_M // 2):
            for start_i in range(first_i, tl.minimum(first_i + BLOCK_I, width), UNEVEN_BLOCK):
                m, i = start_m + tl.arange(0, BLOCK_M // 2)[:, None], start_i + tl.arange(0, UNEVEN_BLOCK)[None, :]
                _store_dx(x_matrix, dy_matrix, weights, knots, dx_ptr, m, i, ORDER, False, PRECISION, BLOCK_O)


@triton.jit
def _sum_over_rows(
    x_matrix: tl.tuple,
    dy_matrix: tl.tuple,
    knots: tl.tuple,
    k: tl.tensor,
    i: tl.tensor,
    o: tl.tensor,
    first: tl.tensor,
    ORDER: tl.constexpr,
    EVEN: tl.constexpr,
    SILU: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """Over the rows from `first` to the matrices' last."""
    knots_ptr, spacing, inputs, bases = knots
    last = x_matrix[2]
    acc = tl.zeros((o.shape[0], i.shape[1]), tl.float32)
    for start in range(first, last, BLOCK_M):
        m = start + tl.arange(0, BLOCK_M)
        x = load_block(x_matrix, m[:, None], i).to(tl.float32)
        if SILU:
            features = silu(x)
        else:
            located = locate(x, i, knots_ptr, inputs, bases, ORDER, EVEN, False)
            features = basis(located, k, spacing, ORDER, EVEN, False)
        dy = load_block(dy_matrix, m[None, :], o)  # transposed: (outputs, rows)
        acc = tl.dot(dy, as_operand(features, dy.dtype), acc, input_precision=PRECISION)
    return acc


@triton.jit(do_not_specialize=["rows", "bases"])
def _kan_fused_dw_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    knots_ptr: tl.tensor,
    spacing_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    bases: tl.tensor,
    width: tl.tensor,
    stride_xm: tl.tensor,
    stride_dym: tl.tensor,
    rows_per_part: tl.tensor,
    ORDER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_I: tl.constexpr,
    BLOCK_O: tl.constexpr,
) -> None:
    """One feature's gradient over one part of the rows, into (parts, outputs, bases + 1, width)."""
    k, block = tl.program_id(0) % (bases + 1), tl.program_id(0) // (bases + 1)  # neighbours share x and dy in L2
    output_blocks = tl.cdiv(outputs, BLOCK_O)
    i = (block // output_blocks * BLOCK_I + tl.arange(0, BLOCK_I))[None, :]
    o = (block % output_blocks * BLOCK_O + tl.arange(0, BLOCK_O))[:, None]
    first = tl.program_id(1) * rows_per_part
    last = first + tl.minimum(rows_per_part, rows - first)
    even, spacing = load_spacing(spacing_ptr)
    x_matrix, dy_matrix = (x_ptr, stride_xm, last, inputs), (dy_ptr, stride_dym, last, outputs)
    knots = (knots_ptr, spacing, inputs, bases)
    if k == bases:
        dw = _sum_over_rows(x_matrix, dy_matrix, knots, k, i, o, first, ORDER, True, True, PRECISION, BLOCK_M)
    elif even:
        dw = _sum_over_rows(x_matrix, dy_matrix, knots, k, i, o, first, ORDER, True, False, PRECISION, BLOCK_M)
    else:
        dw = _sum_over_rows(x_matrix, dy_matrix, knots, k, i, o, first, ORDER, False, False, PRECISION, UNEVEN_BLOCK)
    offsets = _weight_offsets(tl.program_id(1) * outputs + o, k, i, bases, width)
    tl.store(parts_ptr + offsets, dw, mask=(o < outputs) & (i < width))
