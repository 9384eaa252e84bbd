"""`KANLinear` beside efficient-kan's formulation and `inkan`, and its yardstick: a dense layer of the same work."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import BOTH, Call, Modes, Providers, Scale, Sweep, Workload, grid, op_call, op_providers
from bench.rivals.efficient_kan import efficient_kan
from bench.rivals.weights import as_weights
from colofast import ops
from colofast.nn import KANLinear

ORDER = 3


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


def make_inputs(shape: Shape, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """x, base_weight, spline_weight and spline_scaler, with a spline term as large as the base term."""
    base, scaler = torch.randn(2, shape.outputs, shape.width, device=device) * shape.width**-0.5
    spline = torch.randn(*base.shape, shape.grid_size + ORDER, device=device)
    x = torch.randn(shape.rows, shape.width, device=device)
    return [x.to(dtype), *as_weights(weight.to(dtype) for weight in (base, spline, scaler))]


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
    layer, inputs = KANLinear(shape.width, shape.outputs, shape.grid_size).to(device), make_inputs(shape, dtype, device)
    knots = {torch.float32: layer.grid, dtype: layer.grid.to(dtype)}

    def eager(x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor) -> Tensor:
        return efficient_kan(x, base, spline, scaler, knots[x.dtype], ORDER)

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
        terms = shape.grid_size + ORDER + 1 if scale == "gpu" else ORDER + 2
        for mode in modes:
            flops = 2 * shape.rows * terms * shape.width * shape.outputs * (3 if mode == "train" else 1)
            weights = shape.width * shape.outputs * (shape.grid_size + ORDER + 2)
            # Backward reads x, dy and the weights, and writes the gradients of x and the weights.
            x, y = shape.rows * shape.width, shape.rows * shape.outputs
            size = 3 * x + 2 * y + 3 * weights if mode == "train" else x + y + weights
            workload = partial(Workload, shape=str(shape), dtype=dtype, mode=mode, flops=flops)
            yield workload("kan_linear", build=partial(build, shape, dtype, mode), bytes=size * dtype.itemsize)
            if shape.width in YARDSTICK_WIDTHS and shape.rows > 1:
                yield workload("kan_linear_yardstick", build=partial(build_yardstick, shape, terms, dtype, mode))


def tuning_call(width: int, wanted: int | None, device: torch.device) -> Call:
    """The forward pass, and the gradient of the argument at `wanted` if any."""
    inputs = make_inputs(Shape(32768, width), torch.float16, device)
    layer = partial(ops.kan_linear, grid=KANLinear(width, 1).grid.to(device))
    if wanted is None:
        return op_call(layer, inputs, "forward")
    return op_call(
        lambda leaf: layer(*[leaf if n == wanted else x for n, x in enumerate(inputs)]), [inputs[wanted]], "train"
    )


# These fit sm_90 without spilling, under autocast too.
TILE_FIELDS = "BLOCK_M", "BLOCK_I", "BLOCK_O", "num_warps", "num_stages", "maxnreg"
FUSED_TILES: dict[str, list[tuple[int, ...]]] = {
    "kan_forward": [
        *[(64, 32, 64, 4, 3, 128), (64, 64, 64, 4, 3, 255), (128, 32, 64, 8, 3, 128), (128, 64, 64, 8, 3, 255)],
        *[(64, 32, 128, 4, 4, 255), (128, 32, 128, 8, 4, 255)],
    ],
    "kan_dx": [
        *[(64, 32, 64, 4, 3, 128), (64, 64, 64, 4, 3, 255), (128, 32, 64, 8, 3, 128), (64, 64, 64, 4, 4, 255)],
        *[(128, 64, 64, 8, 4, 255), (64, 64, 128, 4, 3, 255), (128, 64, 128, 8, 3, 255)],
    ],
    "kan_dw": [
        *[(32, 64, 64, 4, 3), (64, 64, 64, 4, 3), (64, 64, 128, 4, 3), (64, 64, 128, 8, 3), (64, 128, 128, 8, 3)],
        *[(32, 64, 256, 8, 3), (32, 128, 256, 8, 3)],
    ],
}


def sweeps() -> Iterator[Sweep]:
    """One sweep for each pass and class of width. The expanded route competes, so they also find the threshold."""
    tiles = [
        {"BLOCK_M": m, "BLOCK_I": i, "num_warps": w}
        for m, i, w in [(16, 64, 4), (8, 128, 4), (16, 128, 4), (16, 128, 8)]
    ]
    yield Sweep("kan_expand", partial(tuning_call, 1280, None), tiles)
    yield Sweep("kan_contract", partial(tuning_call, 1280, 0), tiles)
    for kernel, wanted in ("kan_forward", None), ("kan_dx", 0), ("kan_dw", 2):
        extras = grid(programs_per_sm=[2, 6]) if kernel == "kan_dw" else [{}]
        for width in 64, 128, 256, 320, 640, 1280:
            fitting = [tile for tile in FUSED_TILES[kernel] if max(tile[1:3]) <= width]
            if width >= 640:  # only the largest tiles have a chance against cuBLAS
                fitting = fitting[-3:]
            fused = [
                {"fused": 1, **dict(zip(TILE_FIELDS, tile, strict=False)), **extra}
                for tile in fitting
                for extra in extras
            ]
            yield Sweep(kernel, partial(tuning_call, width, wanted), [{"fused": 0}, *fused])
