"""Cached decoding of an EndoGen's weights in plain PyTorch: eager, and compiled over a static cache."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.rivals.colodiff import graphed
from bench.rivals.compiling import compiler_arguments
from colofast.models.endogen.model import EndoGen
from colofast.tuning.calls import as_weights

Weights = tuple[Tensor, ...]


def _layer_weights(layer: Any) -> Weights:
    attention, mlp = layer.attention, layer.feed_forward
    gate_and_up = torch.cat([mlp.w1.weight, mlp.w3.weight])
    parts = layer.attention_norm.weight, attention.wqkv.weight, attention.wo.weight, layer.ffn_norm.weight
    return tuple(as_weights([*parts, gate_and_up, mlp.w2.weight]))


def rotate(x: Tensor, turn: Tensor) -> Tensor:
    (even, odd), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), turn.unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).type_as(x)


def _block(x: Tensor, weights: Weights, keys: Tensor, values: Tensor, rope: Tensor, at: Any, eps: float) -> Tensor:
    """An int position attends over the live cache; a (1,) tensor, for a CUDA graph, over all of it under a mask."""
    attention_norm, wqkv, wo, ffn_norm, gate_and_up, w2 = weights
    qkv = F.linear(F.rms_norm(x, x.shape[1:], attention_norm, eps), wqkv).view(len(x), 3, keys.shape[1], 1, -1)
    q, k = rotate(qkv[:, :2], rope[at]).unbind(1)
    if isinstance(at, int):
        keys[:, :, at], values[:, :, at] = k[:, :, 0], qkv[:, 2, :, 0]
        attended = F.scaled_dot_product_attention(q, keys[:, :, : at + 1], values[:, :, : at + 1])
    else:
        keys[:, :, at], values[:, :, at] = k, qkv[:, 2]
        live = torch.arange(keys.shape[2], device=x.device) <= at
        attended = F.scaled_dot_product_attention(q, keys, values, live.view(1, 1, 1, -1))
    x = x + F.linear(attended.flatten(1), wo)
    gate, up = F.linear(F.rms_norm(x, x.shape[1:], ffn_norm, eps), gate_and_up).chunk(2, 1)
    return x + F.linear(F.silu(gate) * up, w2)


def _block_with_own_attention(*arguments: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return _block(*arguments)


def _draw(x: Tensor, norm: Tensor, output: Tensor, eps: float, top_k: int) -> Tensor:
    logits = F.linear(F.rms_norm(x, x.shape[1:], norm, eps), output).float()
    best, tokens = logits.topk(top_k, sorted=False)
    # torch.multinomial, less its checks, which wait for the GPU.
    winner = (best.softmax(1) / torch.empty_like(best).exponential_()).argmax(1, keepdim=True)
    return tokens.gather(1, winner)[:, 0]


def _caches(model: EndoGen, clips: int) -> list[list[Tensor]]:
    shape = clips, model.config.heads, model.config.tokens, model.config.head_dim
    return [[model.output.weight.new_zeros(shape) for _ in "kv"] for _ in model.layers]


def eager_decoder(model: EndoGen, labels: Tensor, top_k: int) -> Callable[[], Tensor]:
    layers, eps = list(map(_layer_weights, model.layers)), model.config.norm_eps

    @torch.no_grad()
    def generate() -> Tensor:
        caches, x, rope, tokens = _caches(model, len(labels)), model.cls_embedding(labels), model.rope, []
        for position in range(model.config.tokens):
            for weights, (keys, values) in zip(layers, caches, strict=True):
                x = _block(x, weights, keys, values, rope, position, eps)
            tokens.append(_draw(x, model.norm.weight, model.output.weight, eps, top_k))
            x = model.tok_embeddings(tokens[-1])
        return torch.stack(tokens, 1)

    return generate


def compiled_decoder(model: EndoGen, labels: Tensor, top_k: int, own_attention: bool = False) -> Callable[[], Tensor]:
    """gpt-fast's recipe: one graph for a whole step, its state on the device, and Inductor's tuned matrix-vector code.

    With `own_attention`, Inductor writes the attention too, in place of SDPA's kernel.
    """
    layers, eps, on_gpu = list(map(_layer_weights, model.layers)), model.config.norm_eps, labels.is_cuda
    plain: Any = _block_with_own_attention if own_attention else _block
    block = torch.compile(plain, fullgraph=True, **compiler_arguments(coordinate_descent_tuning=on_gpu))
    draw = torch.compile(_draw, fullgraph=True, **compiler_arguments(coordinate_descent_tuning=on_gpu))
    caches, rope = _caches(model, len(labels)), model.rope.clone()
    position, tokens = labels.new_zeros(1), labels.new_zeros((len(labels), model.config.tokens))
    embedded = model.output.weight.new_zeros((len(labels), model.config.width))

    def advance() -> None:
        x = embedded
        for weights, cache in zip(layers, caches, strict=True):
            x = block(x, weights, *cache, rope, position, eps)
        token = draw(x, model.norm.weight, model.output.weight, eps, top_k)
        tokens.index_copy_(1, position, token[:, None])
        torch.index_select(model.tok_embeddings.weight, 0, token, out=embedded)
        position.add_(1)

    step = graphed(advance) if on_gpu else advance

    @torch.no_grad()
    def generate() -> Tensor:
        position.zero_()
        embedded.copy_(model.cls_embedding(labels))
        for _ in range(model.config.tokens):
            step()
        return tokens.clone()

    return generate
