"""The VQ model's encoder and decoder, run channels-last through the steps of `autoencoder.pending`.

Each kind of layer is judged and swapped on its own. One that was left, or has a hook, is called as a module, and the
layers around it stay fused. The quantiser is not touched.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from colofast.nn.guards import is_observed
from colofast.patching.autoencoder.pending import (
    Pending,
    is_conv,
    run_attention_block,
    run_conv,
    run_halving_conv,
    run_head,
    run_residual_block,
    run_upsampling_conv,
)
from colofast.patching.latte.blocks import is_idle
from colofast.patching.recognise import Miniature, Stub, argument_names, decide, has
from colofast.patching.swap import Decision, Leave, Patched, original_class

_CODER = ("conv_in", "conv_blocks", "mid", "norm_out", "conv_out", "num_resolutions", "num_res_blocks")
_RESIDUAL = ("norm1", "conv1", "norm2", "dropout", "conv2", "in_channels", "out_channels", "use_conv_shortcut")
_SHORTCUTS = ("conv_shortcut", "nin_shortcut")
_ATTENTION = ("norm", "q", "k", "v", "proj_out")
_RESIZE = ("with_conv", "conv")
_SILU = nn.SiLU()  # the release's activation is a function, and the steps take a module


class Step(Patched):
    """A layer that a patched coder runs through `step`, which leaves its bias and residual for the next norm."""

    def step(self, h: Pending) -> Pending:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4:
            return super().forward(x)
        return self.step(Pending(x.contiguous(memory_format=torch.channels_last))).total().contiguous()

    def unfused_step(self, h: Pending) -> Pending:
        return Pending(super().forward(h.total().contiguous()))


class FusedResidualBlock(Step):
    dropout: nn.Module
    in_channels: int
    out_channels: int
    use_conv_shortcut: bool

    def step(self, h: Pending) -> Pending:
        if not is_idle(self.dropout):  # a seed would draw another mask in another layout
            return self.unfused_step(h)
        if self.in_channels == self.out_channels:
            return run_residual_block(self, _SILU, None, h)
        return run_residual_block(self, _SILU, self.conv_shortcut if self.use_conv_shortcut else self.nin_shortcut, h)


class FusedAttention(Step):
    def step(self, h: Pending) -> Pending:
        return run_attention_block(self, h)


class FusedUpsample(Step):
    with_conv: bool

    def step(self, h: Pending) -> Pending:
        return run_upsampling_conv(self.conv, h) if self.with_conv and is_conv(self.conv, 3) else self.unfused_step(h)


class FusedDownsample(Step):
    with_conv: bool

    def step(self, h: Pending) -> Pending:
        return run_halving_conv(self.conv, h.total()) if self.with_conv else self.unfused_step(h)


class FusedEncoder(Patched):
    mid: nn.ModuleList
    num_res_blocks: int

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4:
            return super().forward(x)
        return _run(self, [*_levels(self, self.num_res_blocks, "downsample"), *self.mid], x)


class FusedDecoder(Patched):
    mid: nn.ModuleList
    num_res_blocks: int

    def forward(self, z: Tensor) -> Tensor:
        if z.dim() != 4:
            return super().forward(z)
        return _run(self, [*self.mid, *_levels(self, self.num_res_blocks + 1, "upsample")], z)


def _levels(coder: Any, blocks: int, resize: str) -> Iterator[nn.Module]:
    """The layers of every level, in the order that they run."""
    for depth, level in enumerate(coder.conv_blocks):
        residuals, attentions = level.res, level.attn
        for index in range(blocks):
            yield residuals[index]
            if len(attentions):
                yield attentions[index]
        if depth != coder.num_resolutions - 1:
            yield getattr(level, resize)


def _run(coder: Any, layers: list[nn.Module], x: Tensor) -> Tensor:
    h = run_conv(coder.conv_in, x.contiguous(memory_format=torch.channels_last))
    for layer in layers:
        if isinstance(layer, Step) and not is_observed(layer):
            h = layer.step(h)
        else:  # research code may `view` its input
            h = Pending(layer(h.total().contiguous()))
    return run_head(coder.norm_out, _SILU, coder.conv_out, h)


def plan(coder: Any) -> Iterator[Decision]:
    if not has(coder, *_CODER):
        return
    mixin = FusedDecoder if argument_names(original_class(coder)) == ["z"] else FusedEncoder
    gain = "channels-last, with biases and residuals left for the next norm to add"
    yield decide(coder, mixin, gain, _CODER, partial(_small_coder, decodes=mixin is FusedDecoder))
    for name, layer in coder.named_modules():
        if has(layer, *_RESIDUAL):
            reads = _RESIDUAL + _SHORTCUTS
            yield decide(layer, FusedResidualBlock, "fused GroupNorm + SiLU", reads, _small_residual_block)
        elif has(layer, *_ATTENTION):
            yield decide(layer, FusedAttention, "fused GroupNorm and attention", _ATTENTION, _small_attention)
        elif name.endswith((".upsample", ".downsample")):
            yield _plan_resize(layer, name.endswith(".upsample"))


def _plan_resize(layer: Any, enlarges: bool) -> Decision:
    if not (has(layer, *_RESIZE) and layer.with_conv):
        return Leave(layer, "it is not LlamaGen's resizing with a convolution")
    if enlarges:
        return decide(layer, FusedUpsample, "upsampling folded into its convolution", _RESIZE, _small_upsample)
    return decide(layer, FusedDownsample, "its bias is left for the next norm to add", _RESIZE, _small_downsample)


# Miniatures. Every axis has its own size, so that mixing two of them up shows.


def _images(channels: int = 4) -> list[Tensor]:
    return [2 * torch.randn(2, channels, 5, 8)]


def _conv(before: int, after: int) -> nn.Conv2d:
    return nn.Conv2d(before, after, 3, padding=1)


def _small_residual_block(block: Any) -> Miniature:
    after = 4 if block.in_channels == block.out_channels else 6
    attributes = {
        "in_channels": 4,
        "out_channels": after,
        "norm1": nn.GroupNorm(2, 4, eps=0.1),
        "conv1": _conv(4, after),
        "norm2": nn.GroupNorm(2, after, eps=0.2),
        "dropout": nn.Dropout(0),
        "conv2": _conv(after, after),
        "conv_shortcut": _conv(4, after),
        "nin_shortcut": nn.Conv2d(4, after, 1),
    }
    return Miniature(attributes, _images())


def _small_attention(block: nn.Module) -> Miniature:
    # The gradient of a key's bias is rounding alone, which no two routes agree on.
    convs = {name: nn.Conv2d(4, 4, 1, bias=name != "k") for name in ("q", "k", "v", "proj_out")}
    return Miniature({"norm": nn.GroupNorm(2, 4), **convs}, _images())


def _small_upsample(layer: nn.Module) -> Miniature:
    return Miniature({"conv": _conv(4, 4)}, _images())


def _small_downsample(layer: nn.Module) -> Miniature:
    return Miniature({"conv": nn.Conv2d(4, 4, 3, stride=2)}, _images())


def _small_coder(coder: Any, decodes: bool) -> Miniature:
    def layer() -> nn.Module:
        phase = torch.randn(4, 1, 1)
        return Stub(lambda x: x + 0.2 * (x + phase).sin())

    levels = nn.ModuleList(nn.Module() for _ in range(coder.num_resolutions))
    for depth, level in enumerate(levels):
        level.res = nn.ModuleList(layer() for _ in range(coder.num_res_blocks + decodes))
        level.attn = nn.ModuleList(layer() for _ in level.res if depth == (0 if decodes else len(levels) - 1))
        if depth != len(levels) - 1:
            level.add_module("upsample" if decodes else "downsample", layer())
    ends = {"conv_in": _conv(3, 4), "norm_out": nn.GroupNorm(2, 4), "conv_out": _conv(4, 6)}
    return Miniature({**ends, "conv_blocks": levels, "mid": nn.ModuleList(layer() for _ in range(3))}, _images(3))
