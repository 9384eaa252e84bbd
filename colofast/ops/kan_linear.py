"""The KAN layer: a SiLU term and a B-spline on every edge."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.b_splines import b_splines, uniform_knots


def kan_linear_ref(
    x: Tensor, base_weight: Tensor, spline_weight: Tensor, spline_scaler: Tensor | None, grid: Tensor, spline_order: int
) -> Tensor:
    if spline_scaler is not None:
        spline_weight = spline_weight * spline_scaler.unsqueeze(-1)
    bases = b_splines(x, grid, spline_order).to(x.dtype)
    return F.linear(F.silu(x), base_weight) + F.linear(bases.flatten(-2), spline_weight.flatten(1))


def kan_linear(
    x: Tensor,
    base_weight: Tensor,
    spline_weight: Tensor,
    spline_scaler: Tensor | None = None,
    *,
    grid_range: Sequence[float] = (-1, 1),
    spline_order: int = 3,
    grid: Tensor | None = None,
) -> Tensor:
    if grid is None:
        grid_size = spline_weight.shape[-1] - spline_order
        grid = uniform_knots(grid_size, spline_order, grid_range, dtype=x.dtype, device=x.device).expand(x.shape[-1], -1)
    return kan_linear_ref(x, base_weight, spline_weight, spline_scaler, grid, spline_order)
