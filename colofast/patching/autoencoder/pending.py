"""Steps of a channels-last autoencoder that leave each bias and residual for the next norm to add.

On a CPU the convolution takes in the norm before it and the adding after it, and nothing is left pending.
Each step asks, on every call, whether its layer is the stock one. One with an adapter or a hook is called as a module.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import any_observed, is_plain, is_plain_group_norm, is_stock
from colofast.ops import native
from colofast.ops.backend import compute_dtype
from colofast.ops.fused_conv import Norm
from colofast.patching.autoencoder import rewrites
from colofast.patching.clip_cache import Derive, afresh
from colofast.patching.latte.blocks import is_idle

_NARROW = 4  # output channels up to which a convolution is better done as a matrix product


@dataclass(eq=False)
class Pending:
    """The activation `x + bias + residual`, not yet added up.

    Once it has been, the sum takes the place of the parts. That frees them, though callers still hold this object.
    """

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None

    def settle(self, total: Tensor) -> None:
        self.x, self.bias, self.residual = total, None, None

    def total(self) -> Tensor:
        x, bias, residual = self.x, self.bias, self.residual
        if residual is not None:
            self.settle(x + residual if bias is None else ops.residual_add(x, residual, bias))
        elif bias is not None:
            self.settle(x + bias.to(x.dtype)[..., None, None])
        return self.x


def run_norm(norm: Any, h: Pending, activation: nn.Module | None = None) -> tuple[Pending, Tensor]:
    """`h` with its residual added in, and `activation(norm(h))`."""
    silu = False
    if is_plain_group_norm(norm):
        silu = is_plain(activation, nn.SiLU)
        arguments = h.x, norm.num_groups, norm.weight, norm.bias, norm.eps
        if h.residual is None:
            x = ops.group_norm_silu(*arguments, input_bias=h.bias, silu=silu)
        else:
            total, x = ops.group_norm_silu(*arguments, input_bias=h.bias, residual=h.residual, silu=silu)
            h.settle(total)
    else:
        x = call_layer(norm, h).x
    return h, x if silu or activation is None else call_layer(activation, Pending(x)).x


def run_conv(conv: Any, x: Tensor, derive: Derive = afresh) -> Pending:
    if x.is_cpu and (is_conv(conv, 3) or is_conv(conv, 1)) and is_native(conv, x):
        return Pending(ops.fused_conv(x, conv.weight, conv.bias))
    if x.is_cpu and is_conv(conv, 3, stride=2) and is_native(conv, x) and conv.weight.numel() > 4 * x.numel():
        # Winograd makes all the pixels for the price of every second one, and oneDNN would first reorder the weights.
        return Pending(ops.fused_conv(x, conv.weight, conv.bias)[:, :, ::2, ::2].clone())
    if is_plain_conv(conv):
        weight = conv.weight
        dtype = compute_dtype(weight)
        # Given channels-last images, torch lays a GPU's weights out itself, in less of the host's time.
        if not (x.is_cuda and derive is afresh and weight.dtype == dtype):
            weight = derive(channels_last, weight, dtype)
        return Pending(conv._conv_forward(x, weight, None), conv.bias)  # cuDNN would add the bias in its own pass
    return call_layer(conv, Pending(x))


def run_halving_conv(conv: Any, x: Tensor, derive: Derive = afresh) -> Pending:
    """`conv` on `x` with a row of zeros below it and a column to its right."""
    if not (x.is_cpu and is_conv(conv, 3, stride=2, padding=0) and min(x.shape[2:]) > 1):
        return run_conv(conv, F.pad(x, (0, 1, 0, 1)), derive)
    # Padding by two on all sides gives the same values after a first row and column, and copies nothing.
    y = F.conv2d(x, derive(channels_last, conv.weight, compute_dtype(conv.weight)), stride=2, padding=2)
    return Pending(y[:, :, 1 : 1 + x.shape[2] // 2, 1 : 1 + x.shape[3] // 2], conv.bias)


def run_upsampling_conv(conv: Any, h: Pending, derive: Derive = afresh) -> Pending:
    """Nearest 2x, then a convolution for which `is_conv(conv, 3)` holds."""
    if is_native(conv, h.x):
        return Pending(ops.fused_conv(h.total(), conv.weight, conv.bias, upsample=True))
    return Pending(rewrites.upsample_conv(h.total(), conv.weight, derive), conv.bias)


def run_head(norm: Any, activation: nn.Module, conv: Any, h: Pending) -> Tensor:
    """The norm and convolution that end a coder, whose result is whole and contiguous."""
    if is_conv(conv, 3) and (fused := fused_norm(norm, activation, conv, h.x)):
        return ops.fused_conv(h.total(), conv.weight, conv.bias, norm=fused).contiguous()
    _, x = run_norm(norm, h, activation)
    narrow = is_conv(conv, 3) and conv.out_channels <= _NARROW
    h = Pending(rewrites.narrow_conv(x, conv.weight), conv.bias) if narrow else run_conv(conv, x)
    return h.total().contiguous()


def run_residual_block(
    block: Any,
    activation: nn.Module,
    shortcut: Any,
    h: Pending,
    dropout: nn.Module | None = None,
    time: Tensor | None = None,
    derive: Derive = afresh,
) -> Pending:
    """The block's `norm1`, `conv1`, `norm2` and `conv2`, plus the shortcut. `time`, (N, C), is added halfway."""
    conv1, conv2 = block.conv1, block.conv2
    dropout = None if is_idle(dropout) else dropout
    first = h.x.is_cpu and is_conv(conv1, 3) and fused_norm(block.norm1, activation, conv1, h.x)
    second = first and is_conv(conv2, 3) and fused_norm(block.norm2, activation, conv2, h.x)
    if first and second and dropout is None:
        x = h.total()
        hidden = ops.fused_conv(x, conv1.weight, add_biases(conv1.bias, time), norm=first)
        x = x if shortcut is None else run_conv(shortcut, x).total()
        return Pending(ops.fused_conv(hidden, conv2.weight, conv2.bias, norm=second, residual=x))

    skip, x = run_norm(block.norm1, h, activation)
    h = run_conv(conv1, x, derive)
    del x  # the largest activations are alive here, so each goes before the next is made
    x = run_norm(block.norm2, Pending(h.x, add_biases(h.bias, time)), activation)[1]
    del h
    return add_shortcut(conv2, x if dropout is None else call_layer(dropout, Pending(x)).x, shortcut, skip, derive)


def run_attention_block(block: Any, h: Pending) -> Pending:
    """One head over all pixels, between the block's `norm`, `q`, `k`, `v` and `proj_out`, plus the input."""
    skip, x = run_norm(block.norm, h)
    # (N, 1 head, H * W, C)
    q, k, v = (run_conv(conv, x).total().flatten(2).mT[:, None] for conv in (block.q, block.k, block.v))
    mixed = rewrites.wide_attention(q, k, v)[:, 0].mT.unflatten(2, x.shape[2:])
    return add_shortcut(block.proj_out, mixed, None, skip)


def add_shortcut(conv: Any, x: Tensor, shortcut: Any, skip: Pending, derive: Derive = afresh) -> Pending:
    """The end of a residual block: `conv(x) + shortcut(skip)`, where no shortcut is the identity."""
    h = run_conv(conv, x, derive)
    if is_conv(shortcut, 1) and is_plain_conv(conv):  # no one else holds h.x, so it may be overwritten
        carried = None if skip.bias is None else F.linear(skip.bias.to(shortcut.weight), shortcut.weight.flatten(1))
        x = rewrites.add_pointwise_conv_(h.x, skip.x, shortcut.weight)
        return Pending(x, derive(add_biases, h.bias, shortcut.bias, carried))
    if shortcut is not None:
        skip = run_conv(shortcut, skip.total())
    return Pending(h.x, derive(add_biases, h.bias, skip.bias), skip.x)


def is_native(conv: Any, x: Tensor) -> bool:
    """Whether `ops.fused_conv` would run `conv` in C++. Elsewhere it fuses nothing, and deferring is faster."""
    return x.is_cpu and native.is_preferred(x, conv.weight, conv.bias)


def fused_norm(norm: Any, activation: nn.Module, conv: Any, x: Tensor) -> Norm | None:
    """`norm` as `ops.fused_conv` takes it, if the C++ kernel can do it, the activation and the convolution."""
    if is_native(conv, x) and is_plain_group_norm(norm) and is_plain(activation, nn.SiLU):
        return norm.num_groups, norm.weight, norm.bias, norm.eps
    return None


def channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The cast and the change of layout in one pass, or in none."""
    return x.to(dtype, memory_format=torch.channels_last)


def call_layer(layer: nn.Module, h: Pending, *args: Any) -> Pending:
    """Calls a layer as diffusers would. Hooks get the contiguous tensors that they were written for."""
    x = h.total()
    return Pending(layer(x.contiguous() if any_observed(layer) else x, *args))


def is_plain_conv(conv: Any) -> bool:
    return is_plain(conv, nn.Conv2d) and is_stock(conv, "_conv_forward")  # seamless-tiling extensions replace that


def is_conv(conv: Any, size: int, stride: int = 1, padding: int | None = None) -> bool:
    """Whether `conv` is a bare size x size convolution that pads with zeros, by default to keep the image's size."""
    padding = size // 2 if padding is None else padding
    return (
        is_plain_conv(conv)
        and (conv.kernel_size, conv.padding, conv.padding_mode) == ((size, size), (padding, padding), "zeros")
        and (conv.stride, conv.dilation, conv.groups) == ((stride, stride), (1, 1), 1)
    )


def add_biases(*biases: Tensor | None) -> Tensor | None:
    """The sum of those that are there."""
    present = [bias for bias in biases if bias is not None]
    return sum(present[1:], present[0]) if present else None
