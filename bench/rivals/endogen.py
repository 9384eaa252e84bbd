"""EndoGen's training loss in idiomatic PyTorch, on the same weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.rivals.compiling import compiler_arguments
from bench.rivals.endogen_decoder import rotate
from colofast.models import EndoGen, EndoGenConfig


def sat_mask(x: Tensor, segment: int, p_max: float) -> Tensor:
    """By the paper's rule. The tokens after the last whole segment are kept."""
    whole = x.shape[1] // segment * segment
    scores = x.detach()[:, :whole].unflatten(1, (-1, segment)).var(2).mean(2)
    rates = (p_max * (1 - scores / scores.amax(1, keepdim=True))).repeat_interleave(segment, 1)
    return x * (torch.rand(x.shape[:2], device=x.device) > F.pad(rates, (0, x.shape[1] - whole)))[..., None]


class PlainBlock(nn.Module):
    def __init__(self, block: Any, config: EndoGenConfig) -> None:
        super().__init__()
        self.block, self.config = block, config

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        config, attention, mlp = self.config, self.block.attention, self.block.feed_forward
        normed = F.rms_norm(x, x.shape[2:], self.block.attention_norm.weight, config.norm_eps)
        q, k, v = (y.transpose(1, 2) for y in attention.wqkv(normed).unflatten(2, (3, config.heads, -1)).unbind(2))
        attended = F.scaled_dot_product_attention(rotate(q, rope), rotate(k, rope), v, is_causal=True)
        x = x + F.dropout(attention.wo(attended.transpose(1, 2).flatten(2)), config.dropout, self.training)
        normed = F.rms_norm(x, x.shape[2:], self.block.ffn_norm.weight, config.norm_eps)
        return x + F.dropout(mlp.w2(F.silu(mlp.w1(normed)) * mlp.w3(normed)), config.dropout, self.training)


class PlainEndoGenLoss(nn.Module):
    """Shares the parameters of `model`. Compiled, the embedding, the repeated block and the loss are a graph each."""

    def __init__(self, model: EndoGen, compiled: bool) -> None:
        super().__init__()
        self.model: Any = model
        self.blocks = nn.ModuleList(PlainBlock(block, model.config) for block in model.layers)
        self.embed, self.loss = self._embed, self._loss
        if compiled:
            self.embed, self.loss = (
                torch.compile(self._embed, **compiler_arguments()),
                torch.compile(self._loss, **compiler_arguments()),
            )
            for block in self.blocks:
                block.compile(**compiler_arguments())

    def _embed(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = self.model.tok_embeddings(tokens[:, :-1])
        if self.training:
            x = sat_mask(x, self.model.config.sat_segment, self.model.config.p_max)
        return torch.cat([self.model.cls_embedding.embedding_table(labels), x], 1)

    def _loss(self, x: Tensor, tokens: Tensor) -> Tensor:
        logits = self.model.output(F.rms_norm(x, x.shape[2:], self.model.norm.weight, self.model.config.norm_eps))
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x, rope = self.embed(tokens, labels), self.model.rope[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, rope)
        return self.loss(x, tokens)
