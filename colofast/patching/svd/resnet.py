"""diffusers' `SpatioTemporalResBlock`: a residual block over each frame, one along the frames, and their blend."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import is_plain, is_stock
from colofast.ops.backend import compute_dtype
from colofast.patching.autoencoder.blocks import run_resnet
from colofast.patching.autoencoder.pending import Pending, add_biases, channels_last, fused_norm, run_norm
from colofast.patching.clip_cache import Derive
from colofast.patching.svd.layers import Conditions, Path, VideoLayer, as_images, as_tokens, mix


class FusedResBlock(VideoLayer):
    spatial_res_block: Any
    temporal_res_block: Any
    time_mixer: nn.Module

    def forward(
        self, hidden_states: Tensor, temb: Tensor | None = None, image_only_indicator: Tensor | None = None
    ) -> Tensor:
        if image_only_indicator is None or not self.is_fused():
            return super().forward(hidden_states, temb, image_only_indicator)
        conditions = Conditions.of(image_only_indicator.shape[-1], temb, images=image_only_indicator)
        return self.fused_in_layout(hidden_states, conditions)

    def fused(self, x: Tensor, conditions: Conditions) -> Tensor:
        spatial, temporal = self.spatial_res_block, self.temporal_res_block
        frames, time, derive = conditions.frames, conditions.activated_time, conditions.derive
        projected = None if spatial.time_emb_proj is None else spatial.time_emb_proj(time)
        h = run_resnet(spatial, Pending(x), projected, derive)

        # From here a clip is one image, so its norms take their statistics over all frames.
        residual = None if h.residual is None else _as_clips(h.residual, frames)
        h = Pending(_as_clips(h.x, frames), h.bias, residual)
        del residual
        skip, h = _norm_and_conv(temporal.norm1, temporal.nonlinearity, temporal.conv1, h, x.shape[2:], derive)
        if time is not None and temporal.time_emb_proj is not None:
            if conditions.time_is_per_clip:
                h = Pending(h.x, add_biases(h.bias, temporal.time_emb_proj(time[::frames])))
            else:
                h = Pending(h.x + temporal.time_emb_proj(time).unflatten(0, (-1, frames)).mT[..., None], h.bias)
        h = _norm_and_conv(temporal.norm2, temporal.nonlinearity, temporal.conv2, h, x.shape[2:], derive)[1]

        tokens, branch = (clips.movedim(1, -1).flatten(0, 1) for clips in (skip.x, h.x))
        paths = Path(tokens, skip.bias), Path(tokens, derive(add_biases, skip.bias, h.bias))
        return as_images(mix(self.time_mixer, *paths, branch, conditions), x)


def _as_clips(images: Tensor, frames: int) -> Tensor:
    """(B * F, C, H, W) as (B, C, F, H * W)."""
    return as_tokens(images).unflatten(0, (-1, frames)).movedim(-1, 1)


def _norm_and_conv(
    norm: nn.Module, activation: nn.Module, conv: Any, h: Pending, size: torch.Size, derive: Derive
) -> tuple[Pending, Pending]:
    """`h` with its residual added in, and the convolution along the frames of its activated norm."""
    is_usual = (
        is_plain(conv, nn.Conv3d)
        and (conv.kernel_size, conv.padding, conv.padding_mode) == ((3, 1, 1), (1, 0, 0), "zeros")
        and (conv.stride, conv.dilation, conv.groups) == ((1, 1, 1), (1, 1, 1), 1)
        and is_stock(conv, "_conv_forward")
    )
    if is_usual and (fused := fused_norm(norm, activation, conv, h.x)):
        total = h.total()
        return Pending(total), Pending(ops.fused_conv(total, conv.weight.squeeze(4), conv.bias, norm=fused))
    h, clips = run_norm(norm, h, activation)
    if not is_usual:
        return h, Pending(conv(clips.unflatten(3, size)).flatten(3))
    weight = derive(_flat_weight, conv.weight, compute_dtype(conv.weight))
    return h, Pending(F.conv2d(clips, weight, padding=(1, 0)), conv.bias)


def _flat_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return channels_last(weight.squeeze(4), dtype)
