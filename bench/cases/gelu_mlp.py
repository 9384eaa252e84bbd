"""A transformer block's MLP."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Call, Providers, Scale, Sweep, Workload, grid, op_providers
from bench.rivals.weights import as_weights
from colofast import ops

SIZES: dict[Scale, tuple[int, int]] = {"gpu": (20480, 1024), "cpu": (1024, 384), "small": (8, 16)}  # rows, width


def eager(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, w1, b1), approximate="tanh"), w2, b2)


def build(rows: int, width: int, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    shapes = [(rows, width), (4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    x, *weights = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    return op_providers([x, *as_weights(weight * width**-0.5 for weight in weights)], mode, ops.gelu_mlp, eager)


def workloads(scale: Scale) -> Iterator[Workload]:
    rows, width = SIZES[scale]
    dtype = torch.float16 if scale == "gpu" else torch.float32
    name, flops = f"rows={rows} width={width}", 16 * rows * width**2
    yield Workload("gelu_mlp", name, dtype, "forward", partial(build, rows, width, dtype, "forward"), flops=flops)
    yield Workload("gelu_mlp", name, dtype, "train", partial(build, rows, width, dtype, "train"), flops=3 * flops)


def tuning_call(device: torch.device) -> Call:
    from colofast.kernels.gelu_mlp import gelu_bwd

    hidden, grad = torch.randn(2, 16384, 4096, dtype=torch.bfloat16, device=device)
    return lambda: gelu_bwd(hidden, grad)


def sweeps() -> Iterator[Sweep]:
    tiles = grid(BLOCK_R=[4, 8], BLOCK_C=[256, 512], STEPS=[4, 16], num_warps=[4, 8])
    yield Sweep("gelu_bwd", tuning_call, tiles)
