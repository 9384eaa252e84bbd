"""The three ops of SVD's patch, at the UNet's widths for 16 frames of 256x256 with guidance."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Providers, Scale, Workload, op_providers
from bench.rivals import liger
from colofast import ops
from colofast.tuning.inputs import add_layer_norm_inputs, blend_inputs, geglu_mlp_inputs

Shape = tuple[int, int, int]  # frames, tokens in each, width
SHAPES: dict[Scale, list[Shape]] = {
    "gpu": [(32, 1024, 320), (32, 256, 640), (32, 64, 1280)],
    "cpu": [(4, 256, 320)],
    "small": [(2, 4, 16)],
}


def add_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, branch: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    total = x + branch
    return total, F.layer_norm(total + offset[:, None], weight.shape, weight, bias)


def blend(x: Tensor, branch: Tensor, share: Tensor, base: Tensor, offset: Tensor) -> Tensor:
    return torch.lerp(x, base + branch, share[:, None, None]) + offset[:, None]


def geglu_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    value, gate = F.linear(x, w1, b1).chunk(2, dim=-1)
    return F.linear(value * F.gelu(gate), w2, b2)


class Op(NamedTuple):
    eager: Callable[..., Any]
    inputs: Callable[..., list[Tensor]]
    passes: tuple[int, int]  # activations read or written: forward, and forward and backward
    products: int = 0  # of an activation and a width x width matrix, forward
    liger: Callable[..., Any] | None = None


OPS = {
    "add_layer_norm": Op(add_layer_norm, add_layer_norm_inputs, (4, 8), liger=liger.add_layer_norm),
    "blend": Op(blend, blend_inputs, (4, 10)),
    "geglu_mlp": Op(geglu_mlp, geglu_mlp_inputs, (2, 5), 12, liger.geglu_mlp),
}


def build(name: str, shape: Shape, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    op = OPS[name]
    inputs = op.inputs(shape, dtype, device)
    return op_providers(inputs, mode, getattr(ops, name), op.eager, **liger.as_rival(op.liger, device))


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.float16 if scale == "gpu" else torch.float32
    for name, op in OPS.items():
        for shape in SHAPES[scale]:
            label, size = "groups={} rows={} width={}".format(*shape), math.prod(shape)
            flops, moved = 2 * op.products * size * shape[2], [count * size * dtype.itemsize for count in op.passes]
            forward, train = (partial(build, name, shape, dtype, mode) for mode in ("forward", "train"))
            yield Workload(name, label, dtype, "forward", forward, flops, moved[0])
            yield Workload(name, label, dtype, "train", train, 3 * flops, moved[1])
