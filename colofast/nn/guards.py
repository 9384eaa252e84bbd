"""Checks that a fused `forward` makes on every call, since hooks and adapters can arrive at any time."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from colofast import ops


def is_observed(module: nn.Module) -> bool:
    """Whether a hook or a wrapper would notice if `module` were skipped, or called on another layout."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_plain(module: Any, *kinds: type) -> bool:
    """Whether `module` is exactly one of `kinds` and nothing observes it, so that a kernel may do its work instead."""
    return type(module) in kinds and not is_observed(module)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether the layer's weight and bias are all there is to it."""
    return is_plain(layer, nn.Linear) and layer.bias is not None and type(layer.weight) in (nn.Parameter, Tensor)


def run_linear(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, through `ops.linear` on a CPU if nothing could tell."""
    return ops.linear(x, layer.weight, layer.bias) if x.is_cpu and is_plain(layer, nn.Linear) else layer(x)


def any_observed(module: nn.Module) -> bool:
    """`is_observed` for `module` and everything inside it."""
    return is_observed(module) or any(any_observed(child) for child in module._modules.values() if child is not None)
