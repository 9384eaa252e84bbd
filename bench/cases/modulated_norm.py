"""`modulated_norm` at the models' widths."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Providers, Scale, Workload, op_providers
from colofast import ops
from colofast.tuning.inputs import modulated_norm_inputs

Shape = tuple[int, int, int]  # groups that share a modulation, rows in each, width
SHAPES: dict[Scale, list[Shape]] = {
    "gpu": [(1, 20480, 1024), (256, 64, 1024), (5, 4096, 1152)],
    "cpu": [(1, 4, 64), (1, 1024, 1024), (1, 20480, 1024)],
    "small": [(2, 8, 64)],
}


def eager(x: Tensor, shift: Tensor, scale: Tensor, branch: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    x = x + gate * branch
    return x, F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def build(shape: Shape, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    return op_providers(modulated_norm_inputs(shape, dtype, device), mode, ops.modulated_norm, eager)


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
