"""`kan_linear` on a CPU, through the C++ kernels in `colofast._C`. They compute in fp32 whatever the dtype."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

try:
    _C: Any = import_module("colofast._C")
    MISSING: str | None = None
except ImportError as error:
    _C = None
    MISSING = f"the C++ extension did not load ({error}); reinstall colofast with GCC or Clang on the path"

INSTRUCTION_SET: str | None = _C and _C.INSTRUCTION_SET
"""The kernels in use: "avx512", "avx2" or "portable". None where they are absent, and `MISSING` then says why."""


def native_obstacle(x: Tensor, bases: int) -> str | None:
    """Why the C++ kernels cannot take `x`."""
    if MISSING:
        return MISSING
    if not x.is_cpu or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it takes float32, float16 or bfloat16 on a CPU, not {x.dtype} on {x.device}"
    return f"it takes up to {_C.MAX_BASES} bases, not {bases}" if bases > _C.MAX_BASES else None


def _as_array(tensor: Tensor) -> Any:
    return tensor.float().contiguous().numpy(force=True)


def _call(x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor | None, grid: Tensor, order: int) -> Any:
    arrays = (None if tensor is None else _as_array(tensor) for tensor in (x, base, spline, scaler, grid))
    return _C.KANCall(*arrays, order, torch.get_num_threads(), INSTRUCTION_SET)


def kan_linear_fwd(
    x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor | None, grid: Tensor, order: int, dtype: torch.dtype
) -> Tensor:
    y = x.new_empty(x.shape[0], base.shape[0], dtype=torch.float32)
    _call(x, base, spline, scaler, grid, order).forward(y.numpy())
    return y.to(dtype)


def kan_linear_bwd(
    dy: Tensor,
    x: Tensor,
    base: Tensor,
    spline: Tensor,
    scaler: Tensor | None,
    grid: Tensor,
    order: int,
    gradients: Sequence[Tensor],
) -> None:
    """Fills those of `gradients` (of x, base, spline and scaler) that are not empty."""
    call, dy_array = _call(x, base, spline, scaler, grid, order), _as_array(dy)
    results = [g if g.dtype == torch.float32 else torch.empty_like(g, dtype=torch.float32) for g in gradients]
    dx, d_base, d_spline, d_scaler = (result.numpy() for result in results)
    if dx.size:
        call.input_gradient(dy_array, dx)
    if d_base.size:
        call.weight_gradients(dy_array, d_base, d_spline, d_scaler)
    for gradient, result in zip(gradients, results, strict=True):
        if result is not gradient:
            gradient.copy_(result)
