"""The way into `colofast._C`, the C++ kernels for a CPU."""

import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from colofast.kernels.launch import recorder
from colofast.ops.backend import PLAIN_TENSORS, current_backend, exceeds, is_training, transform_obstacle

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
IS_AMD: bool = INSTRUCTION_SET in ("avx512", "avx2") and _C.IS_AMD


def call(kernel: str, values: Sequence[Any]) -> None:
    getattr(_C, kernel)((INSTRUCTION_SET, torch.get_num_threads()), *values)


def run(kernel: str, *inputs: Any, into: Sequence[Tensor | None]) -> None:
    """Runs one of `csrc/bindings/module.cpp`'s functions on torch's threads. It fills the fresh tensors in `into`."""
    call(kernel, [to_dlpack(x) if isinstance(x, Tensor) else x for x in (*inputs, *into)])
    if (tape := recorder.get()) is not None:
        tape.on_native(call, kernel, (*inputs, *into))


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
    return MISSING or transform_obstacle()


def is_preferred(*tensors: Tensor | None) -> bool:
    """Whether a model should lay out its work for the C++ kernels."""
    return current_backend() in ("auto", "native") and obstacle(*tensors) is None


def is_worthwhile(work: int, least_to_train: int, *tensors: Tensor | None) -> bool:
    """Whether the work outlasts a backward pass in Python, if there is to be one."""
    return exceeds(work, least_to_train - 1) or not is_training(*tensors)
