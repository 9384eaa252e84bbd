"""Stable Video Diffusion's UNet, with a callback between its blocks, and its decoder."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_temporal_decoder import TemporalDecoder
from diffusers.models.resnet import SpatioTemporalResBlock
from diffusers.models.transformers.transformer_temporal import TransformerSpatioTemporalModel
from diffusers.models.unets.unet_spatio_temporal_condition import (
    UNetSpatioTemporalConditionModel,
    UNetSpatioTemporalConditionOutput,
)
from torch import Tensor, nn

from colofast.patching.autoencoder.pending import Pending, run_conv, run_head
from colofast.patching.clip_cache import ClipCache, afresh
from colofast.patching.diffusers_checks import foreign_forward
from colofast.patching.svd.blocks import run_decoder_block, run_down_block, run_mid_block, run_up_block
from colofast.patching.svd.layers import Conditions, VideoLayer, objection
from colofast.patching.svd.resnet import FusedResBlock
from colofast.patching.svd.transformer import FusedTransformer
from colofast.patching.swap import Decision, Leave, Patched, Swap

AfterBlock = Callable[[str, Tensor], Tensor]
"""Takes a block's name and its (B * F, C, H, W) output, and returns what the next block is to receive."""


class FusedUNet(Patched):
    def forward(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        encoder_hidden_states: Tensor | ClipCache,
        added_time_ids: Tensor,
        return_dict: bool = True,
    ) -> Any:
        out = run_unet(self, sample, timestep, encoder_hidden_states, added_time_ids)
        return UNetSpatioTemporalConditionOutput(sample=out) if return_dict else (out,)


class FusedTemporalDecoder(Patched):
    conv_in: nn.Module
    mid_block: nn.Module
    up_blocks: nn.ModuleList
    time_conv_out: nn.Module
    gradient_checkpointing: bool
    _gradient_checkpointing_func: Any

    def forward(self, sample: Tensor, image_only_indicator: Tensor, num_frames: int = 1) -> Tensor:
        x = run_conv(self.conv_in, sample.contiguous(memory_format=torch.channels_last)).total()
        for block in self.mid_block, *self.up_blocks:
            if torch.is_grad_enabled() and self.gradient_checkpointing:
                x = self._gradient_checkpointing_func(partial(run_decoder_block, block), x, image_only_indicator)
            else:
                x = run_decoder_block(block, x, image_only_indicator)
            if block is self.mid_block:  # the up blocks may have been given another dtype
                x = x.to(next(self.up_blocks.parameters()).dtype)
        clips = _head(self, x).unflatten(0, (-1, num_frames)).transpose(1, 2)
        return self.time_conv_out(clips).transpose(1, 2).flatten(0, 1)


def block_widths(unet: Any) -> dict[str, int]:
    """The names that `run_unet` gives its callback, in order, with each block's output channels."""
    widths = list(unet.config.block_out_channels)
    return {
        **{f"down_blocks.{index}": width for index, width in enumerate(widths)},
        "mid_block": widths[-1],
        **{f"up_blocks.{index}": width for index, width in enumerate(reversed(widths))},
    }


def run_unet(
    unet: Any,
    sample: Tensor,
    timestep: Tensor | float,
    context: Tensor | ClipCache,
    added_time_ids: Tensor,
    after_block: AfterBlock | None = None,
) -> Tensor:
    """What `unet(sample, timestep, context, added_time_ids).sample` is, with `after_block` after each block.

    `unet` is a `UNetSpatioTemporalConditionModel`, patched or not; `sample` and the result are (B, F, C, H, W).
    The callback sees a down or up block's output after its resampling, channels-last if the UNet is patched, and
    must not write to it. Skip connections carry what the down blocks gave, not what the callback returned.
    A sampler passes `ClipCache(context)` for the (B, L, D) context, to do once what is the same at every step.
    """
    conditions = _conditions(unet, sample, timestep, context, added_time_ids)
    after = after_block or (lambda name, x: x)
    is_patched, x = isinstance(unet, FusedUNet) and not unet.steps_aside(), sample.flatten(0, 1)
    if is_patched:
        x = run_conv(unet.conv_in, x.contiguous(memory_format=torch.channels_last), conditions.derive).total()
    else:
        x = unet.conv_in(x)
    skips = [x]
    for index, block in enumerate(unet.down_blocks):
        x, outputs = run_down_block(block, x, conditions)
        skips += outputs
        x = after(f"down_blocks.{index}", x)
    x = after("mid_block", run_mid_block(unet.mid_block, x, conditions))
    is_uneven = any(side % 2**unet.num_upsamplers for side in sample.shape[3:])
    for index, block in enumerate(unet.up_blocks):
        skips, outputs = skips[: -len(block.resnets)], skips[-len(block.resnets) :]
        size = skips[-1].shape[2:] if skips and is_uneven else None
        x = after(f"up_blocks.{index}", run_up_block(block, x, outputs, size, conditions))
    x = _head(unet, x) if is_patched else unet.conv_out(unet.conv_act(unet.conv_norm_out(x)))
    return x.unflatten(0, sample.shape[:2])


def _head(model: Any, x: Tensor) -> Tensor:
    return run_head(model.conv_norm_out, model.conv_act, model.conv_out, Pending(x))


def _conditions(
    unet: Any, sample: Tensor, timestep: Tensor | float, context: Tensor | ClipCache, added_time_ids: Tensor
) -> Conditions:
    derive = context.derive if isinstance(context, ClipCache) and not torch.is_grad_enabled() else afresh
    tokens = context.context if isinstance(context, ClipCache) else context
    if sample.ndim != 5 or tokens.ndim != 3 or len(tokens) != len(sample):
        raise ValueError(
            "SVD's UNet takes a sample of (B, F, C, H, W) and a context of (B, L, D), "
            f"and got {tuple(sample.shape)} and {tuple(tokens.shape)}"
        )
    batch, frames = sample.shape[:2]
    if not isinstance(timestep, Tensor):
        timestep = torch.full((), timestep, dtype=torch.float32, device=sample.device)
    time = unet.time_embedding(unet.time_proj(timestep.to(sample.device).expand(batch)).to(sample.dtype))
    added = unet.add_time_proj(added_time_ids.flatten()).reshape(batch, -1)
    time = _for_each_frame(time + unet.add_embedding(added.to(time.dtype)), frames)
    tokens = derive(_for_each_frame, tokens, frames)
    return Conditions.of(frames, time, context=tokens, time_is_per_clip=True, derive=derive)


def _for_each_frame(per_clip: Tensor, frames: int) -> Tensor:
    return per_clip.repeat_interleave(frames, dim=0)


_MODEL_GAIN = "channels-last from end to end, with upsampling folded into its convolution"
_RESNET_GAIN = "fused GroupNorm + SiLU and blend, with no permutes"
_TRANSFORMER_GAIN = "fused norms, attention, GEGLU and blend, with no permutes; a single context token is one vector"
_MODULES: list[tuple[Any, type[Patched], str]] = [
    (UNetSpatioTemporalConditionModel, FusedUNet, _MODEL_GAIN),
    (TemporalDecoder, FusedTemporalDecoder, _MODEL_GAIN),
    (SpatioTemporalResBlock, FusedResBlock, _RESNET_GAIN),
    (TransformerSpatioTemporalModel, FusedTransformer, _TRANSFORMER_GAIN),
]


def plan(module: Any) -> Iterator[Decision]:
    for stock, mixin, gain in _MODULES:
        if not isinstance(module, stock):
            continue
        if reason := foreign_forward(module, stock, mixin):
            yield Leave(module, reason)
        elif issubclass(mixin, VideoLayer) and (reason := objection(module)):
            # A hook or a processor may be gone by the next call, which checks again.
            yield Swap(module, mixin, f"not fused for as long as {reason}")
        else:
            yield Swap(module, mixin, gain)
