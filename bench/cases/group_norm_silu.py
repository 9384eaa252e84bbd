"""`group_norm_silu` at the sizes of Stable Diffusion's decoder making 640x512 frames."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import BOTH, Call, Providers, Scale, Sweep, Workload, grid, op_call, op_providers
from colofast import ops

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


def eager(x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor, *residual: Tensor) -> object:
    x = x + input_bias[:, None, None]
    x = x + residual[0] if residual else x
    y = F.silu(F.group_norm(x, GROUPS, weight, bias, 1e-6))
    return (x, y) if residual else y


def make_inputs(shape: Shape, has_residual: bool, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    def images() -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)

    inputs = [images(), *torch.randn(3, shape[1], dtype=dtype, device=device)]
    return [*inputs, images()] if has_residual else inputs


def build(shape: Shape, has_residual: bool, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    return op_providers(make_inputs(shape, has_residual, dtype, device), mode, ours, eager)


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


def tuning_call(has_residual: bool, mode: str, device: torch.device) -> Call:
    return op_call(ours, make_inputs((4, 256, 256, 320), has_residual, torch.float16, device), mode)


def sweeps() -> Iterator[Sweep]:
    # programs_per_sm only changes the grid, so each kernel is compiled 6 times, or 4 in the backward pass.
    loads = [
        {"tile": 2048, "num_warps": 4, "STAGES": 1},
        {"tile": 2048, "num_warps": 4, "STAGES": 3},
        {"tile": 1024, "num_warps": 4, "STAGES": 4},
        {"tile": 4096, "num_warps": 8, "STAGES": 3},
        {"tile": 4096, "num_warps": 4, "STAGES": 1},
        {"tile": 4096, "num_warps": 4, "STAGES": 3},
    ]
    forward, backward = (
        [load | programs for load in chosen for programs in grid(programs_per_sm=[8, 16, 48])]
        for chosen in (loads, loads[:4])
    )
    yield Sweep("group_norm_silu_moments", partial(tuning_call, False, "forward"), forward)
    yield Sweep("group_norm_silu_moments", partial(tuning_call, True, "forward"), forward)
    yield Sweep("group_norm_silu_fwd", partial(tuning_call, False, "forward"), forward)
    yield Sweep("group_norm_silu_bwd_sums", partial(tuning_call, True, "train"), backward)
    yield Sweep("group_norm_silu_bwd", partial(tuning_call, True, "train"), backward)
