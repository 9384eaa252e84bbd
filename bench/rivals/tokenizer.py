"""LlamaGen's VQ tokenizer in idiomatic PyTorch, on the layers of a `VQTokenizer`. It runs none of colofast's ops."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def _residual(block: Any, x: Tensor) -> Tensor:
    branch = block.conv2(F.silu(block.norm2(block.conv1(F.silu(block.norm1(x))))))
    return branch + (x if block.nin_shortcut is None else block.nin_shortcut(x))


def _attention(block: Any, x: Tensor) -> Tensor:
    normed = block.norm(x)
    q, k, v = (conv(normed).flatten(2).mT.contiguous()[:, None] for conv in (block.q, block.k, block.v))
    return x + block.proj_out(F.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape))


def _middle(coder: Any, x: Tensor) -> Tensor:
    before, attention, after = coder.mid
    return _residual(after, _attention(attention, _residual(before, x)))


def _levels(coder: Any, x: Tensor) -> Tensor:
    for level in coder.conv_blocks:
        for index, block in enumerate(level.res):
            x = _residual(block, x)
            if level.attn:
                x = _attention(level.attn[index], x)
        if level.downsample is not None:
            x = level.downsample.conv(F.pad(x, (0, 1, 0, 1)))
        if level.upsample is not None:
            x = level.upsample.conv(F.interpolate(x, scale_factor=2.0))
    return x


def plain_encode(model: Any, images: Tensor) -> Tensor:
    """(B, 3, H, W) -> tokens (B, h, w)."""
    coder = model.encoder
    x = _middle(coder, _levels(coder, coder.conv_in(F.pixel_unshuffle(images, model.config.patch_size))))
    vectors = F.normalize(model.quant_conv(coder.conv_out(F.silu(coder.norm_out(x)))).movedim(1, -1), dim=-1)
    return F.linear(vectors, F.normalize(model.quantize.embedding.weight, dim=-1)).argmax(-1)


def plain_decode(model: Any, tokens: Tensor) -> Tensor:
    """(B, h, w) -> images (B, 3, H, W)."""
    coder, codes = model.decoder, F.normalize(model.quantize.embedding(tokens), dim=-1)
    x = _levels(coder, _middle(coder, coder.conv_in(model.post_quant_conv(codes.movedim(-1, 1).contiguous()))))
    return F.pixel_shuffle(coder.conv_out(F.silu(coder.norm_out(x))), model.config.patch_size)
