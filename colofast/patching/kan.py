"""efficient-kan's `KANLinear` and its copies, such as U-KAN's, recognised by structure."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import is_observed
from colofast.nn.kan import KANForward, KANLinear
from colofast.patching.recognise import Miniature, decide, has
from colofast.patching.swap import Decision, Leave, Patched, Swap

_LAYER = ("base_weight", "spline_weight", "grid", "spline_order", "enable_standalone_scale_spline", "base_activation")
_HELPERS = ("in_features", "out_features", "grid_size", "spline_scaler", "scaled_spline_weight", "b_splines")


class KnownSiLU(Patched):
    """Marks an activation that was shown to be SiLU under another name, as U-KAN's `Swish` is."""

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x)


class FusedKAN(Patched, KANForward):
    base_activation: Any

    def forward(self, x: Tensor) -> Tensor:
        activation = self.base_activation
        if is_observed(activation) or getattr(activation, "inplace", False):
            return super(KANForward, self).forward(x)
        if type(activation) is nn.SiLU or isinstance(activation, KnownSiLU):
            scaler = self.spline_scaler if self.enable_standalone_scale_spline else None
            return ops.kan_linear(
                x, self.base_weight, self.spline_weight, scaler, spline_order=self.spline_order, grid=self.grid
            )
        # The released layer shows its activation (rows, in), which matters to one with a weight per channel.
        return super().forward(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], len(self.base_weight))

    def before_unpatch(self) -> None:
        # The knots stayed fp32 through any cast to half precision, and the layer's own forward cannot mix the two.
        self.grid = self.grid.to(self.base_weight.dtype)


def plan(layer: Any) -> Iterator[Decision]:
    if not has(layer, *_LAYER):
        return
    activation = layer.base_activation
    if isinstance(layer, KANLinear):
        yield Leave(layer, "it is colofast's own layer, which is fused already")
    elif layer.spline_order not in (1, 2, 3):
        yield Leave(layer, f"its spline order is {layer.spline_order}, and the kernels serve 1 to 3")
    elif not isinstance(activation, nn.Module) or not isinstance(layer.grid, Tensor) or layer.grid.requires_grad:
        yield Leave(layer, "its activation is not a module, or its knots are learned")
    elif getattr(activation, "inplace", False):
        yield Leave(layer, "its activation works in place, so its splines see the activated input")
    else:
        decision = decide(layer, FusedKAN, "fused spline kernel", _LAYER + _HELPERS, _small_layer)
        yield decision
        if isinstance(decision, Swap) and type(activation) is not nn.SiLU:
            silu = decide(activation, KnownSiLU, "SiLU by another name, done in the spline kernel", (), _small_silu)
            yield silu if isinstance(silu, Swap) else Leave(activation, "not SiLU, so it runs beside the kernel")


def _small_layer(layer: Any) -> Miniature:
    inputs, outputs, (knots, bases) = 3, 2, (layer.grid.shape[-1], layer.spline_weight.shape[-1])
    attributes = {
        "in_features": inputs,
        "out_features": outputs,
        "grid": torch.linspace(-2, 2, knots) + torch.rand(inputs, knots) / knots,  # moved, as after `update_grid`
        "base_activation": nn.Tanh(),
        "base_weight": nn.Parameter(torch.randn(outputs, inputs)),
        "spline_weight": nn.Parameter(torch.randn(outputs, inputs, bases)),
    }
    if layer.enable_standalone_scale_spline:
        attributes["spline_scaler"] = nn.Parameter(torch.randn(outputs, inputs))
    return Miniature(attributes, [2 * torch.randn(32, inputs)])


def _small_silu(activation: nn.Module) -> Miniature:
    return Miniature({}, [torch.linspace(-12, 12, 64).reshape(8, 8)])
