"""A KAN layer with efficient-kan's arguments, state dict and methods."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast.ops.b_splines import b_splines, uniform_knots
from colofast.ops.kan_linear import kan_linear


class KANForward(nn.Module):
    """The fused forward pass for any layer with efficient-kan's attributes: put it in front of that layer's class.

    It has no state of its own. It also keeps the knots in fp32 when the layer is cast to half precision.
    """

    base_weight: Tensor  # (out, in)
    spline_weight: Tensor  # (out, in, grid_size + spline_order)
    spline_scaler: Tensor  # (out, in); absent unless enable_standalone_scale_spline
    grid: Tensor  # (in, grid_size + 2 spline_order + 1)
    spline_order: int
    enable_standalone_scale_spline: bool
    base_activation: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor) -> Tensor:
        activation, base_weight = self.base_activation, self.base_weight
        is_silu = type(activation) is nn.SiLU
        y = kan_linear(
            x,
            base_weight if is_silu else torch.zeros_like(base_weight),  # the kernels know no other activation
            self.spline_weight,
            self.spline_scaler if self.enable_standalone_scale_spline else None,
            spline_order=self.spline_order,
            grid=self.grid,
        )
        # The op saved x for its backward pass, so an in-place activation gets a copy.
        return y if is_silu else y + F.linear(activation(x.clone()), base_weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        knots = self.grid
        super()._apply(fn, recurse)
        if self.grid.dtype in (torch.float16, torch.bfloat16):  # rounding would leave the knots unevenly spaced
            self.grid = knots.to(self.grid.device, torch.float32)
        return self


class KANLinear(KANForward):
    """efficient-kan's layer, with the same arguments, state dict and methods. It maps (..., in) to (..., out).

    `y[o] = Σ_i base_weight[o, i] act(x[i]) + Σ_i spline_scaler[o, i] Σ_k spline_weight[o, i, k] B_k(x[i])`

    `B_k` are B-splines, by the Cox-de Boor recursion on half-open intervals. Beyond the outer knots only the first
    term is left. There is no bias.

    Args:
        in_features: The width of the input.
        out_features: The width of the result.
        grid_size: The number of intervals between the knots in `grid_range`.
        spline_order: The splines' degree. The kernels serve 1 to 3.
        scale_noise: The size of the random curves that the splines start as.
        scale_base: Scales the slope that Kaiming's initialisation of `base_weight` assumes.
        scale_spline: The same for `spline_scaler`. Without a scaler, it multiplies the initial splines.
        enable_standalone_scale_spline: Whether each edge has a learned `spline_scaler`.
        base_activation: Makes `act`. With anything but SiLU, the splines stay fused and the first term runs in PyTorch.
        grid_eps: In `update_grid`, 0 puts the knots at the data's quantiles and 1 spaces them evenly.
        grid_range: The interval that the knots cover at first.

    Example:
        >>> layer, x = colofast.nn.KANLinear(8, 4), torch.randn(100, 8)
        >>> layer.update_grid(x)
        >>> layer(x).shape
        torch.Size([100, 4])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        grid_size: int = 5,
        spline_order: int = 3,
        scale_noise: float = 0.1,
        scale_base: float = 1.0,
        scale_spline: float = 1.0,
        enable_standalone_scale_spline: bool = True,
        base_activation: Callable[[], nn.Module] = nn.SiLU,
        grid_eps: float = 0.02,
        grid_range: Sequence[float] = (-1, 1),
    ) -> None:
        super().__init__()
        sizes = {
            "in_features": in_features,
            "out_features": out_features,
            "grid_size": grid_size,
            "spline_order": spline_order,
        }
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} is {size}; pass 1 or more")
        self.in_features = in_features
        self.out_features = out_features
        self.grid_size = grid_size
        self.spline_order = spline_order
        self.scale_noise = scale_noise
        self.scale_base = scale_base
        self.scale_spline = scale_spline
        self.enable_standalone_scale_spline = enable_standalone_scale_spline
        self.base_activation = base_activation()
        self.grid_eps = grid_eps
        self.grid_range = tuple(grid_range)

        wide = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.register_buffer("grid", torch.empty(in_features, grid_size + 2 * spline_order + 1, dtype=wide))
        self.base_weight = nn.Parameter(torch.empty(out_features, in_features))
        self.spline_weight = nn.Parameter(torch.empty(out_features, in_features, grid_size + spline_order))
        if enable_standalone_scale_spline:
            self.spline_scaler = nn.Parameter(torch.empty(out_features, in_features))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Spaces the knots evenly over `grid_range` and draws new weights, whatever the layer held before.

        It draws the same random numbers as efficient-kan, in the same order, so a seed gives the same layer.
        """
        dtype, device = self.grid.dtype, self.grid.device
        self.grid.copy_(uniform_knots(self.grid_size, self.spline_order, self.grid_range, dtype=dtype, device=device))
        nn.init.kaiming_uniform_(self.base_weight, a=math.sqrt(5) * self.scale_base)
        noise = torch.rand(self.grid_size + 1, self.in_features, self.out_features, device=device) - 0.5
        inner_knots = self.grid.T[self.spline_order : -self.spline_order]
        _write(self.spline_weight, self.curve2coeff(inner_knots, noise * self.scale_noise / self.grid_size))
        if self.enable_standalone_scale_spline:
            nn.init.kaiming_uniform_(self.spline_scaler, a=math.sqrt(5) * self.scale_spline)
        else:
            self.spline_weight.mul_(self.scale_spline)

    @property
    def scaled_spline_weight(self) -> Tensor:
        if self.enable_standalone_scale_spline:
            return self.spline_weight * self.spline_scaler.unsqueeze(-1)
        return self.spline_weight

    def b_splines(self, x: Tensor) -> Tensor:
        """The bases at `x`: (..., in) -> (..., in, grid_size + spline_order)."""
        _check_width(self, x)
        return b_splines(x, self.grid, self.spline_order).to(x.dtype)

    def curve2coeff(self, x: Tensor, y: Tensor) -> Tensor:
        """Least-squares coefficients (out, in, bases) of curves through x (points, in) and y (points, in, out)."""
        if x.shape[1:] != (self.in_features,) or y.shape != (*x.shape, self.out_features):
            raise ValueError(
                f"x has shape {tuple(x.shape)} and y {tuple(y.shape)}; "
                f"pass (points, {self.in_features}) and (points, {self.in_features}, {self.out_features})"
            )
        fit = torch.linalg.pinv(_bases_by_input(x, self.grid, self.spline_order))  # (in, bases, points)
        return torch.einsum("ikp,pio->oik", fit, y.to(fit.dtype)).to(y.dtype).contiguous()

    @torch.no_grad()
    def update_grid(self, x: Tensor, margin: float = 0.01) -> None:
        """Moves each input's knots to the quantiles of `x` (..., in) and refits the splines to their values there."""
        _check_width(self, x)
        x = x.reshape(-1, self.in_features).to(self.grid.dtype)
        if len(x) == 0 or not x.isfinite().all():
            received = "NaN or infinite values" if len(x) else "no rows"
            raise ValueError(f"x has {received}; update_grid needs one or more rows of finite samples")
        with torch.autocast(x.device.type, enabled=False):
            knots = _knots_for(self, x, margin)
            new, old = (_bases_by_input(x, each, self.spline_order) for each in (knots, self.grid))
            # The fit is linear, so one (new bases, old bases) matrix per input serves all outputs, whatever the scaler.
            refit = torch.linalg.pinv(new) @ old
            coefficients = torch.einsum("ink,oik->oin", refit, self.spline_weight.to(refit.dtype))
        self.grid.copy_(knots)
        self.spline_weight.copy_(coefficients)

    def regularization_loss(self, regularize_activation: float = 1.0, regularize_entropy: float = 1.0) -> Tensor:
        """efficient-kan's penalty: the sum of each edge's mean |coefficient|, and the entropy of their shares."""
        dtype = torch.promote_types(self.spline_weight.dtype, torch.float32)  # a wide layer's shares underflow fp16
        tiny = torch.finfo(dtype).tiny  # keeps a pruned edge, whose share is zero, from making NaN
        magnitudes = self.spline_weight.abs().mean(-1, dtype=dtype)
        total = magnitudes.sum()
        shares = magnitudes / torch.where(total == 0, 1, total)
        entropy = -(shares * shares.clamp_min(tiny).log()).sum()
        return regularize_activation * total + regularize_entropy * entropy

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "grid_size", "spline_order")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def _check_width(layer: KANLinear, x: Tensor) -> None:
    if x.shape[-1:] != (layer.in_features,):
        raise ValueError(f"x has shape {tuple(x.shape)}; this layer takes (..., {layer.in_features})")


def _bases_by_input(x: Tensor, knots: Tensor, order: int) -> Tensor:
    """(points, in) -> (in, points, bases), in fp32 or wider."""
    return b_splines(x, knots, order).transpose(0, 1)


def _knots_for(layer: KANLinear, x: Tensor, margin: float) -> Tensor:
    """A `grid_eps` blend of even spacing into the quantiles of x (rows, in), continued evenly on both sides."""
    ranked = x.T.sort().values
    low, high = ranked[:, :1], ranked[:, -1:]
    step = (high - low + 2 * margin) / layer.grid_size
    quantiles = ranked[:, torch.linspace(0, len(x) - 1, layer.grid_size + 1, dtype=torch.int64, device=x.device)]
    even = low - margin + step * torch.arange(layer.grid_size + 1, device=x.device)
    inner = layer.grid_eps * even + (1 - layer.grid_eps) * quantiles
    beyond = step * torch.arange(1, layer.spline_order + 1, device=x.device)
    return torch.cat([inner[:, :1] - beyond.flip(1), inner, inner[:, -1:] + beyond], dim=1)


def _write(weight: Any, whole: Tensor) -> None:
    """Copies `whole` into `weight`, of which FSDP2 may have left this process only a shard."""
    if hasattr(weight, "placements"):
        from torch.distributed.tensor import distribute_tensor  # slow to import, and absent from some builds

        whole = distribute_tensor(whole, weight.device_mesh, weight.placements)
    weight.copy_(whole)
