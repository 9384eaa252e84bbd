"""Device helpers of the KAN kernels: one feature of x, or its slope, in registers.

An input has `bases + 1` features: its B-splines, then SiLU. `knots_ptr` and `spacing_ptr` come from `pack`.
Whether the knots are even is found on the device, and each kernel holds the formulas for both cases.
So nothing waits for the host, and no captured graph goes stale when the knots move.
"""

import triton
import triton.language as tl


@triton.jit
def load_spacing(spacing_ptr: tl.tensor) -> tuple[tl.tensor, tl.tuple]:
    """Whether the knots are even, and (scale, shift) such that x * scale - shift counts intervals from the first."""
    scale = tl.load(spacing_ptr)
    return scale > 0, (scale, tl.load(spacing_ptr + 1))


@triton.jit
def load_block(matrix: tl.tuple, m: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`matrix` is (pointer, row stride, rows, columns), and reads as zero past its edges."""
    ptr, stride, rows, columns = matrix
    return tl.load(ptr + m.to(tl.int64) * stride + column, mask=(m < rows) & (column < columns), other=0.0)


@triton.jit
def as_operand(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds fp32 for `tl.dot`. Tensor cores would truncate it to TF32, which is biased."""
    if dtype == tl.float32:
        rounded = ((value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        value = tl.where(value == value, rounded, value)
    return value.to(dtype)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    gate = tl.sigmoid(x)
    return gate * (1 + x * (1 - gate))


@triton.jit
def _de_boor(
    x: tl.tensor, knots_ptr: tl.tensor, intervals: tl.tensor, ORDER: tl.constexpr, SLOPE: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """The interval that holds x, then the bases (or slopes) that are not zero there, last first. Any knots will do."""
    interval = tl.zeros(x.shape, tl.int32)
    remaining = intervals
    while remaining > 1:  # a binary search that stays in range whatever x and the knots hold
        middle = interval + remaining // 2
        interval = tl.where(x >= tl.load(knots_ptr + middle), middle, interval)
        remaining -= remaining // 2
    knots_ptr += interval
    inside = (x >= tl.load(knots_ptr)) & (x < tl.load(knots_ptr + 1))

    terms = (tl.where(inside, 1.0, 0.0),)
    for order in tl.static_range(1, ORDER + 1):  # each basis of one order is shared out between two of the next
        carried = tl.zeros(x.shape, tl.float32)
        raised = ()  # type: tuple[tl.tensor, ...]
        for n in tl.static_range(order):
            low, high = tl.load(knots_ptr - n), tl.load(knots_ptr + (order - n))
            share = terms[n] / tl.where(inside, high - low, 1.0)
            if SLOPE and order == ORDER:
                raised += (carried + ORDER * share,)
                carried = -ORDER * share
            else:
                raised += (carried + (x - low) * share,)
                carried = (high - x) * share
        terms = raised + (carried,)  # noqa: RUF005 (Triton has no starred expressions)
    return interval, terms


@triton.jit
def _ramp(offset: tl.tensor, reach: tl.constexpr, gain: tl.constexpr) -> tl.tensor:
    return tl.maximum(reach * gain - gain * tl.abs(offset), 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _bell(offset: tl.tensor, ORDER: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    """The B-spline on unit intervals at `offset` from its centre. With d = |offset|, and + for the positive part:

    order 2 is ((3/2 - d)+² - 3 (1/2 - d)+²) / 2, and order 3 is ((2 - d)+³ - 4 (1 - d)+³) / 6.
    Each constant factor is folded into its ramp, as a root, where it is free.
    """
    if ORDER == 2 and SLOPE:
        result = _ramp(offset, 1.5, 1.0) - _ramp(offset, 0.5, 3.0)
    elif ORDER == 2:
        outer, inner = _ramp(offset, 1.5, 0.5**0.5), _ramp(offset, 0.5, 1.5**0.5)
        result = outer * outer - inner * inner
    elif SLOPE:
        outer, inner = _ramp(offset, 2.0, 0.5**0.5), _ramp(offset, 1.0, 2.0**0.5)
        result = outer * outer - inner * inner
    else:
        outer, inner = _ramp(offset, 2.0, (1 / 6) ** (1 / 3)), _ramp(offset, 1.0, (4 / 6) ** (1 / 3))
        result = outer * outer * outer - inner * inner * inner
    if SLOPE:
        result = tl.where(offset < 0, result, -result)
    return result


@triton.jit
def locate(
    x: tl.tensor,
    i: tl.tensor,
    knots_ptr: tl.tensor,
    inputs: tl.tensor,
    bases: tl.tensor,
    ORDER: tl.constexpr,
    EVEN: tl.constexpr,
    SLOPE: tl.constexpr,
) -> tl.tensor:
    """What all the bases of x (of the inputs `i`) have in common, for `basis`. They are NaN where x is not finite."""
    if EVEN:
        located = x + x * 0
    else:
        knots_ptr += tl.minimum(i, inputs - 1) * (bases + 3 * ORDER + 1) + ORDER
        interval, terms = _de_boor(x, knots_ptr, bases + ORDER, ORDER, SLOPE)
        located = interval, terms, x * 0
    return located


@triton.jit
def basis(
    located: tl.tensor, k: tl.tensor, spacing: tl.tuple, ORDER: tl.constexpr, EVEN: tl.constexpr, SLOPE: tl.constexpr
) -> tl.tensor:
    """Basis `k`, or its slope."""
    if EVEN:
        scale, shift = spacing
        result = _bell(located * scale - (shift + k + (ORDER + 1) / 2), ORDER, SLOPE)
        if SLOPE:
            result *= scale
    else:
        interval, terms, result = located
        for n in tl.static_range(ORDER + 1):
            result = tl.where(interval == k + n, terms[n], result)
    return result
