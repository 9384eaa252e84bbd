"""A Llama layer on one new position, with a static KV cache. These serve a decoder's inner loop, without gradients.

`x` is (rows, width). A layer's `cache` is (2, rows, heads, capacity, dim), keys then values, and needs no initial
values. `rope` is fp32 (capacity or more, dim / 2, 2). `position` is an int, or for a CUDA graph a scalar int64 tensor.
The caller has checked the shapes, once for all steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, choose, current_backend, triton_obstacle

if HAS_TRITON:
    from colofast.kernels.decode_attention import decode_attention
    from colofast.kernels.decode_cache import cache_qkv
    from colofast.kernels.decode_launch import Plan, Route, choose_plan
    from colofast.kernels.decode_linear import layer_fwd, logits_fwd

Position = int | Tensor
WIDEST_HEAD = 256


class LayerWeights(NamedTuple):
    attention_norm: Tensor
    wqkv: Tensor
    wo: Tensor
    ffn_norm: Tensor
    w1: Tensor
    w3: Tensor
    w2: Tensor


def _on_triton(op: str, x: Tensor, *others: Tensor, head_dim: int = 0) -> bool:
    if not x.is_cuda and current_backend() != "triton":  # spares a CPU the checks below, in every layer of every step
        return False
    obstacle = triton_obstacle(x)
    if obstacle is None and head_dim > WIDEST_HEAD:
        obstacle = f"it takes head dims up to {WIDEST_HEAD}, not {head_dim}"
    if obstacle is None and not all(t.is_contiguous() and t.dtype == x.dtype for t in (x, *others)):
        obstacle = f"it needs the activations, weights and cache all contiguous and in {x.dtype}"
    return choose(op, {"triton": obstacle}, "triton") == "triton"


def _on_device(position: Position, x: Tensor) -> Tensor:
    return position if isinstance(position, Tensor) else x.new_full((), position, dtype=torch.long)


def cached_attention_ref(qkv: Tensor, rope: Tensor, cache: Tensor, position: Position) -> Tensor:
    _, rows, heads, capacity, dim = cache.shape
    turn = rope[position] if isinstance(position, int) else rope.index_select(0, position[None])
    # As few operators as will do: on a CPU, their overhead is most of a small model's step.
    wide = qkv.to(torch.promote_types(qkv.dtype, torch.float32), copy=True)
    torch.view_as_complex(wide.view(rows, 3 * heads, dim // 2, 2))[:, : 2 * heads].mul_(torch.view_as_complex(turn))
    parts = wide.to(qkv.dtype).view(rows, 3, heads, 1, dim).transpose(0, 1)
    if isinstance(position, int):
        cache.narrow(3, position, 1).copy_(parts[1:])
        keys, values = cache.narrow(3, 0, position + 1).unbind()
        return F.scaled_dot_product_attention(parts[0], keys, values).reshape(rows, heads * dim)
    cache.index_copy_(3, position[None], parts[1:])
    live = torch.arange(capacity, device=cache.device) <= position
    keys, values = cache.masked_fill_(~live[:, None], 0)  # a mask alone would let a NaN through
    return F.scaled_dot_product_attention(parts[0], keys, values, live[None]).reshape(rows, heads * dim)


@torch.library.custom_op("colofast::cached_attention", mutates_args=["cache"])
def _cached_attention(qkv: Tensor, rope: Tensor, cache: Tensor, position: Tensor) -> Tensor:
    return decode_attention(cache_qkv(qkv, rope, cache, position), cache, position)[0].view(len(qkv), qkv.shape[1] // 3)


@_cached_attention.register_fake
def _(qkv: Tensor, rope: Tensor, cache: Tensor, position: Tensor) -> Tensor:
    return qkv.new_empty((qkv.shape[0], qkv.shape[1] // 3))


def cached_attention(qkv: Tensor, rope: Tensor, cache: Tensor, position: Position) -> Tensor:
    """Turns Q and K of a packed (rows, 3 width), writes K and V to the cache, and attends over all up to `position`."""
    if _on_triton("cached_attention", qkv, cache, head_dim=cache.shape[4]):
        return _cached_attention(qkv, rope, cache, _on_device(position, qkv))
    return cached_attention_ref(qkv, rope, cache, position)


def decode_layer_ref_(x: Tensor, w: LayerWeights, rope: Tensor, cache: Tensor, position: Position, eps: float) -> None:
    """Also the route for many rows on a GPU: cuBLAS, with the residual adds in its products, around our attention."""
    qkv = F.linear(F.rms_norm(x, x.shape[1:], w.attention_norm, eps), w.wqkv)
    x.addmm_(cached_attention(qkv, rope, cache, position), w.wo.T)
    normed = F.rms_norm(x, x.shape[1:], w.ffn_norm, eps)
    x.addmm_(F.silu(F.linear(normed, w.w1), inplace=True).mul_(F.linear(normed, w.w3)), w.w2.T)


@torch.library.custom_op("colofast::decode_layer_", mutates_args=["x", "cache"])
def _fused_layer_(
    x: Tensor, weights: Sequence[Tensor], rope: Tensor, cache: Tensor, position: Tensor, eps: float, route: int,
    overlap: bool,
) -> None:  # fmt: skip
    layer_fwd(Plan(Route(route), overlap), x, weights, rope, cache, position, eps)


def decode_layer_(
    x: Tensor, weights: LayerWeights, rope: Tensor, cache: Tensor, position: Position, eps: float, settled: bool = False
) -> None:
    """Adds the layer's two branches to `x`, in five kernels.

    `settled` promises that an ordinary kernel has run since the weights were last written. A kernel may then load its
    weights before the previous one has finished.
    """
    on_triton = _on_triton("decode_layer_", x, cache, *weights, head_dim=cache.shape[4])
    if on_triton and (plan := choose_plan(x, max(weights.w2.shape), settled)).route != Route.CUBLAS:
        _fused_layer_(x, list(weights), rope, cache, _on_device(position, x), eps, int(plan.route), plan.overlap)
    else:
        decode_layer_ref_(x, weights, rope, cache, position, eps)


def decode_logits_ref(x: Tensor, norm: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.linear(F.rms_norm(x, x.shape[1:], norm, eps), weight).to(torch.promote_types(x.dtype, torch.float32))


@torch.library.custom_op("colofast::decode_logits", mutates_args=())
def _fused_logits(x: Tensor, norm: Tensor, weight: Tensor, eps: float, route: int, overlap: bool) -> Tensor:
    return logits_fwd(Plan(Route(route), overlap), x, norm, weight, eps)


@_fused_logits.register_fake
def _(x: Tensor, norm: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)


def decode_logits(x: Tensor, norm: Tensor, weight: Tensor, eps: float, settled: bool = False) -> Tensor:
    """The last RMSNorm and the output matrix, in fp32."""
    on_triton = _on_triton("decode_logits", x, norm, weight)
    if on_triton and (plan := choose_plan(x, x.shape[1], settled)).route != Route.CUBLAS:
        return _fused_logits(x, norm, weight, eps, int(plan.route), plan.overlap)
    return decode_logits_ref(x, norm, weight, eps)
