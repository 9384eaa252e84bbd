"""`modulated_norm` at the models' widths."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Call, Providers, Scale, Sweep, Workload, grid, op_call, op_providers
from colofast import ops

Shape = tuple[int, int, int]  # groups that share a modulation, rows in each, width
SHAPES: dict[Scale, list[Shape]] = {
    "gpu": [(1, 20480, 1024), (256, 64, 1024), (5, 4096, 1152)],
    "cpu": [(1, 4, 64), (1, 1024, 1024), (1, 20480, 1024)],
    "small": [(2, 8, 64)],
}


def eager(x: Tensor, shift: Tensor, scale: Tensor, branch: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    x = x + gate * branch
    return x, F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def make_inputs(shape: Shape, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    x, branch = torch.randn(2, *shape, dtype=dtype, device=device)
    shift, scale, gate = torch.randn(3, shape[0], 1, shape[2], dtype=dtype, device=device)
    return [x, shift, scale, branch, gate]


def build(shape: Shape, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    return op_providers(make_inputs(shape, dtype, device), mode, ops.modulated_norm, eager)


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.float16 if scale == "gpu" else torch.float32
    for shape in SHAPES[scale]:
        name = "groups={} rows={} width={}".format(*shape)
        size = math.prod(shape) * dtype.itemsize
        # Forward reads two tensors and writes two; backward reads four and writes two.
        yield Workload(
            "modulated_norm", name, dtype, "forward", partial(build, shape, dtype, "forward"), bytes=4 * size
        )
        yield Workload("modulated_norm", name, dtype, "train", partial(build, shape, dtype, "train"), bytes=10 * size)


def tuning_call(shape: Shape, mode: str, device: torch.device) -> Call:
    return op_call(ops.modulated_norm, make_inputs(shape, torch.float16, device), mode)


def sweeps() -> Iterator[Sweep]:
    for shape in (16, 1280, 1024), (5, 4096, 1152):
        yield Sweep("modulated_norm_fwd", partial(tuning_call, shape, "forward"), grid(num_warps=[1, 2, 4, 8]))
        candidates = grid(num_warps=[2, 4, 8], STAGES=[1, 3], programs_per_sm=[2, 4, 8])
        yield Sweep("modulated_norm_bwd", partial(tuning_call, shape, "train"), candidates)
