"""The VQ tokenizer's encoder and decoder, under LlamaGen's names.

They run channels-last, and each layer leaves its bias and its residual for the next norm to add.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast.patching.autoencoder.pending import (
    Pending,
    run_attention_block,
    run_conv,
    run_head,
    run_residual_block,
    run_upsampling_conv,
)
from colofast.specs.tokenizer import VQTokenizerConfig


def _norm(width: int, groups: int) -> nn.GroupNorm:
    return nn.GroupNorm(groups, width, eps=1e-6)


def _conv3(before: int, after: int) -> nn.Conv2d:
    return nn.Conv2d(before, after, 3, padding=1)


class ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(before, groups), _conv3(before, after)
        self.norm2, self.conv2 = _norm(after, groups), _conv3(after, after)
        self.nin_shortcut = nn.Conv2d(before, after, 1) if before != after else None
        self.silu = nn.SiLU()

    def forward(self, h: Pending) -> Pending:
        return run_residual_block(self, self.silu, self.nin_shortcut, h)


class AttentionBlock(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = _norm(width, groups)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, h: Pending) -> Pending:
        return run_attention_block(self, h)


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, h: Pending) -> Pending:
        return run_conv(self.conv, F.pad(h.total(), (0, 1, 0, 1)))


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = _conv3(width, width)

    def forward(self, h: Pending) -> Pending:
        return run_upsampling_conv(self.conv, h)


class Level(nn.Module):
    """Residual blocks at one size. At the smallest size, attention follows each."""

    def __init__(self, before: int, after: int, blocks: int, groups: int, attends: bool) -> None:
        super().__init__()
        self.res = nn.ModuleList(ResidualBlock(after if index else before, after, groups) for index in range(blocks))
        self.attn = nn.ModuleList(AttentionBlock(after, groups) for _ in range(blocks if attends else 0))
        self.downsample: nn.Module | None = None
        self.upsample: nn.Module | None = None

    def forward(self, h: Pending) -> Pending:
        for index, block in enumerate(self.res):
            h = self.attn[index](block(h)) if self.attn else block(h)
        resize = self.downsample or self.upsample
        return h if resize is None else resize(h)


class Coder(nn.Module):
    """The encoder, or with `decodes` its mirror image."""

    def __init__(self, config: VQTokenizerConfig, decodes: bool) -> None:
        super().__init__()
        order, groups, deepest = -1 if decodes else 1, config.groups, config.widths[-1]
        widths, (first, last) = config.widths[::order], (3 * config.patch_size**2, config.latent_channels)[::order]
        self.decodes = decodes
        self.conv_in = _conv3(first, widths[0])
        self.conv_blocks = nn.ModuleList()
        for index, width in enumerate(widths):
            is_last = index == len(widths) - 1
            attends = index == 0 if decodes else is_last
            level = Level(widths[max(index - 1, 0)], width, config.res_blocks + decodes, groups, attends)
            if not is_last:
                level.downsample, level.upsample = (None, Upsample(width)) if decodes else (Downsample(width), None)
            self.conv_blocks.append(level)
        before, after = (ResidualBlock(deepest, deepest, groups) for _ in range(2))
        self.mid = nn.Sequential(before, AttentionBlock(deepest, groups), after)
        self.norm_out, self.silu, self.conv_out = _norm(widths[-1], groups), nn.SiLU(), _conv3(widths[-1], last)

    def forward(self, x: Tensor) -> Tensor:
        h = run_conv(self.conv_in, x.contiguous(memory_format=torch.channels_last))
        for stage in (self.mid, *self.conv_blocks) if self.decodes else (*self.conv_blocks, self.mid):
            h = stage(h)
        return run_head(self.norm_out, self.silu, self.conv_out, h)
