"""The public ops. Each has one PyTorch reference, and chooses a back end by device and shape."""

from colofast.ops.add_layer_norm import add_layer_norm
from colofast.ops.attention import (
    timestream_attention,
    timestream_attention_packed,
    value_embed_attention,
    value_embed_attention_packed,
)
from colofast.ops.blend import blend
from colofast.ops.fp8 import fp8_linear, to_fp8
from colofast.ops.fused_conv import fused_conv
from colofast.ops.geglu_mlp import geglu_mlp
from colofast.ops.gelu_mlp import gelu_mlp
from colofast.ops.group_norm_silu import group_norm_silu
from colofast.ops.kan_linear import kan_linear
from colofast.ops.linear import linear
from colofast.ops.linear_cross_entropy import linear_cross_entropy
from colofast.ops.modulated_norm import modulated_norm, modulated_norm_fp8
from colofast.ops.pda import pda
from colofast.ops.residual_add import residual_add
from colofast.ops.rms_norm import rms_norm
from colofast.ops.rope import rope
from colofast.ops.sat_mask import sat_mask, sat_rates
from colofast.ops.swiglu_mlp import swiglu_mlp
from colofast.ops.to_uint8_frames import to_uint8_frames

__all__ = [
    "add_layer_norm",
    "blend",
    "fp8_linear",
    "fused_conv",
    "geglu_mlp",
    "gelu_mlp",
    "group_norm_silu",
    "kan_linear",
    "linear",
    "linear_cross_entropy",
    "modulated_norm",
    "modulated_norm_fp8",
    "pda",
    "residual_add",
    "rms_norm",
    "rope",
    "sat_mask",
    "sat_rates",
    "swiglu_mlp",
    "timestream_attention",
    "timestream_attention_packed",
    "to_fp8",
    "to_uint8_frames",
    "value_embed_attention",
    "value_embed_attention_packed",
]
