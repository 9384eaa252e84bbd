"""EndoGen's network: a class-conditional GPT over a clip's tokens, under LlamaGen's names.

Position 0 holds the class token and position n + 1 holds token n, so position n's output predicts token n.
"""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from colofast import ops
from colofast.models.base import Model
from colofast.models.checks import check_indices, label_table
from colofast.nn import SATMask
from colofast.nn.guards import is_plain, run_linear
from colofast.specs.endogen import EndoGenConfig

INITIAL_STD = 0.02


def rope_table(grid_size: int, head_dim: int) -> Tensor:
    """Cosine and sine for each position and channel pair, (1 + grid_size², head_dim / 2, 2) in fp32.

    The first half of the pairs turn with the token's row and the rest with its column. At position 0 both are zero,
    as released, so the class token's Q and K vanish.
    """
    count = head_dim // 4
    angles = torch.arange(grid_size)[:, None] * 10000 ** (torch.arange(count, dtype=torch.float64) / -count)
    by_row, by_column = torch.broadcast_tensors(angles[:, None], angles[None, :])
    angles = torch.cat([by_row, by_column], -1).flatten(0, 1)
    return F.pad(torch.stack([angles.cos(), angles.sin()], -1).float(), (0, 0, 0, 0, 1, 0))


class RMSNorm(nn.Module):
    """Adds the last branch's output to the residual stream, and returns the stream and its norm."""

    def __init__(self, config: EndoGenConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.width))
        self.eps, self.dropout = config.norm_eps, config.dropout

    def forward(self, x: Tensor, branch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return ops.rms_norm(x, self.weight, branch, self.dropout if self.training else 0.0, self.eps)


class Attention(nn.Module):
    def __init__(self, config: EndoGenConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.wqkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.wo = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        qkv = run_linear(self.wqkv, x).unflatten(2, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in ops.rope(qkv, rope))
        return run_linear(self.wo, F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: EndoGenConfig) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.width, config.hidden, bias=False)
        self.w3 = nn.Linear(config.width, config.hidden, bias=False)
        self.w2 = nn.Linear(config.hidden, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if all(is_plain(layer, nn.Linear) for layer in self.children()):
            return ops.swiglu_mlp(x, self.w1.weight, self.w3.weight, self.w2.weight)
        return self.w2(F.silu(self.w1(x)) * self.w3(x))  # an adapter or a hook has to be called


class Block(nn.Module):
    def __init__(self, config: EndoGenConfig) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(config), FeedForward(config)
        self.attention_norm, self.ffn_norm = RMSNorm(config), RMSNorm(config)

    def forward(self, x: Tensor, pending: Tensor | None, rope: Tensor) -> tuple[Tensor, Tensor]:
        """`pending` and the second result are a branch's output that the next norm adds to `x` in the same pass."""
        x, normed = self.attention_norm(x, pending)
        x, normed = self.ffn_norm(x, self.attention(normed, rope))
        return x, self.feed_forward(normed)


class ClassEmbedding(nn.Module):
    """One table, in which each attribute's rows follow the last one's. A clip's class token is the sum of its rows."""

    def __init__(self, config: EndoGenConfig) -> None:
        super().__init__()
        self.embedding_table = nn.Embedding(sum(config.class_rows), config.width)
        self.first_rows = [0, *accumulate(config.class_rows)][:-1]

    def forward(self, labels: Tensor) -> Tensor:
        """(B, attributes) -> (B, width)."""
        if labels.shape[1] == 0:
            return self.embedding_table(labels.new_zeros(len(labels)))
        rows = [self.embedding_table(labels[:, column] + first) for column, first in enumerate(self.first_rows)]
        return sum(rows[1:], rows[0])


class Transformer(Model):
    config: EndoGenConfig
    rope_bits: Tensor

    def __init__(self, config: EndoGenConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self.cls_embedding = ClassEmbedding(config)
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.width)
        self.sat = SATMask(config.sat_segment, config.p_max, config.sat_rule) if config.sat else nn.Identity()
        self.layers = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.norm = RMSNorm(config)
        self.output = nn.Linear(config.width, config.vocab_size, bias=False)
        self._make_rope()
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=INITIAL_STD)
        nn.init.zeros_(self.output.weight)

    def _make_rope(self) -> None:
        # Held as integers, so that it follows the model's device and no cast of the model rounds it.
        with torch.device("cpu"):
            table = rope_table(self.config.grid_size, self.config.head_dim)
        self.register_buffer("rope_bits", table.view(torch.int32).to(self.norm.weight.device), persistent=False)

    @property
    def rope(self) -> Tensor:
        """`rope_table` on the model's device, always in fp32."""
        return self.rope_bits.view(torch.float32)

    def forward(self, tokens: Tensor, labels: Tensor | None = None) -> Tensor:
        """fp32 logits (B, L + 1, vocab) for the first L tokens of each clip; row n predicts token n.

        `labels` is (B,) or (B, attributes), where the index after an attribute's last value is its null; None is all
        null.
        """
        if tokens.ndim != 2 or tokens.shape[1] > self.config.tokens:
            raise ValueError(f"tokens must be (batch, up to {self.config.tokens}), and got {tuple(tokens.shape)}")
        check_indices("tokens", tokens, self.config.vocab_size)
        labels = self.checked_labels(labels, len(tokens))
        logits = self.output(self.hidden_states(tokens.to(labels), labels))
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def hidden_states(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """What the output matrix takes, (B, L + 1, width). Nothing is checked, so the host never waits for a GPU."""
        x = torch.cat([self.cls_embedding(labels)[:, None], self.sat(self.tok_embeddings(tokens))], 1)
        rope, recompute = self.rope[: x.shape[1]], self.gradient_checkpointing and torch.is_grad_enabled()
        pending: Any = None
        for layer in self.layers:
            x, pending = (
                checkpoint(layer, x, pending, rope, use_reentrant=False) if recompute else layer(x, pending, rope)
            )
        return self.norm(x, pending)[1]

    def checked_labels(self, labels: Tensor | None, batch: int) -> Tensor:
        """`labels` as int64 (B, attributes) on the model's device, or a ValueError."""
        nulls, device = self.config.null_labels, self.rope_bits.device
        if labels is None:
            return torch.tensor(nulls, dtype=torch.long, device=device).expand(batch, -1)
        return label_table(labels, batch, self.config.attributes, reads_values=True).to(device, torch.long)
