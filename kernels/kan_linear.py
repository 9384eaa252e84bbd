"""Launchers of the KAN layer. `x` is (rows, inputs), and no size is zero.

Each of the three passes (y, dx and the weights' gradients) has two routes. The fused one builds the features anew for
each tile of outputs; the expanded one writes them once and leaves the product to cuBLAS, which wins on wide layers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from colofast.kernels.kan_expanded import _kan_expanded_kernel
from colofast.kernels.kan_fused import _kan_fused_dw_kernel, _kan_fused_dx_kernel, _kan_fused_fwd_kernel
from colofast.kernels.kan_packing import _kan_pack_kernel, _kan_unpack_kernel
from colofast.kernels.launch import Config, cdiv, describe, dot_precision, launch, next_power_of_2, precision_key
from colofast.kernels.tables import tuned

OUTPUT_CLASSES = (64, 128, 256, 384, 768)  # layers are tuned by the first of these that their outputs fit
DEFAULT_FUSED_OUTPUTS = 256  # where an architecture has no table
DEFAULTS: dict[str, Config] = {
    "kan_forward": {"BLOCK_M": 64, "BLOCK_I": 32, "BLOCK_O": 64, "num_warps": 4, "num_stages": 3},
    "kan_dx": {"BLOCK_M": 64, "BLOCK_I": 32, "BLOCK_O": 64, "num_warps": 4, "num_stages": 3},
    "kan_dw": {"BLOCK_M": 32, "BLOCK_I": 64, "BLOCK_O": 64, "num_warps": 4, "num_stages": 3, "programs_per_sm": 4},
}
CHUNK_BYTES, MAX_CHUNKS = 2**30, 8  # of expanded features; each chunk leaves its own copy of the weights' gradient
EVEN_TOLERANCE = 1e-4  # of an interval: below the rounding of fp16, bf16 and TF32


@dataclass(frozen=True)
class Packed:
    """A layer in the layouts of `kan_packing`. It is packed on each call: no cache can see every write to a weight."""

    weights: Tensor
    knots: Tensor
    spacing: Tensor
    order: int

    @property
    def features(self) -> int:
        """How many a row of x expands to."""
        return self.weights.stride(0)

    @property
    def matrix(self) -> Tensor:
        """(outputs, features)"""
        return self.weights.flatten(1)

    def arguments(self, x: Tensor) -> dict[str, Any]:
        """The arguments that every kernel which reads `x` takes."""
        _, features, width = self.weights.shape
        rows, inputs = x.shape
        return {
            "x_ptr": x,
            "knots_ptr": self.knots,
            "spacing_ptr": self.spacing,
            "rows": rows,
            "inputs": inputs,
            "bases": features - 1,
            "width": width,
            "stride_xm": x.stride(0),
            "ORDER": self.order,
        }


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def _is_strict_fp32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and dot_precision(dtype) == "ieee"


def _edge_blocks(spline: Tensor, scaler: Tensor | None, width: int) -> tuple[int, dict[str, Any]]:
    """The programs and arguments that packing and unpacking share."""
    outputs, inputs, bases = spline.shape
    block_k = min(next_power_of_2(bases), 32)
    block_e = 1024 // block_k
    sizes = {"inputs": inputs, "outputs": outputs, "width": width, "BASES": bases, "HAS_SCALER": scaler is not None}
    return cdiv(outputs * width, block_e), {**sizes, "BLOCK_E": block_e, "BLOCK_K": block_k}


def _pack(base: Tensor, spline: Tensor, scaler: Tensor | None, grid: Tensor, order: int, dtype: torch.dtype) -> Packed:
    outputs, inputs, bases = spline.shape
    width = cdiv(inputs, 16) * 16  # aligned rows, for vector loads and cuBLAS
    weights = spline.new_empty((outputs, bases + 1, width), dtype=dtype)
    knots = spline.new_empty((inputs, grid.shape[1] + 2 * order), dtype=torch.float32)
    spacing = knots.new_empty(2)
    # Rounded to fp32, even knots are uneven enough to cost a digit of fp32. And at order 1 the slope jumps at each
    # knot, so x has to be compared with the knots as they are.
    strict = _is_strict_fp32(dtype)
    tolerance = 0.0 if strict or order == 1 else EVEN_TOLERANCE
    programs, arguments = _edge_blocks(spline, scaler, width)
    launch(
        _kan_pack_kernel,
        (1 + programs,),
        spline.device,
        base_ptr=base.contiguous(),
        spline_ptr=spline.contiguous(),
        scaler_ptr=None if scaler is None else scaler.contiguous(),
        grid_ptr=grid,
        w_ptr=weights,
        knots_ptr=knots,
        spacing_ptr=spacing,
        stride_gi=grid.stride(0),
        stride_gk=grid.stride(1),
        tolerance=tolerance,
        ORDER=order,
        ROUND_TO_TF32=dtype == torch.float32 and not strict,
        **arguments,
    )
    return Packed(weights, knots, spacing, order)


def _fused_config(name: str, layer: Packed) -> dict[str, Any] | None:
    """The arguments that configure this pass's fused kernel, or None where it takes the expanded route."""
    (outputs, _, width), dtype, device = layer.weights.shape, layer.weights.dtype, layer.weights.device
    if _is_strict_fp32(dtype):  # no tensor cores, so there is nothing to gain on cuBLAS
        return None
    size = next((f"outputs<={limit}" for limit in OUTPUT_CLASSES if outputs <= limit), "wide")
    default = DEFAULTS[name] | {"fused": int(outputs <= DEFAULT_FUSED_OUTPUTS)}
    config = tuned(name, f"{precision_key(dtype)} {size}", default, device)
    aligned = layer.knots.shape[0] % 16 == 0 and outputs % 16 == 0
    if not aligned:  # scalar loads need an address each, which leaves no registers for a tuned tile
        config = DEFAULTS[name] | {"fused": config["fused"]}
    if name != "kan_dw":  # given no limit on these kernels' registers, ptxas picks a low one and spills to meet it
        lean = aligned and dtype != torch.float32 and not describe(device).architecture.startswith("sm_12")
        config.setdefault("maxnreg", 168 if lean else 255)
    if not config.pop("fused"):
        return None
    block_i = min(config["BLOCK_I"], next_power_of_2(width))
    return {**config, "BLOCK_I": block_i, "PRECISION": dot_precision(dtype), "outputs": outputs}


def _chunks(rows: int, layer: Packed) -> list[slice]:
    count = min(cdiv(rows * layer.features * layer.weights.element_size(), CHUNK_BYTES), MAX_CHUNKS)
    step = cdiv(cdiv(rows, count), 16) * 16  # keeps every chunk as aligned as the first
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def _expand_or_contract(x: Tensor, layer: Packed, features: Tensor, dx: Tensor | None = None) -> None:
    """Writes the features of `x` or, given `dx`, reads their gradient and writes that."""
    arguments, name = layer.arguments(x), "kan_expand" if dx is None else "kan_contract"
    config = tuned(name, precision_key(features.dtype), {"BLOCK_M": 16, "BLOCK_I": 64, "num_warps": 4}, x.device)
    programs = cdiv(arguments["rows"], config["BLOCK_M"]) * cdiv(arguments["width"], config["BLOCK_I"])
    launch(
        _kan_expanded_kernel,
        (programs,),
        x.device,
        features_ptr=features,
        dx_ptr=dx,
        SLOPE=dx is not None,
        **arguments,
        **config,
    )


def _feature_buffers(x: Tensor, layer: Packed) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk of rows, with room for its features. The chunks share that room."""
    chunks = _chunks(x.shape[0], layer)
    buffer = layer.weights.new_empty((chunks[0].stop, layer.features))
    for chunk in chunks:
        yield chunk, buffer[: chunk.stop - chunk.start]


def _expanded(x: Tensor, layer: Packed) -> Iterator[tuple[slice, Tensor]]:
    for chunk, features in _feature_buffers(x, layer):
        _expand_or_contract(x[chunk], layer, features)
        yield chunk, features


def kan_linear_fwd(
    x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor | None, grid: Tensor, order: int, dtype: torch.dtype
) -> Tensor:
    x, layer = _dense_rows(x), _pack(base, spline, scaler, grid, order, dtype)
    (rows, inputs), outputs = x.shape, base.shape[0]
    y = x.new_empty((rows, outputs), dtype=dtype)
    if config := _fused_config("kan_forward", layer):
        programs = cdiv(rows, config["BLOCK_M"]) * cdiv(outputs, config["BLOCK_O"])
        # A few programs would each walk all of many inputs while most of the GPU sat idle; cuBLAS splits that sum.
        if inputs <= 128 or 2 * programs >= describe(x.device).multiprocessors:
            launch(
                _kan_fused_fwd_kernel,
                (programs,),
                x.device,
                w_ptr=layer.weights,
                y_ptr=y,
                **layer.arguments(x),
                **config,
            )
            return y
    for chunk, features in _expanded(x, layer):
        torch.mm(features, layer.matrix.T, out=y[chunk])
    return y


def _input_gradient(dy: Tensor, x: Tensor, layer: Packed, dx: Tensor) -> None:
    if config := _fused_config("kan_dx", layer):
        arguments = layer.arguments(x)
        programs = cdiv(arguments["rows"], config["BLOCK_M"]) * cdiv(arguments["width"], config["BLOCK_I"])
        launch(
            _kan_fused_dx_kernel,
            (programs,),
            x.device,
            dy_ptr=dy,
            w_ptr=layer.weights,
            dx_ptr=dx,
            stride_dym=dy.stride(0),
            **arguments,
            **config,
        )
        return
    for chunk, d_features in _feature_buffers(x, layer):
        torch.mm(dy[chunk], layer.matrix, out=d_features)
        _expand_or_contract(x[chunk], layer, d_features, dx[chunk])


def _packed_weight_gradient(dy: Tensor, x: Tensor, layer: Packed) -> Tensor:
    """Summed over parts of the rows and then over the parts, without atomics, so it repeats bit for bit."""
    rows, (outputs, features, width) = x.shape[0], layer.weights.shape
    if config := _fused_config("kan_dw", layer):
        tiles = features * cdiv(width, config["BLOCK_I"]) * cdiv(outputs, config["BLOCK_O"])
        wanted = max(config.pop("programs_per_sm") * describe(x.device).multiprocessors // tiles, 1)
        rows_per_part = cdiv(cdiv(rows, wanted), 256) * 256
        parts = x.new_empty((cdiv(rows, rows_per_part), outputs, features, width), dtype=torch.float32)
        launch(
            _kan_fused_dw_kernel,
            (tiles, parts.shape[0]),
            x.device,
            dy_ptr=dy,
            parts_ptr=parts,
            stride_dym=dy.stride(0),
            rows_per_part=rows_per_part,
            **layer.arguments(x),
            **config,
        )
    else:
        parts = dy.new_empty((len(_chunks(rows, layer)), outputs, features * width))
        for part, (chunk, chunk_features) in zip(parts, _expanded(x, layer), strict=True):
            torch.mm(dy[chunk].T, chunk_features, out=part)
    return parts[0] if parts.shape[0] == 1 else parts.sum(0, dtype=torch.float32)


def kan_linear_bwd(
    dy: Tensor,
    x: Tensor,
    base: Tensor,
    spline: Tensor,
    scaler: Tensor | None,
    grid: Tensor,
    order: int,
    gradients: Sequence[Tensor],
) -> None:
    """Fills those of `gradients` (of x, base, spline and scaler) that are not empty."""
    dx, d_base, d_spline, d_scaler = gradients
    dy, x, layer = _dense_rows(dy), _dense_rows(x), _pack(base, spline, scaler, grid, order, dy.dtype)
    if dx.numel():
        _input_gradient(dy, x, layer, dx)
    if d_base.numel():
        programs, arguments = _edge_blocks(spline, scaler, layer.weights.shape[2])
        launch(
            _kan_unpack_kernel,
            (programs,),
            x.device,
            dw_ptr=_packed_weight_gradient(dy, x, layer),
            spline_ptr=spline.contiguous(),
            scaler_ptr=None if scaler is None else scaler.contiguous(),
            d_base_ptr=d_base,
            d_spline_ptr=d_spline,
            d_scaler_ptr=None if scaler is None else d_scaler,
            **arguments,
        )
