"""Runs diffusers' encoder and decoder channels-last, leaving each bias and residual for the next norm to add.

Every step asks, on every call, whether its layer is still the stock one. A layer with an adapter, a hook or an
unfamiliar setting is called as a module, and the layers around it stay fused.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d_blocks import DownEncoderBlock2D, UNetMidBlock2D, UpDecoderBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from colofast.nn.guards import any_observed, is_plain, is_stock, run_linear
from colofast.ops.backend import current_backend, triton_obstacle
from colofast.patching.autoencoder import rewrites
from colofast.patching.autoencoder.pending import (
    Pending,
    call_layer,
    is_conv,
    run_conv,
    run_halving_conv,
    run_head,
    run_norm,
    run_residual_block,
    run_upsampling_conv,
)
from colofast.patching.clip_cache import Derive, afresh
from colofast.patching.swap import Decision, Leave, Patched, Swap, original_class

_GAIN = "channels-last, with biases and residuals folded into a fused GroupNorm + SiLU"
_WHERE = "(on a CPU, or a GPU from sm_80 on)"


def plan(module: Any) -> Iterator[Decision]:
    cls = original_class(module)
    if cls.forward not in (Encoder.forward, Decoder.forward):
        yield Leave(module, "it is a subclass with its own forward")
    elif not isinstance(module.conv_norm_out, nn.GroupNorm):
        yield Leave(module, f"it normalises with {type(module.conv_norm_out).__name__}, not GroupNorm")
    elif issubclass(cls, Encoder):
        yield Swap(module, FusedEncoder, f"{_GAIN} {_WHERE}")
    else:
        yield Swap(module, FusedDecoder, f"{_GAIN}, and upsampling folded into its convolution {_WHERE}")


Step = Callable[[Any, Pending], Pending]


class FusedEncoder(Patched):
    down_blocks: nn.ModuleList
    mid_block: nn.Module

    def forward(self, sample: Tensor) -> Tensor:
        if not _is_worth_fusing(sample):
            return super().forward(sample)
        return _run(self, [*self.down_blocks, self.mid_block], sample)


class FusedDecoder(Patched):
    mid_block: nn.Module
    up_blocks: nn.ModuleList

    def forward(self, sample: Tensor, latent_embeds: Tensor | None = None) -> Tensor:
        if not _is_worth_fusing(sample) or latent_embeds is not None:
            return super().forward(sample, latent_embeds)
        return _run(self, [self.mid_block, *self.up_blocks], sample)


def _is_worth_fusing(sample: Tensor) -> bool:
    """Not on a GPU without our norm, such as a T4: torch's own copies channels-last images to and fro."""
    lacks_norm = sample.is_cuda and current_backend() != "triton" and triton_obstacle(sample) is not None
    return sample.dim() == 4 and not lacks_norm


def _run(coder: Any, blocks: list[nn.Module], sample: Tensor) -> Tensor:
    h = run_conv(coder.conv_in, sample.contiguous(memory_format=torch.channels_last))
    for block in blocks:
        if torch.is_grad_enabled() and coder.gradient_checkpointing:
            h = Pending(*coder._gradient_checkpointing_func(partial(_checkpointed, block), h.x, h.bias, h.residual))
        else:
            for step, layer in _steps(block):  # here, since a call for the block would keep its input alive
                h = step(layer, h)
    return run_head(coder.conv_norm_out, coder.conv_act, coder.conv_out, h)


def _checkpointed(block: nn.Module, *parts: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    h = Pending(*parts)
    for step, layer in _steps(block):
        h = step(layer, h)
    return h.x, h.bias, h.residual


def _steps(block: Any) -> list[tuple[Step, nn.Module]]:
    steps: list[tuple[Step, nn.Module | None]]
    if is_plain(block, UNetMidBlock2D):
        steps = [(run_resnet, block.resnets[0])]
        for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
            steps += [(run_attention, attention), (run_resnet, resnet)]
    elif is_plain(block, UpDecoderBlock2D):
        steps = [(run_resnet, layer) for layer in block.resnets]
        steps += [(run_upsample, layer) for layer in block.upsamplers or ()]
    elif is_plain(block, DownEncoderBlock2D):
        steps = [(run_resnet, layer) for layer in block.resnets]
        steps += [(run_downsample, layer) for layer in block.downsamplers or ()]
    else:
        steps = [(call_layer, block)]
    return [(step, layer) for step, layer in steps if layer is not None]


def run_resnet(block: Any, h: Pending, time: Tensor | None = None, derive: Derive = afresh) -> Pending:
    """`time` is a UNet's projected time embedding, (N, C). Give it only for a block known to be the stock one."""
    if not is_plain(block, ResnetBlock2D) or block.up or block.down or block.output_scale_factor != 1:
        return call_layer(block, h, None)
    return run_residual_block(block, block.nonlinearity, block.conv_shortcut, h, block.dropout, time, derive)


def run_attention(attn: Any, h: Pending) -> Pending:
    if not (
        is_plain(attn, Attention)
        and type(attn.processor) is AttnProcessor2_0
        and is_stock(attn.processor, "__call__")
        and attn.residual_connection
        and attn.rescale_output_factor == 1
        and attn.group_norm is not None
        and not any_observed(attn.group_norm)  # diffusers shows it (N, C, H * W)
        and all(extra is None for extra in (attn.spatial_norm, attn.norm_q, attn.norm_k))
    ):
        return call_layer(attn, h)
    skip, x = run_norm(attn.group_norm, h)
    tokens = x.flatten(2).transpose(1, 2)  # (N, H * W, C)
    q, k, v = (
        run_linear(linear, tokens).unflatten(2, (attn.heads, -1)).transpose(1, 2)
        for linear in (attn.to_q, attn.to_k, attn.to_v)
    )
    tokens = attn.to_out[1](run_linear(attn.to_out[0], rewrites.wide_attention(q, k, v).transpose(1, 2).flatten(2)))
    return Pending(tokens.transpose(1, 2).unflatten(2, x.shape[2:]), skip.bias, skip.x)


def run_upsample(layer: Any, h: Pending, derive: Derive = afresh) -> Pending:
    if not (
        is_plain(layer, Upsample2D)
        and layer.interpolate
        and layer.norm is None
        and is_conv(getattr(layer, "conv", None), 3)
    ):
        return call_layer(layer, h)
    return run_upsampling_conv(layer.conv, h, derive)


def run_downsample(layer: Any, h: Pending, derive: Derive = afresh) -> Pending:
    if not (is_plain(layer, Downsample2D) and layer.use_conv and layer.norm is None):
        return call_layer(layer, h)
    return (run_conv if layer.padding else run_halving_conv)(layer.conv, h.total(), derive)
