"""Runs diffusers' encoder and decoder channels-last, leaving each bias and residual for the next norm to add.

Every step asks, on every call, whether its layer is still the stock one. A layer with an adapter, a hook or an
unfamiliar setting is called as a module, and the layers around it stay fused.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d_blocks import DownEncoderBlock2D, UNetMidBlock2D, UpDecoderBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from colofast import ops
from colofast.patching import autoencoder_rewrites as rewrites
from colofast.patching.guards import any_observed, is_plain
from colofast.patching.swap import Patched

__all__ = ["Decoder", "Encoder", "FusedDecoder", "FusedEncoder"]

_NARROW = 4  # output channels up to which a convolution is better done as a matrix product


class Pending(NamedTuple):
    """The activation `x + bias + residual`, not yet added up."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None

    def total(self) -> Tensor:
        if self.residual is None:
            return self.x if self.bias is None else self.x + self.bias.to(self.x.dtype)[:, None, None]
        return self.x + self.residual if self.bias is None else ops.residual_add(self.x, self.residual, self.bias)


class FusedEncoder(Patched):
    down_blocks: nn.ModuleList
    mid_block: nn.Module

    def forward(self, sample: Tensor) -> Tensor:
        if sample.dim() != 4:
            return super().forward(sample)
        return _run(self, [*self.down_blocks, self.mid_block], sample)


class FusedDecoder(Patched):
    mid_block: nn.Module
    up_blocks: nn.ModuleList

    def forward(self, sample: Tensor, latent_embeds: Tensor | None = None) -> Tensor:
        if sample.dim() != 4 or latent_embeds is not None:
            return super().forward(sample, latent_embeds)
        return _run(self, [self.mid_block, *self.up_blocks], sample)


def _run(coder: Any, blocks: list[nn.Module], sample: Tensor) -> Tensor:
    h = _conv(coder.conv_in, sample.contiguous(memory_format=torch.channels_last))
    for block in blocks:
        if torch.is_grad_enabled() and coder.gradient_checkpointing:
            h = Pending(*coder._gradient_checkpointing_func(partial(_block, block), *h))
        else:
            h = _block(block, *h)
    _, x = _norm(coder.conv_norm_out, h, coder.conv_act)
    last = coder.conv_out
    narrow = _is_conv(last, 3) and last.out_channels <= _NARROW
    h = Pending(rewrites.narrow_conv(x, last.weight), last.bias) if narrow else _conv(last, x)
    return h.total().contiguous()


def _block(block: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Pending:
    h = Pending(x, bias, residual)
    steps: list[tuple[Callable[[Any, Pending], Pending], nn.Module | None]]
    if is_plain(block, UNetMidBlock2D):
        steps = [(_resnet, block.resnets[0])]
        for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
            steps += [(_attention, attention), (_resnet, resnet)]
    elif is_plain(block, UpDecoderBlock2D):
        steps = [(_resnet, layer) for layer in block.resnets]
        steps += [(_upsample, layer) for layer in block.upsamplers or ()]
    elif is_plain(block, DownEncoderBlock2D):
        steps = [(_resnet, layer) for layer in block.resnets]
        steps += [(_downsample, layer) for layer in block.downsamplers or ()]
    else:
        return _call(block, h)
    for step, layer in steps:
        if layer is not None:
            h = step(layer, h)
    return h


def _resnet(block: Any, h: Pending) -> Pending:
    if not is_plain(block, ResnetBlock2D) or block.up or block.down or block.output_scale_factor != 1:
        return _call(block, h, None)
    skip, x = _norm(block.norm1, h, block.nonlinearity)
    h = _conv(block.conv1, x)
    del x  # the largest activations are alive here; the next norm can have this one's memory
    _, x = _norm(block.norm2, h, block.nonlinearity)
    h = _conv(block.conv2, _call(block.dropout, Pending(x)).x)
    shortcut = block.conv_shortcut
    if _is_conv(shortcut, 1) and is_plain(block.conv2, nn.Conv2d):  # no one else holds h.x, so it may be overwritten
        carried = None if skip.bias is None else F.linear(skip.bias.to(shortcut.weight), shortcut.weight.flatten(1))
        x = rewrites.add_pointwise_conv_(h.x, skip.x, shortcut.weight)
        return Pending(x, _add(h.bias, _add(shortcut.bias, carried)))
    if shortcut is not None:
        skip = _conv(shortcut, skip.total())
    return Pending(h.x, _add(h.bias, skip.bias), skip.x)


def _attention(attn: Any, h: Pending) -> Pending:
    if not (
        is_plain(attn, Attention)
        and type(attn.processor) is AttnProcessor2_0
        and attn.residual_connection
        and attn.rescale_output_factor == 1
        and attn.group_norm is not None
        and not any_observed(attn.group_norm)  # diffusers shows it (N, C, H * W)
        and all(extra is None for extra in (attn.spatial_norm, attn.norm_q, attn.norm_k))
    ):
        return _call(attn, h)
    skip, x = _norm(attn.group_norm, h)
    tokens = x.flatten(2).transpose(1, 2)  # (N, H * W, C)
    q, k, v = (
        linear(tokens).unflatten(2, (attn.heads, -1)).transpose(1, 2) for linear in (attn.to_q, attn.to_k, attn.to_v)
    )
    tokens = attn.to_out[1](attn.to_out[0](rewrites.wide_attention(q, k, v).transpose(1, 2).flatten(2)))
    return Pending(tokens.transpose(1, 2).unflatten(2, x.shape[2:]), skip.bias, skip.x)


def _upsample(layer: Any, h: Pending) -> Pending:
    if not (
        is_plain(layer, Upsample2D)
        and layer.interpolate
        and layer.norm is None
        and _is_conv(getattr(layer, "conv", None), 3)
    ):
        return _call(layer, h)
    return Pending(rewrites.upsample_conv(h.total(), layer.conv.weight), layer.conv.bias)


def _downsample(layer: Any, h: Pending) -> Pending:
    if not (is_plain(layer, Downsample2D) and layer.use_conv and layer.padding == 0 and layer.norm is None):
        return _call(layer, h)
    return _conv(layer.conv, F.pad(h.total(), (0, 1, 0, 1)))


def _norm(norm: Any, h: Pending, activation: nn.Module | None = None) -> tuple[Pending, Tensor]:
    """`h` with its residual added in, and `activation(norm(h))`."""
    silu = False
    if is_plain(norm, nn.GroupNorm) and norm.affine:
        silu = is_plain(activation, nn.SiLU)
        arguments = h.x, norm.num_groups, norm.weight, norm.bias, norm.eps
        if h.residual is None:
            x = ops.group_norm_silu(*arguments, input_bias=h.bias, silu=silu)
        else:
            total, x = ops.group_norm_silu(*arguments, input_bias=h.bias, residual=h.residual, silu=silu)
            h = Pending(total)
    else:
        h = Pending(h.total())
        x = _call(norm, h).x
    return h, x if silu or activation is None else _call(activation, Pending(x)).x


def _conv(conv: Any, x: Tensor) -> Pending:
    if is_plain(conv, nn.Conv2d):
        return Pending(conv._conv_forward(x, conv.weight, None), conv.bias)  # cuDNN would add the bias in its own pass
    return _call(conv, Pending(x))


def _call(layer: nn.Module, h: Pending, *args: Any) -> Pending:
    """Calls a layer as diffusers would. Hooks get the contiguous tensors that they were written for."""
    x = h.total()
    return Pending(layer(x.contiguous() if any_observed(layer) else x, *args))


def _is_conv(conv: Any, size: int) -> bool:
    """Whether `conv` is a bare size x size convolution that keeps the image's size by padding with zeros."""
    return (
        is_plain(conv, nn.Conv2d)
        and (conv.kernel_size, conv.padding, conv.padding_mode) == ((size, size), (size // 2, size // 2), "zeros")
        and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and "_conv_forward" not in conv.__dict__  # how seamless-tiling extensions change the padding
    )


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if second is None else second if first is None else first + second
