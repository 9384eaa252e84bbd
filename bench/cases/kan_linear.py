"""`KANLinear` beside efficient-kan's formulation and `inkan`, and its yardstick: a dense layer of the same work."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import BOTH, Modes, Providers, Scale, Workload, op_providers
from bench.rivals.efficient_kan import efficient_kan
from colofast.nn import KANLinear
from colofast.tuning.calls import Call, op_call
from colofast.tuning.inputs import SPLINE_ORDER, kan_inputs


class Shape(NamedTuple):
    rows: int
    width: int
    grid_size: int = 5
    out: int | None = None  # where it differs from the width

    @property
    def outputs(self) -> int:
        return self.out or self.width

    def __str__(self) -> str:
        return f"rows={self.rows} width={self.width}{f' out={self.out}' if self.out else ''} G={self.grid_size}"


WORK: dict[Scale, list[tuple[Shape, Modes]]] = {
    "gpu": [
        (Shape(65536, 64), BOTH),
        (Shape(65536, 128), ("train",)),
        (Shape(65536, 256), ("train",)),
        (Shape(65536, 320), BOTH),
        (Shape(65536, 640), ("train",)),
        (Shape(32768, 1280), BOTH),
        (Shape(4096, 320), ("train",)),
        (Shape(262144, 64), ("train",)),
        (Shape(65536, 128, 20), ("train",)),
    ],
    "cpu": [
        *[(Shape(4096, width), BOTH) for width in (64, 320, 1280)],
        (Shape(4500, 300, out=256), BOTH),
        (Shape(4096, 320, 20), ("forward",)),
        *[(Shape(1, width), BOTH) for width in (64, 1280)],
    ],
    "small": [(Shape(32, 16, out=12), BOTH)],
}
YARDSTICK_WIDTHS = (1280, 16)


def through_module(layer: torch.nn.Module) -> Callable[..., Tensor]:
    def call(x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor) -> Tensor:
        vars(layer).update(base_weight=base, spline_weight=spline, spline_scaler=scaler)  # found before its parameters
        return layer(x)

    return call


def inkan_call(shape: Shape, inputs: list[Tensor], mode: str) -> Call:
    """inkan has one packed weight and no scaler. Forward, it is given that ready-made; in training it is derived."""
    from inkan import KANLayer

    layer = KANLayer(shape.width, shape.outputs, shape.grid_size).to(inputs[0].device)

    def pack(base: Tensor, spline: Tensor, scaler: Tensor) -> Tensor:
        return torch.cat([(spline * scaler[..., None]).flatten(1), base], dim=1)

    def call(x: Tensor, weight: Tensor) -> Tensor:
        vars(layer)["weight"] = weight
        with torch.autocast(x.device.type, x.dtype, enabled=x.dtype != torch.float32):  # its knots stay fp32
            return layer(x)

    if mode == "train":
        return op_call(lambda x, *weights: call(x, pack(*weights)), inputs, mode)
    return op_call(call, [inputs[0], pack(*inputs[1:])], mode)


def build(shape: Shape, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    layer = KANLinear(shape.width, shape.outputs, shape.grid_size).to(device)
    inputs = kan_inputs((shape.rows, shape.width, shape.outputs), shape.grid_size, dtype, device)
    knots = {torch.float32: layer.grid, dtype: layer.grid.to(dtype)}

    def eager(x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor) -> Tensor:
        return efficient_kan(x, base, spline, scaler, knots[x.dtype], SPLINE_ORDER)

    providers = op_providers(inputs, mode, through_module(layer), eager)
    return {**providers, "inkan": partial(inkan_call, shape, inputs, mode)}


def build_yardstick(shape: Shape, terms: int, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    x, weight = (
        torch.randn(rows, terms * shape.width, dtype=dtype, device=device) for rows in (shape.rows, shape.outputs)
    )
    return {"eager": partial(op_call, F.linear, [x, weight * weight.shape[1] ** -0.5], mode)}


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.float16 if scale == "gpu" else torch.float32
    for shape, modes in WORK[scale]:
        # Tensor cores multiply every basis and SiLU; a CPU only the live bases and SiLU.
        terms = shape.grid_size + SPLINE_ORDER + 1 if scale == "gpu" else SPLINE_ORDER + 2
        for mode in modes:
            flops = 2 * shape.rows * terms * shape.width * shape.outputs * (3 if mode == "train" else 1)
            weights = shape.width * shape.outputs * (shape.grid_size + SPLINE_ORDER + 2)
            # Backward reads x, dy and the weights, and writes the gradients of x and the weights.
            x, y = shape.rows * shape.width, shape.rows * shape.outputs
            size = 3 * x + 2 * y + 3 * weights if mode == "train" else x + y + weights
            workload = partial(Workload, shape=str(shape), dtype=dtype, mode=mode, flops=flops)
            yield workload("kan_linear", build=partial(build, shape, dtype, mode), bytes=size * dtype.itemsize)
            if shape.width in YARDSTICK_WIDTHS and shape.rows > 1:
                yield workload("kan_linear_yardstick", build=partial(build_yardstick, shape, terms, dtype, mode))
