"""The down, mid and up blocks of SVD's UNet and of its temporal decoder.

A stock block is walked here, so that its layers are given what diffusers' signatures have no room for. Any other is
called as diffusers would call it, and the layers in it are still fused.
"""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from diffusers.models.unets import unet_3d_blocks as stock
from torch import Tensor

from colofast.nn.guards import is_observed
from colofast.ops.backend import compute_dtype
from colofast.patching.autoencoder.blocks import run_attention, run_downsample, run_upsample
from colofast.patching.autoencoder.pending import Pending, call_layer, channels_last
from colofast.patching.svd.layers import Conditions, VideoLayer
from colofast.patching.swap import has_own_checkpointing

_UNET_BLOCKS = (
    stock.CrossAttnDownBlockSpatioTemporal,
    stock.DownBlockSpatioTemporal,
    stock.UNetMidBlockSpatioTemporal,
    stock.UpBlockSpatioTemporal,
    stock.CrossAttnUpBlockSpatioTemporal,
)


def run_down_block(block: Any, x: Tensor, conditions: Conditions) -> tuple[Tensor, Sequence[Tensor]]:
    """The output, and the skip connections."""
    if not _is_walked(block, _UNET_BLOCKS):
        return _call_unet_block(block, x, conditions)
    outputs = []
    for resnet, attention in _pairs(block):
        x = _run_pair(block, resnet, attention, x, conditions)
        outputs.append(x)
    for layer in getattr(block, "downsamplers", None) or ():
        x = run_downsample(layer, Pending(x), conditions.derive).total()
    return x, [*outputs, x] if getattr(block, "downsamplers", None) else outputs


def run_mid_block(block: Any, x: Tensor, conditions: Conditions) -> Tensor:
    if not _is_walked(block, _UNET_BLOCKS):
        return _call_unet_block(block, x, conditions)
    return run_down_block(block, x, conditions)[0]


def run_up_block(
    block: Any, x: Tensor, skips: Sequence[Tensor], size: torch.Size | None, conditions: Conditions
) -> Tensor:
    """`size` is that of the output, or None for twice the input's."""
    if not _is_walked(block, _UNET_BLOCKS):
        skips = tuple(skip.contiguous() for skip in skips)
        return _call_unet_block(block, x, conditions, res_hidden_states_tuple=skips, upsample_size=size)
    for (resnet, attention), skip in zip(_pairs(block), reversed(skips), strict=True):
        x = torch.cat([_prepared(part).movedim(1, -1) for part in (x, skip)], dim=-1).movedim(-1, 1)
        x = _run_pair(block, resnet, attention, x, conditions)
    for layer in block.upsamplers or ():
        doubles = size is None or (size[0] == 2 * x.shape[2] and size[1] == 2 * x.shape[3])
        h = run_upsample(layer, Pending(x), conditions.derive) if doubles else call_layer(layer, Pending(x), size)
        x = h.total()
    return x


def run_decoder_block(block: Any, x: Tensor, images: Tensor) -> Tensor:
    if not _is_walked(block, (stock.MidBlockTemporalDecoder, stock.UpBlockTemporalDecoder)):
        return block(x.contiguous(), image_only_indicator=images)
    conditions = Conditions(images.shape[-1], images=images)
    if type(block) is stock.MidBlockTemporalDecoder:
        x = _run_resnet(block.resnets[0], x, *conditions)
        for attention, resnet in zip(block.attentions, block.resnets[1:], strict=False):
            x = _run_resnet(resnet, run_attention(attention, Pending(x)).total(), *conditions)
        return x
    for resnet in block.resnets:
        x = _run_resnet(resnet, x, *conditions)
    for layer in block.upsamplers or ():
        x = run_upsample(layer, Pending(x)).total()
    return x


def _is_walked(block: Any, classes: tuple[type, ...]) -> bool:
    if type(block) not in classes or is_observed(block) or has_own_checkpointing(block):
        return False
    return isinstance(last := block.resnets[-1], VideoLayer) and not last.steps_aside()


def _call_unet_block(block: Any, x: Tensor, conditions: Conditions, **more: Any) -> Any:
    if getattr(block, "has_cross_attention", False):
        more["encoder_hidden_states"] = conditions.context
    return block(
        hidden_states=x.contiguous(), temb=conditions.time, image_only_indicator=conditions.indicator(x), **more
    )


def _pairs(block: Any) -> list[tuple[Any, Any]]:
    return list(zip_longest(block.resnets, getattr(block, "attentions", ())))


def _run_pair(block: Any, resnet: Any, attention: Any, x: Tensor, conditions: Conditions) -> Tensor:
    if torch.is_grad_enabled() and block.gradient_checkpointing:
        x = block._gradient_checkpointing_func(partial(_run_resnet, resnet), x, *conditions)
    else:
        x = _run_resnet(resnet, x, *conditions)
    if attention is None:
        return x
    if _is_fused(attention):
        return attention.fused(_prepared(x), conditions)
    given = {"encoder_hidden_states": conditions.context, "image_only_indicator": conditions.indicator(x)}
    return attention(x.contiguous(), **given, return_dict=False)[0]


def _run_resnet(resnet: Any, x: Tensor, *fields: Any) -> Tensor:
    """The conditions come flat, as a checkpoint takes them."""
    conditions = Conditions(*fields)
    if _is_fused(resnet):
        return resnet.fused(_prepared(x), conditions)
    time = () if conditions.time is None else (conditions.time,)
    return resnet(x.contiguous(), *time, image_only_indicator=conditions.indicator(x))


def _is_fused(layer: Any) -> bool:
    return isinstance(layer, VideoLayer) and not is_observed(layer) and layer.is_fused()


def _prepared(x: Tensor) -> Tensor:
    return channels_last(x, compute_dtype(x))
