"""B-spline knots and bases in plain PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def uniform_knots(
    grid_size: int,
    spline_order: int,
    grid_range: Sequence[float],
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Tensor:
    """`grid_size` equal intervals over `grid_range` and `spline_order` more on each side, in fp32 or wider."""
    if len(grid_range) != 2 or not -math.inf < grid_range[0] < grid_range[1] < math.inf:
        raise ValueError(f"grid_range is {tuple(grid_range)}; pass two finite numbers (low, high) with low < high")
    low, high = grid_range
    dtype = torch.promote_types(dtype, torch.float32)
    steps = torch.arange(-spline_order, grid_size + spline_order + 1, dtype=dtype, device=device)
    return steps * ((high - low) / grid_size) + low


def b_splines(x: Tensor, grid: Tensor, spline_order: int) -> Tensor:
    """The Cox-de Boor recursion on half-open intervals: (..., in) and (in, knots) -> (..., in, knots - order - 1).

    It runs in fp32 or wider. Every basis is zero beyond the outer knots, and NaN where x is not finite.
    """
    dtype = torch.promote_types(torch.promote_types(x.dtype, grid.dtype), torch.float32)
    # A copy of the knots is saved for the backward pass: DDP rewrites buffers in place before each forward pass.
    x, grid = x.to(dtype).unsqueeze(-1), grid.to(dtype, copy=True)
    bases = ((x >= grid[:, :-1]) & (x < grid[:, 1:])).to(dtype)
    # Far outside the knots a ramp would overflow, and inf * 0 is NaN.
    # Not `clamp`: whether its bounds pass a gradient depends on torch's version, and the outer knots need theirs.
    first, last = grid[:, :1], grid[:, -1:]
    bounded = torch.where(x < first, first, torch.where(x > last, last, x))
    offsets = torch.where(x.isinf(), math.nan, bounded) - grid
    for order in range(1, spline_order + 1):
        widths = grid[:, order:] - grid[:, :-order]
        shares = bases / torch.where(widths == 0, 1, widths)  # a basis between repeated knots is zero already
        bases = offsets[..., : -order - 1] * shares[..., :-1] - offsets[..., order + 1 :] * shares[..., 1:]
    return bases
