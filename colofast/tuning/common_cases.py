"""The shapes that are tuned for when no model is named: those of the three models, the most used first."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from colofast import ops
from colofast.devices import half_dtype
from colofast.models.endogen.decoding import Decoder, empty_cache
from colofast.models.endogen.model import EndoGen
from colofast.models.endogen.transformer import rope_table
from colofast.ops.fp8 import hardware_obstacle
from colofast.ops.sample_tokens import TokenSampling, noise_size, race_noise_, sample_tokens
from colofast.patching.autoencoder.rewrites import upsample_conv
from colofast.tuning import inputs
from colofast.tuning.calls import Call, Case, Cast, op_call
from colofast.tuning.inputs import Sizes

VOCABULARY = 16384
MakeInputs = Callable[[Sizes, torch.dtype, torch.device], list[Tensor]]


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor, residual: Any = None) -> Any:
    return ops.group_norm_silu(x, 32, weight, bias, input_bias=input_bias, residual=residual)


def _attention_inputs(shape: Sizes, *where: Any) -> list[Tensor]:
    return inputs.attention_inputs(shape, True, *where)


def _conv_inputs(shape: Sizes, *where: Any) -> list[Tensor]:
    return inputs.conv_inputs(shape, shape[1], *where)


def _residual_inputs(shape: Sizes, *where: Any) -> list[Tensor]:
    x, _, _, bias, residual = inputs.group_norm_inputs(shape, True, *where)
    return [x, residual, bias]


def _rope_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [*inputs.normal([shape], dtype, device), rope_table(32, shape[-1])[1 : shape[1] + 1].to(device)]


def _loss_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [*inputs.linear_inputs(shape, dtype, device)[:2], torch.randint(shape[2], shape[:1], device=device)]


def _sampler_inputs(shape: Sizes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    noise = race_noise_(torch.rand(shape[0], noise_size(shape[1]), device=device))
    return [*inputs.normal([shape], torch.float32, device), noise]


def _sat_mask(rule: str) -> tuple[Callable[..., Any], MakeInputs]:
    function = partial(ops.sat_mask, segment=inputs.SAT_SEGMENT, p_max=inputs.SAT_P_MAX, rule=rule)
    return function, lambda shape, *where: inputs.sat_inputs(shape, rule, *where)


# An op's name, and after a space any variant of it -> the function, and what makes its arguments.
OPS: dict[str, tuple[Callable[..., Any], MakeInputs]] = {
    "timestream_attention": (ops.timestream_attention_packed, _attention_inputs),
    "value_embed_attention": (ops.value_embed_attention_packed, _attention_inputs),
    "modulated_norm": (ops.modulated_norm, inputs.modulated_norm_inputs),
    "gelu_mlp": (ops.gelu_mlp, inputs.gelu_mlp_inputs),
    "linear": (ops.linear, inputs.linear_inputs),
    "to_fp8": (partial(ops.to_fp8, gelu=True), lambda shape, *where: inputs.normal([shape], *where)),
    "group_norm_silu": (_group_norm, lambda shape, *where: inputs.group_norm_inputs(shape, False, *where)),
    "group_norm_silu residual": (_group_norm, lambda shape, *where: inputs.group_norm_inputs(shape, True, *where)),
    "residual_add": (ops.residual_add, _residual_inputs),
    "to_uint8_frames": (ops.to_uint8_frames, lambda shape, *where: inputs.normal([shape], *where)),
    "fused_conv": (ops.fused_conv, _conv_inputs),
    "upsample_conv": (upsample_conv, lambda *arguments: _conv_inputs(*arguments)[:2]),
    "add_layer_norm": (ops.add_layer_norm, inputs.add_layer_norm_inputs),
    "geglu_mlp": (ops.geglu_mlp, inputs.geglu_mlp_inputs),
    "blend": (ops.blend, inputs.blend_inputs),
    "pda": (ops.pda, inputs.pda_inputs),
    "kan_linear": (ops.kan_linear, lambda shape, *where: inputs.kan_inputs(shape, 5, *where)),
    "rms_norm": (ops.rms_norm, lambda shape, *where: inputs.normal([shape, shape[-1:], shape], *where)),
    "rope": (ops.rope, _rope_inputs),
    "swiglu_mlp": (ops.swiglu_mlp, inputs.swiglu_mlp_inputs),
    "linear_cross_entropy": (ops.linear_cross_entropy, _loss_inputs),
    "sat_mask": _sat_mask("paper"),
    "sat_mask released": _sat_mask("released"),
    "sample_tokens": (partial(sample_tokens, sampling=TokenSampling()), _sampler_inputs),
}
_WITH_CONSTANT = ("rope", "linear_cross_entropy")  # their last argument has no gradient

Shapes = dict[str, list[Sizes]]
_GPU_COLODIFF: Shapes = {  # `paper` at 640x512 and 128x128, and Latte-XL
    "timestream_attention": [(1, 16, 1280, 16, 64), (1, 16, 64, 16, 64), (2, 16, 256, 16, 72)],
    "value_embed_attention": [(16, 1280, 16, 64), (16, 64, 16, 64), (32, 256, 16, 72)],
    "modulated_norm": [(16, 1280, 1024), (16, 64, 1024), (2, 4096, 1152)],
    "gelu_mlp": [(20480, 1024), (1024, 1024)],
}
UPSAMPLERS: list[Sizes] = [(4, 512, 64, 80), (2, 512, 128, 160), (2, 256, 256, 320)]
_GPU_DECODER: Shapes = {  # Stable Diffusion's, making 640x512
    "group_norm_silu": [(2, 128, 512, 640)],
    "group_norm_silu residual": [(2, 256, 256, 320), (4, 512, 64, 80)],
    "upsample_conv": UPSAMPLERS,
    "residual_add": [(2, 256, 256, 320)],
    "to_uint8_frames": [(4, 3, 512, 640)],
}
_SVD_LEVELS: list[Sizes] = [(32, 1024, 320), (32, 256, 640), (32, 64, 1280)]
_GPU_DEPTHPILOT: Shapes = {
    "geglu_mlp": _SVD_LEVELS,
    "add_layer_norm": _SVD_LEVELS,
    "blend": _SVD_LEVELS[:1],
    "pda": [(32, 320, 16, 16)],
    "kan_linear": [(2**22 // width, width, width) for width in (320, 640, 1280, 64, 128, 256)],
}
_GPU_ENDOGEN_TRAINING: Shapes = {
    "rms_norm": [(16384, 768)],
    "rope": [(16, 1024, 3, 12, 64)],
    "swiglu_mlp": [(16384, 768, 2048)],
    "linear_cross_entropy": [(8192, 768, VOCABULARY)],
    "sat_mask": [(64, 1024, 768)],
    "sat_mask released": [(64, 1024, 768)],
}
_GPU_OTHER_LENGTHS: Shapes = {
    "timestream_attention": [(1, frames, 20480 // frames, 16, dim) for frames in (8, 32, 64) for dim in (64, 72)],
    "value_embed_attention": [(64, 256, 16, 64)],
}
_CPU: Shapes = {  # the demo, ColoDiff `small` at 128x128, and the layers of a decoder
    "linear": [(1024, 192, 576), (1024, 384, 1152), (1, 768, 2304)],
    "timestream_attention": [(1, 16, 64, 6, 32), (1, 16, 64, 6, 64)],
    "value_embed_attention": [(16, 64, 6, 32), (16, 64, 6, 64), (1, 1280, 6, 64)],
    "modulated_norm": [(16, 64, 192), (16, 64, 384)],
    "fused_conv": [(1, 512, 16, 16), (1, 256, 64, 64), (1, 128, 128, 128)],
    "group_norm_silu": [(1, 512, 16, 16), (1, 128, 128, 128)],
    "kan_linear": [(1024, 64, 64), (1, 320, 320)],
    "sat_mask": [(4, 1024, 768)],
}


def op_case(variant: str, shape: Sizes, mode: str, dtype: torch.dtype, device: torch.device) -> Case:
    """`mode` is "forward", or "train" for the backward pass as well."""
    function, make_inputs = OPS[variant]

    def build(cast: Cast) -> Call:
        tensors = [cast(x) for x in make_inputs(shape, dtype, device)]
        constants = [tensors.pop()] if variant in _WITH_CONSTANT else []
        return op_call(lambda *leaves: function(*leaves, *constants), tensors, mode)

    op, *words = variant.split()
    return Case(op, " ".join(["x".join(map(str, shape)), *words, *["training"] * (mode == "train")]), dtype, build)


def decoding_case(make_model: Callable[[], EndoGen], rows: int, dtype: torch.dtype, repeats: int = 1) -> Case:
    """One whole step halfway through a clip, so that weights are cold and kernels follow each other as in use."""

    def build(cast: Cast) -> Call:
        model = make_model()
        cache = cast(empty_cache(model, rows).normal_())
        x = cast(model.norm.weight.new_empty((rows, model.config.width)).normal_())
        model = model if x.dtype == dtype else copy.deepcopy(model).to(x.dtype)
        decoder = Decoder(model, TokenSampling(), cache, torch.empty(0))
        position = torch.tensor(model.config.tokens // 2, device=x.device)
        return torch.no_grad()(lambda: decoder.logits(x.clone(), position))

    return Case("decode", f"{rows} rows", dtype, build, repeats)


def common_cases(device: torch.device) -> Iterator[Case]:
    def cases(shapes: Shapes, mode: str, dtype: torch.dtype) -> Iterator[Case]:
        return (op_case(variant, shape, mode, dtype, device) for variant in shapes for shape in shapes[variant])

    if device.type == "cpu":
        for mode in "forward", "train":
            yield from cases(_CPU, mode, torch.float32)
        return
    half, wide = torch.float16, half_dtype(device)
    gpt = partial(inputs.random_gpt, "B", 32, VOCABULARY, wide, device)
    yield from cases(_GPU_COLODIFF | _GPU_DECODER, "forward", half)
    yield from (decoding_case(gpt, rows, wide) for rows in (1, 2, 64))
    yield from cases({"sample_tokens": [(1, VOCABULARY)]}, "forward", torch.float32)
    yield from cases(_GPU_DEPTHPILOT, "forward", half)
    if hardware_obstacle(device) is None:
        yield from cases({"to_fp8": [(20480, 4096), (8192, 4608)]}, "forward", half)
    norms: Shapes = {"group_norm_silu residual": _GPU_DECODER["group_norm_silu residual"]}
    yield from cases(_GPU_COLODIFF | _GPU_ENDOGEN_TRAINING | _GPU_DEPTHPILOT | norms, "train", wide)
    yield from (decoding_case(gpt, rows, wide) for rows in (4, 8, 16, 32, 128))
    yield from cases(_GPU_OTHER_LENGTHS, "forward", half)
    yield from cases(_GPU_OTHER_LENGTHS, "train", wide)
