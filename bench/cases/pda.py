"""`pda` on the output of SVD's first down block."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from bench.registry import Providers, Scale, Workload, op_providers
from bench.rivals.depthpilot import plain_pda
from colofast import ops
from colofast.tuning.inputs import pda_inputs

Shape = tuple[int, int, int, int]  # frames, channels, height, width
SHAPES: dict[Scale, list[Shape]] = {
    "gpu": [(32, 320, 16, 16), (50, 320, 36, 64)],  # 256x256 and 1024x576, with guidance
    "cpu": [(32, 320, 16, 16)],
    "small": [(2, 32, 4, 4)],
}


def build(shape: Shape, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    return op_providers(pda_inputs(shape, dtype, device), mode, ops.pda, plain_pda)


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.float16 if scale == "gpu" else torch.float32
    for shape in SHAPES[scale]:
        name, size = "N={} C={} H={} W={}".format(*shape), math.prod(shape) * dtype.itemsize
        # Forward reads two tensors and writes one; backward reads three and writes two.
        for mode, passes in ("forward", 3), ("train", 8):
            yield Workload("pda", name, dtype, mode, partial(build, shape, dtype, mode), bytes=passes * size)  # type: ignore[arg-type]
