"""Stable Video Diffusion's UNet, run with a callback between its blocks. This imports diffusers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from colofast.patching.clip_cache import ClipCache

__all__ = ["AfterBlock", "ClipCache", "block_widths", "run_unet"]

AfterBlock = Callable[[str, Tensor], Tensor]
"""Takes a block's name and its (B * F, C, H, W) output, and returns what the next block is to receive."""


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
    batch, frames = sample.shape[:2]
    after = after_block or (lambda name, x: x)
    time = _time_embedding(unet, sample, timestep, added_time_ids).repeat_interleave(frames, dim=0)
    tokens = context.context if isinstance(context, ClipCache) else context
    shared = {"temb": time, "image_only_indicator": sample.new_zeros(batch, frames)}
    attending = {**shared, "encoder_hidden_states": tokens.repeat_interleave(frames, dim=0)}

    def call(block: Any, x: Tensor, **more: Any) -> Any:
        return block(hidden_states=x, **(attending if getattr(block, "has_cross_attention", False) else shared), **more)

    x = unet.conv_in(sample.flatten(0, 1))
    skips = [x]
    for index, block in enumerate(unet.down_blocks):
        x, outputs = call(block, x)
        skips += outputs
        x = after(f"down_blocks.{index}", x)
    x = after("mid_block", call(unet.mid_block, x))
    for index, block in enumerate(unet.up_blocks):
        skips, taken = skips[: -len(block.resnets)], skips[-len(block.resnets) :]
        size = skips[-1].shape[2:] if skips else None
        x = after(f"up_blocks.{index}", call(block, x, res_hidden_states_tuple=tuple(taken), upsample_size=size))
    return unet.conv_out(unet.conv_act(unet.conv_norm_out(x))).unflatten(0, (batch, frames))


def _time_embedding(unet: Any, sample: Tensor, timestep: Tensor | float, added_time_ids: Tensor) -> Tensor:
    """(B, width), from the timestep and the added ids."""
    if not isinstance(timestep, Tensor):
        timestep = torch.full((), timestep, dtype=torch.float32, device=sample.device)
    time = unet.time_embedding(unet.time_proj(timestep.to(sample.device).expand(len(sample))).to(sample.dtype))
    added = unet.add_time_proj(added_time_ids.flatten()).reshape(len(sample), -1)
    return time + unet.add_embedding(added.to(time.dtype))
