"""A transformer block's MLP."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Providers, Scale, Workload, op_providers
from colofast import ops
from colofast.tuning.inputs import gelu_mlp_inputs

SIZES: dict[Scale, tuple[int, int]] = {"gpu": (20480, 1024), "cpu": (1024, 384), "small": (8, 16)}  # rows, width


def eager(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, w1, b1), approximate="tanh"), w2, b2)


def build(rows: int, width: int, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    return op_providers(gelu_mlp_inputs((rows, width), dtype, device), mode, ops.gelu_mlp, eager)


def workloads(scale: Scale) -> Iterator[Workload]:
    rows, width = SIZES[scale]
    dtype = torch.float16 if scale == "gpu" else torch.float32
    name, flops = f"rows={rows} width={width}", 16 * rows * width**2
    yield Workload("gelu_mlp", name, dtype, "forward", partial(build, rows, width, dtype, "forward"), flops=flops)
    yield Workload("gelu_mlp", name, dtype, "train", partial(build, rows, width, dtype, "train"), flops=3 * flops)
