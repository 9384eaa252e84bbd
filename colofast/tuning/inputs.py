"""Random arguments for the ops, laid out as the models leave them. The benchmarks use these too."""

import torch
from torch import Tensor

from colofast.models.endogen.model import EndoGen
from colofast.specs.endogen import EndoGenConfig
from colofast.tuning.calls import as_weights

Sizes = tuple[int, ...]
SPLINE_ORDER = 3
SAT_SEGMENT, SAT_P_MAX = 8, 1.0  # see `sat_inputs`


def normal(shapes: list[Sizes], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def maps(shape: Sizes, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)


def with_weights(shapes: list[Sizes], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """An activation, and then weights that keep its scale."""
    x, *weights = normal(shapes, dtype, device)
    return [x, *as_weights(weight * x.shape[-1] ** -0.5 for weight in weights)]


def attention_inputs(shape: Sizes, embed: bool, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Packed qkv for (..., heads, dim), and perhaps embed and lam."""
    return normal([(*shape[:-2], 3, *shape[-2:]), *([shape, shape[-2:]] if embed else [])], dtype, device)


def modulated_norm_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """x, shift, scale, branch and gate, for (groups, rows, width)."""
    modulation = shape[0], 1, shape[2]
    return normal([shape, modulation, modulation, shape, modulation], dtype, device)


def add_layer_norm_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """x, weight, bias, branch and offset, for (groups, rows, width)."""
    return normal([shape, shape[2:], shape[2:], shape, shape[::2]], dtype, device)


def blend_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """x, branch, share, base and offset, for (groups, rows, width)."""
    return normal([shape, shape, shape[:1], shape, shape[::2]], dtype, device)


def gelu_mlp_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    width = shape[-1]
    return with_weights([shape, (4 * width, width), (4 * width,), (width, 4 * width), (width,)], dtype, device)


def geglu_mlp_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    width = shape[-1]
    return with_weights([shape, (8 * width, width), (8 * width,), (width, 4 * width), (width,)], dtype, device)


def swiglu_mlp_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    rows, width, hidden = shape
    return with_weights([(rows, width), (hidden, width), (hidden, width), (width, hidden)], dtype, device)


def linear_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    rows, width, outputs = shape
    return with_weights([(rows, width), (outputs, width), (outputs,)], dtype, device)


def kan_inputs(shape: Sizes, grid_size: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """x, base_weight, spline_weight and spline_scaler, with a spline term as large as the base term."""
    rows, width, outputs = shape
    x, base, scaler = with_weights([(rows, width), (outputs, width), (outputs, width)], dtype, device)
    return [x, base, *as_weights(normal([(outputs, width, grid_size + SPLINE_ORDER)], dtype, device)), scaler]


def group_norm_inputs(shape: Sizes, residual: bool, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """x, weight, bias, input_bias and perhaps the residual, for (N, C, H, W)."""
    inputs = [maps(shape, dtype, device), *normal([shape[1:2]] * 3, dtype, device)]
    return [*inputs, maps(shape, dtype, device)] if residual else inputs


def conv_inputs(shape: Sizes, outputs: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """x (N, C, H, W), a 3x3 weight and a bias."""
    weight = maps((outputs, shape[1], 3, 3), dtype, device) * (9 * shape[1]) ** -0.5
    return [maps(shape, dtype, device), *as_weights([weight, *normal([(outputs,)], dtype, device)])]


def pda_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [maps(shape, dtype, device), maps(shape, dtype, device), torch.tensor(0.5, dtype=dtype, device=device)]


def sat_inputs(shape: Sizes, rule: str, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Back ends draw different numbers, so to be comparable each rate must be 0 or 1, which takes the same work.

    15% of the scores are zero, a usual share to drop, and the rest are equal.
    """
    clips, length, channels = shape
    levels = torch.randint(-64, 64, (clips, length // SAT_SEGMENT, 1, channels), device=device)
    varies = torch.rand((*levels.shape[:3], 1 if rule == "paper" else channels), device=device) > 0.15
    wave = torch.arange(SAT_SEGMENT, device=device)[:, None] % 2
    return [(levels.to(dtype) + (varies * wave).to(dtype)).flatten(1, 2)]


def random_gpt(preset: str, grid_size: int, vocab_size: int, dtype: torch.dtype, device: torch.device) -> EndoGen:
    config = EndoGenConfig.preset(preset, grid_size=grid_size, vocab_size=vocab_size, attributes={"label": "01234567"})
    with device:
        model = EndoGen(config)
    torch.nn.init.normal_(model.output.weight, std=config.width**-0.5)
    return model.to(dtype).eval()
