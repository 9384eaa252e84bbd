"""The fused KAN kernels: features are built in registers and go straight to the tensor cores.

`w_ptr` is the packed weights, (outputs, bases + 1, width). Each kernel branches once, on whether the knots are even.
Uneven knots differ by input and take many more registers, so that branch works on a thinner slice of x.
"""

import triton
import triton.language as tl

from colofast.kernels.kan_basis import as_operand, basis, load_spacing, load_x, locate, silu, silu_slope

UNEVEN_BLOCK = tl.constexpr(16)


@triton.jit
def _load_dy(
    dy_ptr: tl.tensor, stride_dym: tl.tensor, m: tl.tensor, o: tl.tensor, rows: tl.tensor, outputs: tl.tensor
) -> tl.tensor:
    return tl.load(dy_ptr + m.to(tl.int64) * stride_dym + o, mask=(m < rows) & (o < outputs), other=0.0)


@triton.jit
def _weight_offsets(o: tl.tensor, k: tl.tensor, i: tl.tensor, bases: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (o.to(tl.int64) * (bases + 1) + k) * width + i


@triton.jit
def _load_weights(
    w_ptr: tl.tensor, o: tl.tensor, k: tl.tensor, i: tl.tensor, outputs: tl.tensor, bases: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return tl.load(w_ptr + _weight_offsets(o, k, i, bases, width), mask=(o < outputs) & (i < width), other=0.0)


@triton.jit
def _add_product(acc: tl.tensor, features: tl.tensor, w: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(as_operand(features, w.dtype), w, acc, input_precision=PRECISION)


@triton.jit
def _store_y(
    x_ptr: tl.tensor, w_ptr: tl.tensor, knots_ptr: tl.tensor, spacing: tl.tuple, y_ptr: tl.tensor, m: tl.tensor,
    o: tl.tensor, rows: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, bases: tl.tensor, width: tl.tensor,
    stride_xm: tl.tensor,
    ORDER: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr, BLOCK_I: tl.constexpr,
) -> None:  # fmt: skip
    y = tl.zeros((m.shape[0], o.shape[1]), tl.float32)
    for start in range(0, width, BLOCK_I):
        i = start + tl.arange(0, BLOCK_I)
        x = load_x(x_ptr, stride_xm, m, i[None, :], rows, inputs)
        y = _add_product(y, silu(x), _load_weights(w_ptr, o, bases, i[:, None], outputs, bases, width), PRECISION)
        located = locate(x, i[None, :], knots_ptr, inputs, bases, ORDER, EVEN, False)
        for k in range(bases):
            w = _load_weights(w_ptr, o, k, i[:, None], outputs, bases, width)
            y = _add_product(y, basis(located, k, spacing, ORDER, EVEN, False), w, PRECISION)
    tl.store(y_ptr + m.to(tl.int64) * outputs + o, y, mask=(m < rows) & (o < outputs))


@triton.jit(do_not_specialize=["rows", "bases"])
def _kan_fused_fwd_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, knots_ptr: tl.tensor, spacing_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.tensor,
    inputs: tl.tensor, outputs: tl.tensor, bases: tl.tensor, width: tl.tensor, stride_xm: tl.tensor,
    ORDER: tl.constexpr, PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_O: tl.constexpr,
) -> None:  # fmt: skip
    output_blocks = tl.cdiv(outputs, BLOCK_O)
    first_m = tl.program_id(0) // output_blocks * BLOCK_M
    o = (tl.program_id(0) % output_blocks * BLOCK_O + tl.arange(0, BLOCK_O))[None, :]
    even, spacing = load_spacing(spacing_ptr)
    if even:
        _store_y(
            x_ptr, w_ptr, knots_ptr, spacing, y_ptr, first_m + tl.arange(0, BLOCK_M)[:, None], o,
            rows, inputs, outputs, bases, width, stride_xm, ORDER, True, PRECISION, BLOCK_I,
        )  # fmt: skip
    else:
        for start_m in range(first_m, tl.minimum(first_m + BLOCK_M, rows), BLOCK_M // 2):
            _store_y(
                x_ptr, w_ptr, knots_ptr, spacing, y_ptr, start_m + tl.arange(0, BLOCK_M // 2)[:, None], o,
                rows, inputs, outputs, bases, width, stride_xm, ORDER, False, PRECISION, UNEVEN_BLOCK,
            )  # fmt: skip


@triton.jit
def _feature_gradient(
    dy_ptr: tl.tensor, w_ptr: tl.tensor, m: tl.tensor, k: tl.tensor, i: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
    bases: tl.tensor, width: tl.tensor, stride_dym: tl.tensor,
    PRECISION: tl.constexpr, BLOCK_O: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    acc = tl.zeros((m.shape[0], i.shape[1]), tl.float32)
    for start in range(0, outputs, BLOCK_O):
        o = start + tl.arange(0, BLOCK_O)
        dy = _load_dy(dy_ptr, stride_dym, m, o[None, :], rows, outputs)
        acc = tl.dot(dy, _load_weights(w_ptr, o[:, None], k, i, outputs, bases, width), acc, input_precision=PRECISION)
    return acc


@triton.jit
def _store_dx(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, w_ptr: tl.tensor, knots_ptr: tl.tensor, spacing: tl.tuple, dx_ptr: tl.tensor,
    m: tl.tensor, i: tl.tensor, rows: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, bases: tl.tensor,
    width: tl.tensor, stride_xm: tl.tensor, stride_dym: tl.tensor,
    ORDER: tl.constexpr, EVEN: tl.constexpr, PRECISION: tl.constexpr, BLOCK_O: tl.constexpr,
) -> None:  # fmt: skip
    x = load_x(x_ptr, stride_xm, m, i, rows, inputs)
    dx = _feature_gradient(dy_ptr, w_ptr, m, bases, i, rows, outputs, bases, width, stride_dym, PRECISION, BLOCK_O)
    if EVEN:
        x += dx * 0  # moves x to the accumulator's layout here; Triton would otherwise move every slope
    dx *= silu_slope(x)
    located = locate(x, i, knots_ptr, inputs, bases, ORDER, EVEN, True)
    for k in tl.range(bases, flatten=True):  # flattened, so that the next basis's loads overlap this one's slope
        d_basis = _feature_gradient(dy_ptr, w_ptr, m, k, i, rows, outputs, bases, width, stride_dym, PRECISION, BLOCK_O)
        dx += d_basis * basis(located, k, spacing, ORDER, EVEN, True)
    tl.store(dx_ptr + m.to(tl.int64) * inputs + i, dx, mask=(m < rows) & (i < inputs))


@triton.jit(do_not_specialize=["rows", "bases"])
def _kan_fused_dx_kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, w_ptr: tl.tensor, knots_ptr: tl.tensor, spacing_ptr: tl.tensor,
    dx_ptr: tl.tensor, rows: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, bases: tl.tensor, width: tl.tensor,
    stride_xm: tl.tensor, stride_dym: tl.tensor,
    ORDER: tl.constexpr, PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_O: tl.constexpr,
) -> None:  # fmt: skip
    input_blocks = tl.cdiv(width, BLOCK_I)
    first_m, first_i = tl.program_id(0) // input_blocks * BLOCK_M, tl.program_id(0) % input_blocks * BLOCK_I
    even, spacing = load_spacing(spacing_ptr)
    if even:
        _store_dx(
            x_ptr, dy_ptr, w_ptr, knots_ptr, spacing, dx_ptr,
            first_m + tl.arange(0, BLOCK_M)[:, None], first_i + tl.arange(0, BLOCK_I)[None, :],
            rows, inputs, outputs, bases, width, stride_xm, stride_dym, ORDER, True, PRECISION, BLOCK_O,
        )  # fmt: skip
    else:
        for start_m in range(first_m, tl.minimum(first_m + BLOCK_M, rows), BLOCK_M // 2):
            for start_i in range(first_i, tl.minimum(first_i + BLOCK_I, width), UNEVEN_BLOCK):
                _store_dx(
                    x_ptr, dy_ptr, w_ptr, knots_ptr, spacing, dx_ptr,
                    start_m + tl.arange(0, BLOCK_M // 2)[:, None], start_i + tl.arange(0, UNEVEN_BLOCK)[None, :],
                    rows, inputs, outputs, bases, width, stride_xm, stride_dym, ORDER, False, PRECISION, BLOCK_O,
                )  # fmt: skip


@triton.jit
def _sum_over_rows(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, knots_ptr: tl.tensor, spacing: tl.tuple, k: tl.tensor, i: tl.tensor,
    o: tl.tensor, first: tl.tensor, last: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, bases: tl.tensor,
    stride_xm: tl.tensor, stride_dym: tl.tensor,
    ORDER: tl.constexpr, EVEN: tl.constexpr, SILU: tl.constexpr, PRECISION: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    acc = tl.zeros((o.shape[0], i.shape[1]), tl.float32)
    for start in range(first, last, BLOCK_M):
        m = start + tl.arange(0, BLOCK_M)
        x = load_x(x_ptr, stride_xm, m[:, None], i, last, inputs)
        if SILU:
            features = silu(x)
        else:
            located = locate(x, i, knots_ptr, inputs, bases, ORDER, EVEN, False)
            features = basis(located, k, spacing, ORDER, EVEN, False)
        dy = _load_dy(dy_ptr, stride_dym, m[None, :], o, last, outputs)  # transposed: (outputs, rows)
        acc = tl.dot(dy, as_operand(features, dy.dtype), acc, input_precision=PRECISION)
    return acc


@triton.jit(do_not_specialize=["rows", "bases"])
def _kan_fused_dw_kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, knots_ptr: tl.tensor, spacing_ptr: tl.tensor, parts_ptr: tl.tensor,
    rows: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, bases: tl.tensor, width: tl.tensor, stride_xm: tl.tensor,
    stride_dym: tl.tensor, rows_per_part: tl.tensor,
    ORDER: tl.constexpr, PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_O: tl.constexpr,
) -> None:  # fmt: skip
    """One feature's gradient over one part of the rows, into (parts, outputs, bases + 1, width)."""
    k, block = tl.program_id(0) % (bases + 1), tl.program_id(0) // (bases + 1)  # neighbours share x and dy in L2
    output_blocks = tl.cdiv(outputs, BLOCK_O)
    i = (block // output_blocks * BLOCK_I + tl.arange(0, BLOCK_I))[None, :]
    o = (block % output_blocks * BLOCK_O + tl.arange(0, BLOCK_O))[:, None]
    first = tl.program_id(1) * rows_per_part
    last = first + tl.minimum(rows_per_part, rows - first)
    even, spacing = load_spacing(spacing_ptr)
    if k == bases:
        dw = _sum_over_rows(
            x_ptr, dy_ptr, knots_ptr, spacing, k, i, o, first, last, inputs, outputs, bases, stride_xm, stride_dym,
            ORDER, True, True, PRECISION, BLOCK_M,
        )  # fmt: skip
    elif even:
        dw = _sum_over_rows(
            x_ptr, dy_ptr, knots_ptr, spacing, k, i, o, first, last, inputs, outputs, bases, stride_xm, stride_dym,
            ORDER, True, False, PRECISION, BLOCK_M,
        )  # fmt: skip
    else:
        dw = _sum_over_rows(
            x_ptr, dy_ptr, knots_ptr, spacing, k, i, o, first, last, inputs, outputs, bases, stride_xm, stride_dym,
            ORDER, False, False, PRECISION, UNEVEN_BLOCK,
        )  # fmt: skip
    offsets = _weight_offsets(tl.program_id(1) * outputs + o, k, i, bases, width)
    tl.store(parts_ptr + offsets, dw, mask=(o < outputs) & (i < width))
