"""efficient-kan's `KANLinear` and its copies, such as U-KAN's, recognised by structure."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import has_own, is_observed, is_stock
from colofast.nn.kan import KANForward, KANLinear
from colofast.patching.recognise import Miniature, decide, different_behaviour, has, other_attributes
from colofast.patching.swap import Decision, Leave, Patched, Swap, original_class

_LAYER = ("base_weight", "spline_weight", "grid", "spline_order", "enable_standalone_scale_spline", "base_activation")
_HELPERS = ("in_features", "out_features", "grid_size", "spline_scaler", "scaled_spline_weight", "b_splines")
_REFIT = ("update_grid", "curve2coeff", "grid_eps", "grid_size", "in_features")


class KnownSiLU(Patched):
    """Marks an activation that was shown to be SiLU under another name, as U-KAN's `Swish` is."""

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x)


class FusedKAN(Patched, KANForward):
    base_activation: Any

    def forward(self, x: Tensor) -> Tensor:
        activation = self.base_activation
        if is_observed(activation) or getattr(activation, "inplace", False) or not _has_own_helpers(self):
            return super(KANForward, self).forward(x)
        if type(activation) is nn.SiLU or isinstance(activation, KnownSiLU):
            scaler = self.spline_scaler if self.enable_standalone_scale_spline else None
            return ops.kan_linear(
                x, self.base_weight, self.spline_weight, scaler, spline_order=self.spline_order, grid=self.grid
            )
        # The released layer shows its activation (rows, in), which matters to one with a weight per channel.
        return super().forward(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], len(self.base_weight))

    def b_splines(self, x: Tensor) -> Tensor:
        # The layer's own forward needs bases in its weights' dtype, and the knots stay fp32 in half precision.
        return self.unpatched_class.b_splines(self, x).to(torch.promote_types(x.dtype, self.base_weight.dtype))  # type: ignore[attr-defined]

    def before_unpatch(self) -> None:
        # The knots stayed fp32 through any cast to half precision, and the layer's own forward cannot mix the two.
        self.grid = self.grid.to(self.base_weight.dtype)


class FusedRefittingKAN(FusedKAN):
    """Has colofast's `update_grid` too.

    The released one applies `spline_scaler` twice, and crashes in its solver once two knots coincide.
    """

    def update_grid(self: Any, x: Tensor, margin: float = 0.01) -> None:
        (KANLinear if _has_own_refit(self) else self.unpatched_class).update_grid(self, x, margin)


def _has_own_helpers(layer: Any) -> bool:
    """Whether no one has replaced the methods that the kernel does the work of."""
    cls = getattr(layer, "unpatched_class", type(layer))
    scaled = getattr(cls, "scaled_spline_weight", None)
    if scaled is not None and not has_own(cls, "scaled_spline_weight", getattr(scaled, "fget", scaled)):
        return False
    return not hasattr(cls, "b_splines") or is_stock(layer, "b_splines")


def _has_own_refit(layer: Any) -> bool:
    cls: Any = original_class(layer)
    return has_own(cls, "update_grid", cls.update_grid) and is_stock(layer, "curve2coeff") and _has_own_helpers(layer)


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
    elif not _has_own_helpers(layer):
        yield Leave(layer, "other code has replaced its b_splines or scaled_spline_weight")
    else:
        decision = decide(layer, FusedKAN, "fused spline kernel", _LAYER + _HELPERS, _small_layer)
        if isinstance(decision, Swap) and _refits_as_released(layer):
            decision = Swap(layer, FusedRefittingKAN, f"{decision.detail}, and colofast's update_grid")
        yield decision
        if isinstance(decision, Swap) and type(activation) is not nn.SiLU:
            silu = decide(activation, KnownSiLU, "SiLU by another name, done in the spline kernel", (), _small_silu)
            yield silu if isinstance(silu, Swap) else Leave(activation, "not SiLU, so it runs beside the kernel")


def _refits_as_released(layer: nn.Module) -> bool:
    """Whether its `update_grid` is efficient-kan's. An edited one is kept."""
    if not (has(layer, *_REFIT) and _has_own_refit(layer)):
        return False
    method = inspect.unwrap(original_class(layer).update_grid)  # type: ignore[attr-defined]
    return (
        inspect.signature(method).parameters.keys() == {"self", "x", "margin"}
        and method.__defaults__ == inspect.unwrap(KANLinear.update_grid).__defaults__
        and not other_attributes(layer, method, _LAYER + _HELPERS + _REFIT)
        and not different_behaviour(layer, FusedRefittingKAN, _small_refit)
    )


def _small_refit(layer: Any) -> Miniature:
    def refit(small: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        small.update_grid(x.detach())
        return small.grid.clone(), small(x.detach())

    attributes = _small_layer(layer, bases=3 + layer.spline_order).attributes
    attributes.update(grid_size=3, grid_eps=0.3)
    if "spline_scaler" in attributes:  # where applying it twice makes no difference
        nn.init.ones_(attributes["spline_scaler"])
    return Miniature(attributes, [3 * torch.rand(64, 3) - 1.5], training=(True,), call=refit)


def _small_layer(layer: Any, bases: int | None = None) -> Miniature:
    inputs, outputs = 3, 2
    knots = layer.grid.shape[-1] if bases is None else bases + layer.spline_order + 1
    bases = bases or layer.spline_weight.shape[-1]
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
