"""Steps of a channels-last autoencoder that leave each bias and residual for the next norm to add.

Each asks, on every call, whether its layer is still the stock one. One with an adapter or a hook is called as a module.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import any_observed, is_plain
from colofast.ops.backend import compute_dtype
from colofast.patching import autoencoder_rewrites as rewrites
from colofast.patching.clip_cache import Derive, afresh

_NARROW = 4  # output channels up to which a convolution is better done as a matrix product


class Pending(NamedTuple):
    """The activation `x + bias + residual`, not yet added up."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None

    def total(self) -> Tensor:
        if self.residual is None:
            return self.x if self.bias is None else self.x + self.bias.to(self.x.dtype)[..., None, None]
        return self.x + self.residual if self.bias is None else ops.residual_add(self.x, self.residual, self.bias)


def run_norm(norm: Any, h: Pending, activation: nn.Module | None = None) -> tuple[Pending, Tensor]:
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
        x = call_layer(norm, h).x
    return h, x if silu or activation is None else call_layer(activation, Pending(x)).x


def run_conv(conv: Any, x: Tensor, derive: Derive = afresh) -> Pending:
    if is_plain(conv, nn.Conv2d):
        weight = derive(channels_last, conv.weight, compute_dtype(conv.weight))
        return Pending(conv._conv_forward(x, weight, None), conv.bias)  # cuDNN would add the bias in its own pass
    return call_layer(conv, Pending(x))


def run_last_conv(conv: Any, x: Tensor) -> Tensor:
    """The convolution that ends a coder, whose result is whole and contiguous."""
    narrow = is_conv(conv, 3) and conv.out_channels <= _NARROW
    h = Pending(rewrites.narrow_conv(x, conv.weight), conv.bias) if narrow else run_conv(conv, x)
    return h.total().contiguous()


def add_shortcut(conv: Any, x: Tensor, shortcut: Any, skip: Pending, derive: Derive = afresh) -> Pending:
    """The end of a residual block: `conv(x) + shortcut(skip)`, where no shortcut is the identity."""
    h = run_conv(conv, x, derive)
    if is_conv(shortcut, 1) and is_plain(conv, nn.Conv2d):  # no one else holds h.x, so it may be overwritten
        carried = None if skip.bias is None else F.linear(skip.bias.to(shortcut.weight), shortcut.weight.flatten(1))
        x = rewrites.add_pointwise_conv_(h.x, skip.x, shortcut.weight)
        return Pending(x, derive(add_biases, h.bias, shortcut.bias, carried))
    if shortcut is not None:
        skip = run_conv(shortcut, skip.total())
    return Pending(h.x, derive(add_biases, h.bias, skip.bias), skip.x)


def channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The cast and the change of layout in one pass, or in none."""
    return x.to(dtype, memory_format=torch.channels_last)


def call_layer(layer: nn.Module, h: Pending, *args: Any) -> Pending:
    """Calls a layer as diffusers would. Hooks get the contiguous tensors that they were written for."""
    x = h.total()
    return Pending(layer(x.contiguous() if any_observed(layer) else x, *args))


def is_conv(conv: Any, size: int) -> bool:
    """Whether `conv` is a bare size x size convolution that keeps the image's size by padding with zeros."""
    return (
        is_plain(conv, nn.Conv2d)
        and (conv.kernel_size, conv.padding, conv.padding_mode) == ((size, size), (size // 2, size // 2), "zeros")
        and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and "_conv_forward" not in conv.__dict__  # how seamless-tiling extensions change the padding
    )


def add_biases(*biases: Tensor | None) -> Tensor | None:
    """The sum of those that are there."""
    present = [bias for bias in biases if bias is not None]
    return sum(present[1:], present[0]) if present else None
