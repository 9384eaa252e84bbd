"""Layers that a user could take for one that `patch` knows, so that the report can say how they differ."""

from collections.abc import Iterator

import torch
from torch import nn

from colofast.patching.recognise import has
from colofast.patching.swap import Decision, Leave

_BY_ATTRIBUTES = {
    ("coef", "scale_base", "scale_sp", "grid"): (
        "it is pykan's layer, which also returns every edge's activation; "
        "colofast.nn.KANLinear is a fused layer with efficient-kan's interface"
    ),
    ("conv_in", "mid", "norm_out", "temb_ch"): (
        "it is the coder of taming-transformers or latent-diffusion, not LlamaGen's or diffusers' version of it"
    ),
    ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm"): (
        "it is a Llama block in the style of transformers, not LlamaGen's"
    ),
    ("transformer_blocks", "pos_embed", "proj_out_1", "proj_out_2"): "it is diffusers' port of DiT, not the release",
}


def plan(module: nn.Module) -> Iterator[Decision]:
    if isinstance(module, torch.jit.ScriptModule):
        yield Leave(module, "it is TorchScript, which no longer runs its class's code; patch the Python model")
    for names, reason in _BY_ATTRIBUTES.items():
        if has(module, *names):
            yield Leave(module, reason)
