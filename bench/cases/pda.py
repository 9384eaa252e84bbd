"""`pda` on the output of SVD's first down block."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bench.registry import Call, Providers, Scale, Sweep, Workload, grid, op_call, op_providers
from bench.rivals.depthpilot import plain_pda
from colofast import ops

Shape = tuple[int, int, int, int]  # frames, channels, height, width
SHAPES: dict[Scale, list[Shape]] = {
    "gpu": [(32, 320, 16, 16), (50, 320, 36, 64)],  # 256x256 and 1024x576, with guidance
    "cpu": [(32, 320, 16, 16)],
    "small": [(2, 32, 4, 4)],
}


def make_inputs(shape: Shape, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    maps = [torch.randn(shape, dtype=dtype, device=device).to(memory_format=torch.channels_last) for _ in range(2)]
    return [*maps, torch.tensor(0.5, dtype=dtype, device=device)]


def build(shape: Shape, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    return op_providers(make_inputs(shape, dtype, device), mode, ops.pda, plain_pda)


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.float16 if scale == "gpu" else torch.float32
    for shape in SHAPES[scale]:
        name, size = "N={} C={} H={} W={}".format(*shape), math.prod(shape) * dtype.itemsize
        # Forward reads two tensors and writes one; backward reads three and writes two.
        for mode, passes in ("forward", 3), ("train", 8):
            yield Workload("pda", name, dtype, mode, partial(build, shape, dtype, mode), bytes=passes * size)  # type: ignore[arg-type]


def tuning_call(mode: str, device: torch.device) -> Call:
    return op_call(ops.pda, make_inputs(SHAPES["gpu"][0], torch.float16, device), mode)


def sweeps() -> Iterator[Sweep]:
    candidates = grid(BLOCK=[1024, 2048], num_warps=[4], programs_per_sm=[2, 4, 8, 16])
    yield Sweep("pda_fwd", partial(tuning_call, "forward"), candidates)
    yield Sweep("pda_bwd", partial(tuning_call, "train"), candidates)
