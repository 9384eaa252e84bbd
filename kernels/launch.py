"""What every launcher needs from the host: the GPU's traits, and the launch itself."""

import functools
from typing import Any, NamedTuple

import torch

Config = dict[str, int]
# For kernels where ptxas, left to itself, picks a low register limit and then spills to meet it.
ALL_REGISTERS: Config = {"maxnreg": 255}


class Gpu(NamedTuple):
    architecture: str  # "sm_90"
    multiprocessors: int


@functools.cache
def _query(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("interpreter", 2)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(f"sm_{properties.major}{properties.minor}", properties.multi_processor_count)


def describe(device: torch.device) -> Gpu:
    """The GPU that kernels are configured for. Ahead-of-time compilation replaces `_query` to name another."""
    return _query(device)


def precision_key(dtype: torch.dtype) -> str:
    """fp16 and bf16 share their configurations."""
    return "float" if dtype == torch.float32 else "half"


def dot_precision(dtype: torch.dtype) -> str:
    """`input_precision` for `tl.dot`. Triton defaults to TF32; we follow torch's setting for fp32 products."""
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **meta: Any) -> None:
    """Run `kernel` on the GPU that holds its tensors, which need not be the current one. An empty grid does nothing."""
    if 0 not in grid:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            kernel[grid](*args, enable_fp_fusion=True, **meta)  # Triton 3.9 warns that its default will change
