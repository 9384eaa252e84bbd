"""Which implementation serves an op."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

BACKENDS = ("auto", "triton", "native", "torch", "flash-attn", "xformers")
HAS_TRITON = find_spec("triton") is not None
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)  # a subclass may hold its values elsewhere, or have none
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# One setting for the process, like torch's SDPA switches: activation checkpointing repeats the forward pass on
# autograd's own thread, where a thread-local choice would be lost.
_forced = "auto"


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a back end on the ops that have it. An op that it cannot serve raises with the reason."""
    global _forced
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(BACKENDS)}")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def current_backend() -> str:
    return _forced


def choose(op: str, obstacles: Mapping[str, str | None], preferred: str) -> str:
    """The back end that serves this call.

    `obstacles` maps each back end that `op` has, besides "torch", to why it cannot take the input, or to None.
    `preferred` is what `auto` would like; the reference stands in where that has an obstacle.
    """
    if _forced == "torch":
        return "torch"
    if _forced in obstacles:
        if obstacles[_forced] is not None:
            raise ValueError(f"the {_forced} back end cannot serve {op}: {obstacles[_forced]}")
        return _forced
    return preferred if obstacles.get(preferred) is None else "torch"


@torch.compiler.assume_constant_result
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def triton_obstacle(x: Tensor) -> str | None:
    """Why no Triton kernel can take `x`, whatever the op."""
    if not HAS_TRITON:
        return "Triton is not installed (it is published for Linux only)"
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it takes float32, float16 or bfloat16, not {x.dtype}"
    if x.is_cuda:
        return None if capability(x.device) >= (8, 0) else "it needs a GPU of compute capability 8.0 or later"
    if not INTERPRETED or x.device.type != "cpu":
        return f"it needs CUDA tensors, or CPU tensors under TRITON_INTERPRET=1, and got {x.device}"
    return "Triton's interpreter computes bfloat16 wrongly" if x.dtype == torch.bfloat16 else None


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that autocast would run a matrix product of `x` in. Custom ops ignore autocast, so callers cast."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return x.dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without its microsecond where there is nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)


def add_product(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`x + a * b`. `addcmul` saves a pass forward, and costs two more backward."""
    return x + a * b if is_training(a, b) else torch.addcmul(x, a, b)


def is_training(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def check_alike(attribute: str, **tensors: Tensor | None) -> None:
    """Raise unless the given tensors agree in `attribute`: "shape", "dtype" or "device"."""
    found = [(name, getattr(tensor, attribute)) for name, tensor in tensors.items() if tensor is not None]
    first, expected = found[0]
    for name, value in found[1:]:
        if value != expected:
            raise ValueError(f"{first} and {name} must have the same {attribute}, and got {expected} and {value}")


def dense(x: Tensor | None) -> Any:
    """An optional tensor made contiguous, for a kernel that takes no strides."""
    return None if x is None else x.contiguous()


def dense_rows(x: Tensor | None) -> Any:
    """An optional tensor with adjacent values along its last axis, for a kernel that takes the other strides."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == wanted for size, wanted in pairs)
