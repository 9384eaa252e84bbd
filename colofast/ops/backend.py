"""Which implementation serves an op."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

BACKENDS = ("auto", "triton", "native", "torch", "flash-attn", "xformers")
HAS_TRITON = find_spec("triton") is not None
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)  # a subclass may hold its values elsewhere, or have none
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The stock interpreter computes bfloat16 wrongly. The test suite mends that, and says so here.
_INTERPRETS_BFLOAT16 = os.environ.get("COLOFAST_STRICT_INTERPRETER") == "1"

# One setting for the process, like torch's SDPA switches: activation checkpointing repeats the forward pass on
# autograd's own thread, where a thread-local choice would be lost.
_forced = "auto"


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces a back end on the ops that have it. An op that it cannot serve raises with the reason.

    Args:
        name: "triton", "native" (C++), "torch" (the reference), "flash-attn", "xformers", or "auto", which chooses by
            device and shape. The setting holds for the whole process.

    Example:
        >>> with colofast.backend("torch"):
        ...     y = ops.sat_rates(torch.randn(1, 16, 8))
    """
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


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked outside the trace: in torch 2.11, Dynamo answers True under a plain `torch.compile` too."""
    return torch.compiler.is_exporting()


def transform_obstacle() -> str | None:
    """Why no opaque kernel can stand in for the reference just now."""
    if is_transformed():
        return "it does not run under torch.func transforms or forward-mode AD"
    if is_exporting() or torch.jit.is_tracing():
        return "an exported program holds only torch's own operators"
    return None


def exceeds(size: int, limit: int) -> bool:
    """`size > limit`. In an export, a dynamic size counts as within the limit, since asking would narrow its range."""
    if is_exporting():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(size > limit)
    return size > limit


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
    is_wrong = compute_dtype(x) == torch.bfloat16 and not _INTERPRETS_BFLOAT16
    return "Triton's interpreter computes bfloat16 wrongly" if is_wrong else None


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that autocast would run a matrix product of `x` in. Custom ops ignore autocast, so callers cast."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return x.dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without its microsecond where there is nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)


def in_compute_dtype(*tensors: Tensor) -> list[Tensor]:
    return [cast(x, compute_dtype(x)) for x in tensors]


def add_product(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`x + a * b`. `addcmul` saves a pass forward, and costs two more backward."""
    return x + a * b if is_training(a, b) else torch.addcmul(x, a, b)


def may_overwrite(fresh: Tensor) -> bool:
    """Whether a step may work in place on a tensor that no one else holds. A transform hides `requires_grad`."""
    return not (fresh.requires_grad or is_transformed())


def add_to_fresh(fresh: Tensor, other: Tensor) -> Tensor:
    """`fresh.add_(other)`, which `vmap` refuses if only `other` is batched."""
    return cast(fresh + other, fresh.dtype) if is_transformed() else fresh.add_(other)


def channels_last(x: Tensor) -> Tensor:
    """(N, C, ...) with adjacent channels. `vmap` has no memory formats."""
    if x.ndim == 4 and not is_transformed():
        return x.contiguous(memory_format=torch.channels_last)
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def is_training(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def check_alike(attribute: str, **tensors: Tensor | None) -> None:
    """Raise unless the given tensors agree in `attribute`: "shape", "dtype" or "device"."""
    found = [(name, getattr(tensor, attribute)) for name, tensor in tensors.items() if tensor is not None]
    first, expected = found[0]
    for name, value in found[1:]:
        if value != expected:
            raise ValueError(f"{first} and {name} must have the same {attribute}, and got {expected} and {value}")


def check_mlp(op: str, layout: str, fits: bool, **tensors: Tensor) -> None:
    """Raise unless the shapes fit `layout`, and the tensors share a device and, under any autocast, a dtype."""
    if not fits:
        raise ValueError(f"{op} takes {layout}, and got {', '.join(str(tuple(x.shape)) for x in tensors.values())}")
    check_alike("device", **tensors)
    if any(compute_dtype(x) != compute_dtype(tensors["x"]) for x in tensors.values()):
        check_alike("dtype", **tensors)


def dense(x: Tensor | None) -> Any:
    """An optional tensor made contiguous, for a kernel that takes no strides."""
    return None if x is None else x.contiguous()


def dense_rows(x: Tensor | None) -> Any:
    """An optional tensor with adjacent values along its last axis, for a kernel that takes the other strides."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == wanted for size, wanted in pairs)
