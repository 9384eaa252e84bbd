"""`kan_linear` on a CPU, through the C++ kernels. They compute in fp32 whatever the dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from colofast.ops import native


def native_obstacle(x: Tensor, bases: int) -> str | None:
    """Why the C++ kernels cannot take `x`."""
    if native.MISSING:
        return native.MISSING
    if not x.is_cpu or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it takes float32, float16 or bfloat16 on a CPU, not {x.dtype} on {x.device}"
    return f"it takes up to {native._C.MAX_BASES} bases, not {bases}" if bases > native._C.MAX_BASES else None


def _floats(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.float().contiguous() for x in tensors]


def kan_linear_fwd(
    x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor | None, grid: Tensor, order: int, dtype: torch.dtype
) -> Tensor:
    y = x.new_empty((x.shape[0], base.shape[0]), dtype=torch.float32)
    native.run("kan_forward", *_floats(x, base, spline, scaler, grid), order, into=[y])
    return y if dtype is torch.float32 else y.to(dtype)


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
    results = [g if g.dtype is torch.float32 else torch.empty_like(g, dtype=torch.float32) for g in gradients]
    native.run("kan_backward", *_floats(x, base, spline, scaler, grid), order, *_floats(dy), into=results)
    for gradient, result in zip(gradients, results, strict=True):
        if result is not gradient:
            gradient.copy_(result)
