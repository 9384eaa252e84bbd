"""What every launcher needs from the host: the GPU's traits, sizes and strides, and the launch itself."""

import functools
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

Config = dict[str, int]
# For kernels where ptxas, left to itself, picks a low register limit and then spills to meet it.
ALL_REGISTERS: Config = {"maxnreg": 255}
NVIDIA_OPTIONS = ("maxnreg", "launch_pdl")  # Triton's AMD back end raises KeyError on these
recorder: ContextVar[Any] = ContextVar("recorder", default=None)  # of `colofast.ops.replay`, while it records


class Gpu(NamedTuple):
    architecture: str  # "sm_90" or "gfx942"
    multiprocessors: int


@functools.cache
def _query(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("interpreter", 2)
    card = torch.cuda.get_device_properties(device)
    # AMD's name is followed by the card's modes, as in "gfx942:sramecc+:xnack-".
    architecture = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Gpu(architecture, card.multi_processor_count)


def describe(device: torch.device) -> Gpu:
    """The GPU that kernels are configured for. Ahead-of-time compilation replaces `_query` to name another."""
    return _query(device)


def precision_key(dtype: torch.dtype) -> str:
    """fp16 and bf16 share their configurations."""
    return "float" if dtype == torch.float32 else "half"


def dot_precision(dtype: torch.dtype) -> str:
    """`input_precision` for `tl.dot`: torch's setting for fp32 products, except on AMD, where few cards have TF32."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and not torch.version.hip else "ieee"


# Triton has these two as well, wrapped for use in device code, which makes each call on the host cost microseconds.
def cdiv(size: int, step: int) -> int:
    return (size + step - 1) // step


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 1


def first_stride(x: Tensor | None) -> int:
    """The stride between the rows of an optional argument."""
    return 0 if x is None else x.stride(0)


def dense_like(x: Tensor) -> Tensor:
    """A contiguous tensor to fill, in half the host time of `x.new_empty(x.shape)`."""
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, /, **arguments: Any) -> None:
    """Run `kernel` on the GPU that holds its tensors, which need not be the current one. An empty grid does nothing.

    `arguments` are the kernel's own, by name, and Triton's options such as `num_warps`.
    """
    if 0 in grid:
        return
    arguments["enable_fp_fusion"] = True  # Triton 3.9 warns that its default will change
    if torch.version.hip:
        arguments = {name: value for name, value in arguments.items() if name not in NVIDIA_OPTIONS}
    if device.index is None or device.index == torch.cuda.current_device():  # only a GPU's tensors have an index
        compiled = kernel[grid](**arguments)
    else:
        with torch.cuda.device(device):
            compiled = kernel[grid](**arguments)
    if (tape := recorder.get()) is not None:
        tape.on_triton(kernel, compiled, grid, device, arguments)
