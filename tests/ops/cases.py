"""A tiny call of every op. A key is an op's name, followed by a few words if it is a further case of that op."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from colofast import ops
from colofast.ops import decode_layer
from colofast.ops.sample_tokens import TokenSampling, noise_size, race_noise_, sample_tokens

B = "batch"
ROWS, IMAGES = (B, 3, 16), (B, 3, 2, 8)


class Case(NamedTuple):
    call: Callable  # takes one tensor for each shape
    shapes: list[tuple]
    kernels: tuple[str, ...] = ("triton",)
    has_gradients: bool = True
    is_random: bool = False

    def draw(self, device, dtype=torch.float32, batch=2):
        shapes = [[batch if size == B else size for size in shape] for shape in self.shapes]
        values = [torch.randn(shape, dtype=torch.float32) / 2 for shape in shapes]
        return [x.to(device, dtype).requires_grad_() for x in values]


def _channels_last(pixels):
    return pixels.permute(0, 3, 1, 2)


def _table(like):
    angles = torch.arange(48, dtype=torch.float32, device=like.device).view(6, 8)
    return torch.stack([angles.cos(), angles.sin()], -1)


@torch.no_grad()
def _cached_attention(qkv, cache):
    return decode_layer.cached_attention(qkv, _table(qkv), cache, 3)


@torch.no_grad()
def _decode_layer(x, cache, *weights):
    return decode_layer.decode_layer_(x, decode_layer.LayerWeights(*weights), _table(x), cache, 3, 1e-5)


@torch.no_grad()
def _decode_logits(x, norm, weight):
    return decode_layer.decode_logits(x, norm, weight, 1e-5)


def _fused_conv(x, weight, bias, norm_weight, norm_bias, residual):
    norm = 2, norm_weight, norm_bias, 1e-5
    return ops.fused_conv(_channels_last(x), weight, bias, norm=norm, residual=_channels_last(residual))


def _group_norm_silu(x, weight, bias, input_bias, residual):
    return ops.group_norm_silu(
        _channels_last(x), 2, weight, bias, input_bias=input_bias, residual=_channels_last(residual)
    )


def _linear_cross_entropy(x, weight):
    return ops.linear_cross_entropy(x, weight, torch.arange(x.shape[0], device=x.device))


def _sample_tokens(logits):
    noise = race_noise_(torch.rand(2, noise_size(50), device=logits.device))
    return sample_tokens(logits.float(), noise, TokenSampling(1.0, 10, 0.9, 1.0))


def _sat_mask(x):
    """Back ends draw differently, so nothing is left to chance: the constant segment always drops, the other never."""
    return ops.sat_mask(torch.cat([x[:, :8], x[:, 8:].expand(-1, 8, -1)], 1), p_max=1.0)


_BOTH = "triton", "native"
_CACHE, _LAYER = (2, 1, 2, 6, 16), [(32,), (96, 32), (32, 32), (32,), (16, 32), (16, 32), (32, 16)]

CASES = {
    "add_layer_norm": Case(ops.add_layer_norm, [ROWS, (16,), (16,), ROWS, (B, 16)]),
    "blend": Case(ops.blend, [ROWS, ROWS, (1,), ROWS, (16,)]),
    "blend without a base": Case(ops.blend, [ROWS, ROWS, (B,)]),
    "cached_attention": Case(_cached_attention, [(1, 96), _CACHE], has_gradients=False),
    "decode_layer_": Case(_decode_layer, [(1, 32), _CACHE, *_LAYER], has_gradients=False),
    "decode_logits": Case(_decode_logits, [(1, 32), (32,), (20, 32)], has_gradients=False),
    "fused_conv": Case(_fused_conv, [IMAGES, (8, 8, 3, 3), (B, 8), (8,), (8,), IMAGES], ("native",)),
    "geglu_mlp": Case(ops.geglu_mlp, [(B, 16), (32, 16), (32,), (8, 16), (8,)]),
    "gelu_mlp": Case(ops.gelu_mlp, [ROWS, (32, 16), (32,), (8, 32), (8,)]),
    "group_norm_silu": Case(_group_norm_silu, [IMAGES, (8,), (8,), (8,), IMAGES], _BOTH),
    "kan_linear": Case(ops.kan_linear, [(B, 3, 4), (3, 4), (3, 4, 8), (3, 4)], _BOTH),
    "linear_cross_entropy": Case(_linear_cross_entropy, [(B, 16), (9, 16)]),
    "modulated_norm": Case(ops.modulated_norm, [ROWS, (B, 1, 16), (B, 1, 16), ROWS, (B, 1, 16)], _BOTH),
    "pda": Case(lambda h, z, gamma: ops.pda(_channels_last(h), _channels_last(z), gamma), [IMAGES, IMAGES, (1,)]),
    "residual_add": Case(
        lambda x, residual, bias: ops.residual_add(_channels_last(x), _channels_last(residual), bias),
        [IMAGES, IMAGES, (8,)],
    ),
    "rms_norm": Case(ops.rms_norm, [(B, 16), (16,), (B, 16)]),
    "rms_norm with dropout": Case(partial(ops.rms_norm, dropout=0.5), [(B, 16), (16,), (B, 16)], is_random=True),
    "rope": Case(lambda qkv: ops.rope(qkv, _table(qkv)), [(B, 6, 3, 2, 16)]),
    "sample_tokens": Case(_sample_tokens, [(2, 50)], has_gradients=False),
    "sat_mask": Case(_sat_mask, [(B, 9, 8)], _BOTH),
    "sat_mask as released": Case(partial(ops.sat_mask, rule="released"), [(B, 16, 8)], _BOTH, is_random=True),
    "sat_rates": Case(ops.sat_rates, [(B, 16, 8)], _BOTH, has_gradients=False),
    "swiglu_mlp": Case(ops.swiglu_mlp, [(B, 16), (8, 16), (8, 16), (16, 8)]),
    "timestream_attention": Case(ops.timestream_attention_packed, [(B, 4, 2, 3, 1, 16), (B, 4, 2, 1, 16), (1,)], _BOTH),
    "to_fp8": Case(partial(ops.to_fp8, gelu=True), [(B, 16)], has_gradients=False),
    "to_uint8_frames": Case(ops.to_uint8_frames, [(B, 3, 4, 5)], has_gradients=False),
    "value_embed_attention": Case(ops.value_embed_attention, [(B, 9, 1, 16)] * 4, _BOTH),
}
