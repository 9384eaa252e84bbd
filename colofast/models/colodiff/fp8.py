"""ColoDiff's large weights in fp8.

Attention's output projection stays as it is. A token's scale depends on all its heads, which no program of an
attention kernel sees, and a pass of its own would cost about what that small product would save.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

from colofast import ops
from colofast.nn import GeluMLP, TimeStreamAttention, ValueEmbedAttention
from colofast.nn.guards import is_plain, is_plain_linear
from colofast.ops.fp8 import Fp8Rows, linear_obstacle


class Fp8Block(NamedTuple):
    qkv: Fp8Rows
    fc1: Fp8Rows
    fc2: Fp8Rows


def _linears(block: Any) -> tuple[nn.Linear, ...]:
    return block.attn.qkv, block.mlp.fc1, block.mlp.fc2


def check_fp8(model: Any) -> None:
    """Raise unless the model can run in fp8 where it is now."""
    obstacle = linear_obstacle(model.pos_embed.device, model.pos_embed.dtype, model.config.width)
    for index, block in enumerate(model.blocks):
        is_ours = is_plain(block.attn, TimeStreamAttention, ValueEmbedAttention) and is_plain(block.mlp, GeluMLP)
        if not (is_ours and all(map(is_plain_linear, _linears(block)))):
            obstacle = obstacle or f"it would skip a hook or an adapter in block {index}, so merge or remove that"
    if obstacle:
        raise ValueError(f"cannot use fp8: {obstacle}; leave out --fp8 (fp8=True) to run without it")


class Fp8Weights(nn.Module):
    """Copies that stay at one address, where a CUDA graph can read them. Update them before each use."""

    def update(self, model: Any) -> None:
        check_fp8(model)
        # Each kind of layer from all blocks at once, which takes a few launches in place of hundreds.
        for kind, layers in zip(Fp8Block._fields, zip(*map(_linears, model.blocks), strict=True), strict=True):
            rows = ops.to_fp8(torch.stack([layer.weight.detach() for layer in layers]))
            for name, new in (f"{kind}_values", rows.values), (f"{kind}_scales", rows.scales):
                old = self._buffers.get(name)
                if old is None or (old.shape, old.device) != (new.shape, new.device):
                    with torch.inference_mode(False):  # or it could not be written to outside inference mode
                        self.register_buffer(name, torch.empty(new.shape, dtype=new.dtype, device=new.device))
                self.get_buffer(name).copy_(new)

    def blocks(self) -> list[Fp8Block]:
        kinds = [
            map(Fp8Rows, self.get_buffer(f"{kind}_values"), self.get_buffer(f"{kind}_scales"))
            for kind in Fp8Block._fields
        ]
        return list(map(Fp8Block, *kinds))
