"""`group_norm_silu` at the sizes of Stable Diffusion's decoder making 640x512 frames."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import BOTH, Providers, Scale, Workload, op_providers
from bench.rivals import liger
from colofast import ops
from colofast.tuning.calls import op_call
from colofast.tuning.inputs import group_norm_inputs

Shape = tuple[int, int, int, int]  # N, C, H, W
GROUPS = 32
SETTINGS: dict[Scale, list[tuple[Shape, bool, Literal["forward", "train"]]]] = {  # shape, with a residual, mode
    "gpu": [
        ((4, 128, 512, 640), False, "forward"),
        ((4, 128, 512, 640), True, "forward"),
        ((4, 256, 256, 320), False, "forward"),
        ((16, 512, 64, 80), True, "forward"),
        ((4, 256, 256, 320), True, "train"),
    ],
    "cpu": [
        *(((1, 64, 4, 4), False, mode) for mode in BOTH),
        ((1, 512, 64, 80), True, "forward"),
        *(((1, 128, 512, 640), False, mode) for mode in BOTH),
    ],
    "small": [((2, 64, 4, 5), False, "forward"), ((2, 64, 4, 5), True, "train")],
}


def ours(x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor, *residual: Tensor) -> object:
    skip = residual[0] if residual else None
    return ops.group_norm_silu(x, GROUPS, weight, bias, 1e-6, input_bias=input_bias, residual=skip)


def eager(
    x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor, *residual: Tensor, norm: Any = F.group_norm
) -> object:
    x = x + input_bias[:, None, None]
    x = x + residual[0] if residual else x
    y = F.silu(norm(x, GROUPS, weight, bias, 1e-6))
    return (x, y) if residual else y


def build(shape: Shape, has_residual: bool, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    inputs = group_norm_inputs(shape, has_residual, dtype, device)
    # Liger's kernel takes NCHW, so it is given that, as a model that used it would.
    rivals = {
        name: lambda rival=rival: op_call(rival, [x.contiguous() for x in inputs], mode)
        for name, rival in liger.as_rival(partial(eager, norm=liger.group_norm), device).items()
    }
    return op_providers(inputs, mode, ours, eager) | rivals


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.float16 if scale == "gpu" else torch.float32
    for shape, has_residual, mode in SETTINGS[scale]:
        name = "N={} C={} H={} W={} residual={:d}".format(*shape, has_residual)
        # Forward reads x twice and writes y; a residual is read, and the total written.
        # Backward reads x and dy twice and writes dx; a residual adds the total's gradient.
        passes = 3 + 2 * has_residual + (5 + has_residual) * (mode == "train")
        size = math.prod(shape) * dtype.itemsize
        providers = partial(build, shape, has_residual, dtype, mode)
        yield Workload("group_norm_silu", name, dtype, mode, providers, bytes=passes * size)
