"""Reasons not to stand in for one of diffusers' layers. This imports diffusers."""

from typing import Any

from diffusers.models.attention_processor import AttnProcessor2_0
from torch import nn

from colofast.nn.guards import has_own, is_stock
from colofast.patching.recognise import other_arguments
from colofast.patching.swap import Patched, original_class


def attention_objection(attn: Any) -> str | None:
    if type(attn.processor) is not AttnProcessor2_0:
        return f"it has its own processor, {type(attn.processor).__name__}"
    if not is_stock(attn.processor, "__call__"):
        return "other code has replaced its processor's __call__"
    norms = (attn.spatial_norm, attn.group_norm, attn.norm_cross, attn.norm_q, attn.norm_k)
    if any(norm is not None for norm in norms) or attn.residual_connection or attn.rescale_output_factor != 1:
        return "it has a norm, a residual or a rescaling of its own"
    return None


def foreign_forward(module: nn.Module, stock: type[nn.Module], mixin: type[Patched]) -> str | None:
    if original_class(module).forward is not stock.forward:
        return "its class has a forward that is not diffusers' own"
    # One that was replaced in diffusers' class itself is run for as long as it is there.
    return other_arguments(module, mixin) if has_own(stock, "forward", stock.forward) else None
