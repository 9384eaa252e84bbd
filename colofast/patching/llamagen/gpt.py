"""The GPT's norms, attention, feed-forward layers and blocks, each judged and swapped on its own.

The model keeps its own loop, token dropout, KV cache and loss. Every dropout is called as a module, so a seed draws
the same masks with and without the patch.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast import ops
from colofast.nn.guards import is_observed, is_plain, is_stock, run_linear
from colofast.ops.backend import compute_dtype, current_backend
from colofast.patching.recognise import Miniature, Stub, decide, has
from colofast.patching.swap import Decision, Leave, Patched

_NORM = ("weight", "eps", "_norm")
_ATTENTION = ("wqkv", "wo", "dim", "n_head", "n_kv_head", "head_dim", "kv_cache", "attn_dropout_p", "resid_dropout")
_FEED_FORWARD = ("w1", "w3", "w2", "ffn_dropout")
_BLOCK = ("attention_norm", "attention", "ffn_norm", "feed_forward", "drop_path")
_MODEL = ("cls_embedding", "tok_embeddings", "freqs_cis", "layers", "norm")


class FusedNorm(Patched):
    weight: Tensor
    eps: float

    def serves(self, x: Tensor) -> bool:
        return self.weight.dtype is x.dtype and is_stock(self, "_norm")

    def forward(self, x: Tensor) -> Tensor:
        if _has_kernels(x) and self.serves(x) and compute_dtype(x) is x.dtype:  # the op's result has autocast's dtype
            return ops.rms_norm(x, self.weight, eps=self.eps)[1]
        return super().forward(x)


class FusedAttention(Patched):
    wqkv: nn.Module
    wo: nn.Module
    resid_dropout: nn.Module
    kv_cache: Any
    n_head: int
    n_kv_head: int
    head_dim: int
    attn_dropout_p: float

    def forward(
        self, x: Tensor, freqs_cis: Any = None, input_pos: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if self.n_kv_head != self.n_head or freqs_cis.dtype is not torch.float32 or freqs_cis.requires_grad:
            return super().forward(x, freqs_cis, input_pos, mask)
        batch, length, _ = x.shape
        qkv = run_linear(self.wqkv, x).view(batch, length, 3, self.n_head, self.head_dim)
        q, k, v = (part.transpose(1, 2) for part in ops.rope(qkv, freqs_cis.view(length, self.head_dim // 2, 2)))
        if (cache := self.kv_cache) is not None:
            k, v = cache.update(input_pos, k, v)
            if torch.is_grad_enabled():  # the next token overwrites what the backward pass would read
                k, v = k.clone(), v.clone()
        dropout = self.attn_dropout_p if self.training else 0.0
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None)
        return self.resid_dropout(run_linear(self.wo, out.transpose(1, 2).flatten(2)))


class FusedFeedForward(Patched):
    w1: Any
    w3: Any
    w2: Any
    ffn_dropout: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if _has_kernels(x) and x.shape[1:-1] != (1,):  # for one token, joining w1 and w3 costs more than it saves
            w1, w3, w2 = _bare_weight(self.w1), _bare_weight(self.w3), _bare_weight(self.w2)
            if w1 is not None and w3 is not None and w2 is not None:
                return self.ffn_dropout(ops.swiglu_mlp(x, w1, w3, w2))
        return super().forward(x)


class FusedBlock(Patched):
    attention_norm: Any
    ffn_norm: Any
    attention: nn.Module
    feed_forward: nn.Module
    drop_path: nn.Module

    def forward(self, x: Tensor, freqs_cis: Tensor, start_pos: Tensor | None, mask: Tensor | None = None) -> Tensor:
        if not (_has_kernels(x) and _may_skip(self.attention_norm, x) and _may_skip(self.ffn_norm, x)):
            return super().forward(x, freqs_cis, start_pos, mask)
        first, second, drop_path = self.attention_norm, self.ffn_norm, self.drop_path
        _, normed = ops.rms_norm(x, first.weight, eps=first.eps)
        attended = drop_path(self.attention(normed, freqs_cis, start_pos, mask))
        x, normed = ops.rms_norm(x, second.weight, attended, eps=second.eps)
        return x + drop_path(self.feed_forward(normed))


def _has_kernels(x: Tensor) -> bool:
    """RMSNorm and SwiGLU have no C++ kernel, and their references are no faster than the layers' own code."""
    return x.is_cuda or current_backend() != "auto"


def _bare_weight(layer: Any) -> Tensor | None:
    """The weight of a linear layer, if that is all there is to it."""
    if not is_plain(layer, nn.Linear) or layer.bias is not None:
        return None
    weight = layer.weight
    return weight if type(weight) in (nn.Parameter, Tensor) else None


def _may_skip(norm: nn.Module, x: Tensor) -> bool:
    """Whether a block may do the work of `norm` itself."""
    return isinstance(norm, FusedNorm) and not is_observed(norm) and norm.serves(x)


def plan(module: Any) -> Iterator[Decision]:
    if has(module, *_BLOCK):
        yield decide(module, FusedBlock, "residual and RMSNorm in one kernel, on a GPU", _BLOCK, _small_block)
        yield from map(_plan_norm, (module.attention_norm, module.ffn_norm))
        yield from (_plan_attention(module.attention), _plan_feed_forward(module.feed_forward))
    elif has(module, *_MODEL):
        yield _plan_norm(module.norm)


def _plan_norm(norm: nn.Module) -> Decision:
    if not (has(norm, *_NORM) and hasattr(type(norm), "_norm") and is_stock(norm, "_norm")):
        return Leave(norm, "it is not LlamaGen's RMSNorm")
    return decide(norm, FusedNorm, "one kernel, on a GPU", _NORM, _small_norm)


def _plan_attention(attention: Any) -> Decision:
    if not has(attention, *_ATTENTION):
        return Leave(attention, "it is not LlamaGen's attention")
    if attention.n_kv_head != attention.n_head:
        return Leave(attention, "its heads share keys and values, which the rotary kernel does not take")
    gain = "fused rotary embedding, and no copy of the KV cache for each token"
    return decide(attention, FusedAttention, gain, _ATTENTION, _small_attention, _small_cached_attention)


def _plan_feed_forward(layer: nn.Module) -> Decision:
    if not has(layer, *_FEED_FORWARD):
        return Leave(layer, "it is not LlamaGen's feed-forward layer")
    gain = "SwiGLU fused with its linears on a GPU, while they have no adapter or hook"
    return decide(layer, FusedFeedForward, gain, _FEED_FORWARD, _small_feed_forward)


# Miniatures. Every axis has its own size, so that mixing two of them up shows.


def _small_norm(norm: nn.Module) -> Miniature:
    return Miniature({"weight": nn.Parameter(torch.randn(8)), "eps": 0.1}, [torch.randn(3, 5, 8)])


def _small_attention(attention: nn.Module) -> Miniature:
    sizes = {"dim": 8, "n_head": 2, "n_kv_head": 2, "head_dim": 4, "attn_dropout_p": 0.2}
    layers = {"wqkv": nn.Linear(8, 24), "wo": nn.Linear(8, 8), "resid_dropout": nn.Tanh(), "kv_cache": None}
    table = {"freqs_cis": torch.randn(5, 2, 2)}
    return Miniature(sizes | layers, [3 * torch.randn(3, 5, 8)], [table, table | {"mask": torch.randn(5, 5)}])


def _small_cached_attention(attention: nn.Module) -> Miniature:
    small, past = _small_attention(attention), torch.randn(2, 3, 2, 7, 4)

    def update(positions: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return past[0].index_copy(2, positions, k), past[1].index_copy(2, positions, v)

    keywords = {"freqs_cis": torch.randn(5, 2, 2), "input_pos": torch.arange(1, 6), "mask": torch.randn(5, 7)}
    return Miniature(small.attributes | {"kv_cache": SimpleNamespace(update=update)}, small.args, [keywords])


def _small_feed_forward(layer: nn.Module) -> Miniature:
    w1, w3, w2 = (nn.Linear(*sizes, bias=False) for sizes in ((8, 12), (8, 12), (12, 8)))
    return Miniature({"w1": w1, "w3": w3, "w2": w2, "ffn_dropout": nn.Tanh()}, [3 * torch.randn(3, 5, 8)])


class _SmallNorm(FusedNorm):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(8)), eps

    def serves(self, x: Tensor) -> bool:
        return True


def _small_block(block: nn.Module) -> Miniature:
    layers = {
        "attention_norm": _SmallNorm(0.1),
        "ffn_norm": _SmallNorm(0.2),
        "attention": Stub(lambda x, freqs_cis, input_pos, mask: (x.cumsum(1) * freqs_cis + input_pos - mask).sin()),
        "feed_forward": nn.Linear(8, 8),
        "drop_path": nn.Tanh(),
    }
    return Miniature(layers, [torch.randn(3, 5, 8), *torch.randn(3, 8)])
