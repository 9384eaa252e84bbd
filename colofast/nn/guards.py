"""Checks that a fused `forward` makes on every call, since hooks, adapters and overrides can arrive at any time."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from colofast import ops


@functools.lru_cache(maxsize=1024)
def _is_from_its_body(cls: type, name: str, method: Any) -> bool:
    owner = next(base for base in cls.__mro__ if name in vars(base))
    inner = inspect.unwrap(method)
    if not (inspect.isfunction(method) and inspect.isfunction(inner)):
        return False
    # A function's code and globals say where it was written, whatever names `functools.wraps` has given it.
    decorated_in = method.__globals__.get("__name__", "").partition(".")[0]
    return (
        inner.__globals__.get("__name__") == owner.__module__
        and (owner is nn.Module or inner.__code__.co_qualname == f"{owner.__qualname__}.{name}")
        and (method is inner or decorated_in in ("torch", "diffusers"))
    )


@torch.compiler.assume_constant_result
def has_own(cls: type, name: str, method: Any) -> bool:
    """Whether `method`, which `cls` now has under `name`, is the one that was written in the class."""
    return _is_from_its_body(cls, name, method)


def is_stock(module: Any, name: str) -> bool:
    """Whether no one has replaced a method, on the instance or on its class."""
    cls = type(module)
    if torch.compiler.is_compiling():
        getattr(module, name)  # Dynamo guards against an instance's own method only where it has seen one looked up
    # Removing a wrapper, as accelerate and diffusers do, leaves the class's own method on the instance.
    if name in module.__dict__ and module.__dict__[name] != getattr(cls, name).__get__(module):
        return False
    cls = getattr(cls, "unpatched_class", cls)
    return has_own(cls, name, getattr(cls, name))


def is_observed(module: Any) -> bool:
    """Whether a hook, a wrapper or an override would notice if `module` were skipped, or called on another layout."""
    return bool(
        not isinstance(module, nn.Module)  # a function in a layer's place
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or not is_stock(module, "forward")
        # A container such as ParameterDict has its own `__call__` only to refuse it.
        or (type(module).__call__ is not nn.Module._wrapped_call_impl and type(module).forward is not nn.Module.forward)
    )


def is_plain(module: Any, *kinds: type) -> bool:
    """Whether `module` is exactly one of `kinds` and nothing observes it, so that a kernel may do its work instead."""
    return type(module) in kinds and not is_observed(module)


def is_plain_linear(layer: Any) -> bool:
    """Whether the layer's weight and bias are all there is to it."""
    own = layer._parameters  # an attribute of a module is ten times slower to read
    return (
        is_plain(layer, nn.Linear) and own.get("bias") is not None and type(own.get("weight")) in (nn.Parameter, Tensor)
    )


def is_plain_group_norm(layer: Any) -> bool:
    return is_plain(layer, nn.GroupNorm) and layer.weight is not None and layer.bias is not None


def run_linear(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, through `ops.linear` on a CPU if nothing could tell."""
    return ops.linear(x, layer.weight, layer.bias) if x.is_cpu and is_plain(layer, nn.Linear) else layer(x)


def any_observed(module: nn.Module) -> bool:
    """`is_observed` for `module` and everything inside it."""
    return is_observed(module) or any(any_observed(child) for child in module._modules.values() if child is not None)
