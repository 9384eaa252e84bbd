"""`fused_conv` on a CPU, beside oneDNN in each layout and NNPACK."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import BOTH, Modes, Providers, Scale, Workload, op_providers
from bench.rivals import nnpack
from colofast import ops
from colofast.tuning.calls import as_weights, op_call
from colofast.tuning.inputs import conv_inputs, maps

EPS = 1e-6


class Shape(NamedTuple):
    x: tuple[int, int, int, int]  # N, C, H, W
    outputs: int
    groups: int = 0  # of the norm before the convolution, if there is one
    residual: bool = False
    upsample: bool = False

    def __str__(self) -> str:
        fused = " norm" * bool(self.groups) + " residual" * self.residual + " upsample" * self.upsample
        return "N={} C={} H={} W={} K={}".format(*self.x, self.outputs) + fused


WORK: dict[Scale, list[tuple[Shape, Modes]]] = {
    "cpu": [
        (Shape((1, 8, 8, 8), 8), BOTH),
        (Shape((2, 37, 33, 47), 51, residual=True), BOTH),
        (Shape((4, 1280, 8, 8), 1280, 32), BOTH),  # deep in SVD's UNet, where weights outweigh pixels
        # Stable Diffusion's decoder, making a frame of 640x512.
        (Shape((1, 512, 64, 80), 512, 32, residual=True), BOTH),
        (Shape((1, 512, 64, 80), 512, upsample=True), BOTH),
        (Shape((1, 256, 256, 320), 256), ("forward",)),
        (Shape((1, 128, 512, 640), 128, 32, residual=True), ("forward",)),
    ],
    "small": [(Shape((2, 8, 5, 6), 12, 2, residual=True, upsample=True), BOTH)],
}


def _parts(shape: Shape, rest: tuple[Tensor, ...]) -> tuple[Any, Tensor | None]:
    """The norm and the residual, as `fused_conv` takes them."""
    return (shape.groups, rest[0], rest[1], EPS) if shape.groups else None, rest[-1] if shape.residual else None


def ours(shape: Shape, x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
    norm, residual = _parts(shape, rest)
    return ops.fused_conv(x, weight, bias, norm=norm, residual=residual, upsample=shape.upsample)


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x, weight, bias, padding=1)


def plain(shape: Shape, conv: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
    norm, residual = _parts(shape, rest)
    if norm:
        x = F.silu(F.group_norm(x, *norm))
    y = conv(F.interpolate(x, scale_factor=2.0) if shape.upsample else x, weight, bias)
    return y if residual is None else y + residual


def make_inputs(shape: Shape, device: torch.device) -> list[Tensor]:
    """x, weight and bias; then gamma and beta, and the residual, where the shape has them. All are channels-last."""
    batch, channels, *sides = shape.x
    inputs = conv_inputs(shape.x, shape.outputs, torch.float32, device)
    if shape.groups:
        inputs += as_weights(torch.randn(2, channels, device=device))
    if shape.residual:
        size = batch, shape.outputs, *(side * (1 + shape.upsample) for side in sides)
        inputs.append(maps(size, torch.float32, device))
    return inputs


def build(shape: Shape, mode: str, device: torch.device) -> Providers:
    inputs = make_inputs(shape, device)
    planar = [x.contiguous() for x in inputs]
    return op_providers(inputs, mode, partial(ours, shape), partial(plain, shape, conv3x3)) | {
        "eager-nchw": partial(op_call, partial(plain, shape, conv3x3), planar, mode),
        "nnpack": partial(op_call, partial(plain, shape, nnpack.conv3x3), planar, mode),
    }


def workloads(scale: Scale) -> Iterator[Workload]:
    for shape, modes in WORK.get(scale, []):
        for mode in modes:
            yield Workload("fused_conv", str(shape), torch.float32, mode, partial(build, shape, mode))
