"""The way into `colofast._C`, the C++ kernels for a CPU."""

import os
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack

from colofast.ops.backend import PLAIN_TENSORS, current_backend

try:
    _C: Any = import_module("colofast._C")
    MISSING: str | None = None
except ImportError as error:
    _C = None
    MISSING = f"the C++ extension did not load ({error}); reinstall colofast with GCC or Clang on the path"


def _instruction_set() -> str:
    chosen = os.environ.get("COLOFAST_INSTRUCTION_SET", "").lower() or _C.INSTRUCTION_SETS[0]
    if chosen not in _C.INSTRUCTION_SETS:
        raise ValueError(f"COLOFAST_INSTRUCTION_SET is {chosen!r}; this CPU runs {', '.join(_C.INSTRUCTION_SETS)}")
    return chosen


INSTRUCTION_SET: str | None = _C and _instruction_set()
"""The kernels in use: "avx512", "avx2" or "portable". None where they are absent, and `MISSING` then says why."""


def run(kernel: str, *arguments: Any) -> None:
    """Runs one of `csrc/bindings/module.cpp`'s functions on torch's threads. It fills tensors that it is given."""
    capsules = [to_dlpack(x) if isinstance(x, Tensor) else x for x in arguments]
    getattr(_C, kernel)((INSTRUCTION_SET, torch.get_num_threads()), *capsules)


def transform_obstacle() -> str | None:
    """Why no opaque kernel can stand in for the reference just now."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it does not run under torch.func transforms or forward-mode AD"
    return None


def obstacle(*tensors: Tensor | None) -> str | None:
    """Why the float32 kernels cannot take these tensors."""
    for x in tensors:
        if x is None:
            continue
        if not x.is_cpu or x.dtype is not torch.float32:
            return f"it takes float32 on a CPU, not {x.dtype} on {x.device}"
        if type(x) not in PLAIN_TENSORS:
            return f"it takes plain tensors, not a {type(x).__name__}"
    if torch.is_autocast_enabled("cpu"):
        return "it computes in float32, and autocast is on"
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "an exported program holds only torch's own operators"
    return MISSING or transform_obstacle()


def is_preferred(*tensors: Tensor | None) -> bool:
    """Whether a model should lay out its work for the C++ kernels."""
    return current_backend() in ("auto", "native") and obstacle(*tensors) is None
