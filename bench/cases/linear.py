"""`linear` on a CPU, beside `F.linear`."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import BOTH, Modes, Providers, Scale, Workload, op_providers
from colofast import ops
from colofast.tuning.inputs import linear_inputs

Shape = tuple[int, int, int]  # rows, inputs, outputs
WORK: dict[Scale, list[tuple[Shape, Modes]]] = {
    "cpu": [
        ((3, 37, 51), BOTH),
        ((1, 768, 2304), ("forward",)),  # EndoGen, decoding one clip
        ((256, 1280, 1280), ("forward",)),  # deep in SVD's UNet
        ((5120, 384, 1536), BOTH),  # ColoDiff `small`, on 4 frames of 640x512
        ((5120, 1536, 384), ("forward",)),
    ],
    "small": [((5, 12, 7), BOTH)],
}


def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def build(shape: Shape, mode: str, device: torch.device) -> Providers:
    return op_providers(linear_inputs(shape, torch.float32, device), mode, ops.linear, eager)


def workloads(scale: Scale) -> Iterator[Workload]:
    for shape, modes in WORK.get(scale, []):
        for mode in modes:
            name = "rows={} width={} out={}".format(*shape)
            yield Workload("linear", name, torch.float32, mode, partial(build, shape, mode))
