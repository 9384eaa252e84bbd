"""The three ops of SVD's patch, at the UNet's widths for 16 frames of 256x256 with guidance."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Call, Providers, Scale, Sweep, Workload, grid, op_call, op_providers
from bench.rivals.weights import as_weights
from colofast import ops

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
    shapes: Callable[[Shape], list[tuple[int, ...]]]
    passes: tuple[int, int]  # activations read or written: forward, and forward and backward
    products: int = 0  # of an activation and a width x width matrix, forward


OPS = {
    "add_layer_norm": Op(add_layer_norm, lambda x: [x, x[2:], x[2:], x, x[::2]], (4, 8)),
    "blend": Op(blend, lambda x: [x, x, x[:1], x, x[::2]], (4, 10)),
    "geglu_mlp": Op(geglu_mlp, lambda x: [x, (8 * x[2], x[2]), (8 * x[2],), (x[2], 4 * x[2]), x[2:]], (2, 5), 12),
}


def make_inputs(name: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    x, *rest = (torch.randn(size, dtype=dtype, device=device) for size in OPS[name].shapes(shape))
    return [x, *(as_weights(tensor * shape[2] ** -0.5 for tensor in rest) if OPS[name].products else rest)]


def build(name: str, shape: Shape, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    return op_providers(make_inputs(name, shape, dtype, device), mode, getattr(ops, name), OPS[name].eager)


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.float16 if scale == "gpu" else torch.float32
    for name, op in OPS.items():
        for shape in SHAPES[scale]:
            label, size = "groups={} rows={} width={}".format(*shape), math.prod(shape)
            flops, moved = 2 * op.products * size * shape[2], [count * size * dtype.itemsize for count in op.passes]
            forward, train = (partial(build, name, shape, dtype, mode) for mode in ("forward", "train"))
            yield Workload(name, label, dtype, "forward", forward, flops, moved[0])
            yield Workload(name, label, dtype, "train", train, 3 * flops, moved[1])


def tuning_call(name: str, shape: Shape, mode: str, device: torch.device) -> Call:
    return op_call(getattr(ops, name), make_inputs(name, shape, torch.float16, device), mode)


def sweeps() -> Iterator[Sweep]:
    products = grid(fused=[1], BLOCK_M=[128], BLOCK_N=[64, 128], num_warps=[4, 8], num_stages=[3, 4])
    for shape in SHAPES["gpu"]:
        yield Sweep("geglu_linear", partial(tuning_call, "geglu_mlp", shape, "forward"), [{"fused": 0}, *products])
        tiles = grid(BLOCK_R=[1, 4], num_warps=[2, 4, 8])
        yield Sweep("add_layer_norm_fwd", partial(tuning_call, "add_layer_norm", shape, "forward"), tiles)
        yield Sweep("add_layer_norm_bwd", partial(tuning_call, "add_layer_norm", shape, "train"), tiles)
    widest = SHAPES["gpu"][0]
    for kernel, name in {"geglu": "geglu_mlp", "blend": "blend"}.items():
        call = partial(tuning_call, name, widest, "train")
        yield Sweep(f"{kernel}_fwd", call, grid(tile=[1024, 4096], STEPS=[1, 2]))
        yield Sweep(f"{kernel}_bwd", call, grid(tile=[1024, 2048], STEPS=[2, 8], num_warps=[4, 8]))
