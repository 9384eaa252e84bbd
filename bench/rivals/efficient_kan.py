"""efficient-kan's formulation of the layer, written anew: a dense Cox-de Boor recursion and two linear layers."""

import torch
import torch.nn.functional as F
from torch import Tensor


def efficient_kan(
    x: Tensor, base_weight: Tensor, spline_weight: Tensor, spline_scaler: Tensor, grid: Tensor, spline_order: int = 3
) -> Tensor:
    """`x` is (rows, in). All of it runs in the dtype of the arguments, as it does in a layer cast with `.half()`."""
    points = x[..., None]
    bases = torch.logical_and(grid[:, :-1] <= points, points < grid[:, 1:]).to(x.dtype)
    for span in range(1, spline_order + 1):
        starts, ends = grid[:, : -span - 1], grid[:, span + 1 :]
        rising = (points - starts) / (grid[:, span:-1] - starts)
        falling = (ends - points) / (ends - grid[:, 1:-span])
        bases = rising * bases[..., :-1] + falling * bases[..., 1:]
    coefficients = spline_weight * spline_scaler[..., None]
    return F.linear(F.silu(x), base_weight) + F.linear(bases.flatten(1), coefficients.flatten(1))
