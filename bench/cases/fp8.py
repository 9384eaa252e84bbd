"""The two kernels that round activations to fp8, at ColoDiff's sizes."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.cases import modulated_norm
from bench.registry import Providers, Scale, Workload, lacks_fp8, op_providers
from bench.rivals.colodiff import round_rows
from colofast import ops
from colofast.tuning.calls import FP8_TOLERANCE
from colofast.tuning.inputs import modulated_norm_inputs

SIZES: dict[Scale, tuple[int, int]] = {"gpu": (20480, 1024), "small": (8, 32)}  # rows, width; a CPU has no fp8


def gelu(hidden: Tensor) -> tuple[Tensor, ...]:
    return ops.to_fp8(hidden, gelu=True)


def norm(*inputs: Tensor) -> tuple[Tensor, ...]:
    residual, rows = ops.modulated_norm_fp8(*inputs)  # type: ignore[arg-type]
    return residual, *rows


def eager_norm(*inputs: Tensor) -> tuple[Tensor, ...]:
    residual, normed = modulated_norm.eager(*inputs)
    return residual, *round_rows(normed)


def build_gelu(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Providers:
    hidden = torch.randn(rows, width, dtype=dtype, device=device)
    return op_providers([hidden], "forward", gelu, lambda x: round_rows(F.gelu(x, approximate="tanh")))


def build_norm(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Providers:
    return op_providers(modulated_norm_inputs((1, rows, width), dtype, device), "forward", norm, eager_norm)


def workloads(scale: Scale) -> Iterator[Workload]:
    if scale not in SIZES or lacks_fp8():
        return
    rows, model_width = SIZES[scale]
    dtype = torch.float16 if scale == "gpu" else torch.float32
    # With the tensors read or written in `dtype`, beside the one written in fp8.
    for case, build, width, tensors in (
        ("gelu_to_fp8", build_gelu, 4 * model_width, 1),
        ("modulated_norm_to_fp8", build_norm, model_width, 3),
    ):
        yield Workload(
            case,
            f"rows={rows} width={width}",
            dtype,
            "forward",
            partial(build, rows, width, dtype),
            bytes=rows * width * (tensors * dtype.itemsize + 1),
            tolerance=FP8_TOLERANCE,
        )
