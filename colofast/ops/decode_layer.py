"""A Llama layer on one new position, with a static KV cache. These serve a decoder's inner loop, without gradients.

`x` is (rows, width). A layer's `cache` is (2, rows, heads, capacity, dim), keys then values, and needs no initial
values. `rope` is fp32 (capacity or more, dim / 2, 2). `position` is an int, or for a CUDA graph a scalar int64 tensor.
The caller has checked the shapes, once for all steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops.backend import HAS_TRITON, current_backend
from colofast.ops.dispatch import Ways, beyond, on_triton, op
from colofast.ops.kernel_op import kernel_op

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


def _may_fuse(x: Tensor) -> bool:
    """Spares a CPU the dispatch, in every layer of every step."""
    return x.is_cuda or current_backend() == "triton"


def _obstacle(x: Tensor, *others: Tensor, head_dim: int = 0) -> str | None:
    if not all(t.is_contiguous() and t.dtype == x.dtype for t in (x, *others)):
        return f"it needs the activations, weights and cache all contiguous and in {x.dtype}"
    return beyond(WIDEST_HEAD, head_dim, "head dims")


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


@kernel_op("cached_attention", mutates=["cache"])
def _cached_attention(qkv: Tensor, rope: Tensor, cache: Tensor, position: Tensor) -> Tensor:
    return decode_attention(cache_qkv(qkv, rope, cache, position), cache, position)[0].view(len(qkv), qkv.shape[1] // 3)


@_cached_attention.register_fake
def _(qkv: Tensor, rope: Tensor, cache: Tensor, position: Tensor) -> Tensor:
    return qkv.new_empty((qkv.shape[0], qkv.shape[1] // 3))


def _in_the_middle(
    work: Any, x: Tensor, rope: Tensor, cache: Tensor, position: Position, *rest: Any
) -> tuple[Tensor, ...]:
    """What a step gives, and the keys and values that it writes."""
    middle = cache.shape[3] // 2
    y = work(x, rope, cache, position.new_full((), middle) if isinstance(position, Tensor) else middle, *rest)
    return y, cache[:, :, :, middle]


@op("cached_attention", "RW lPT KRHlD *", trial=_in_the_middle)
def _attention(qkv: Tensor, rope: Tensor, cache: Tensor, position: Position) -> Ways:
    def fused(qkv: Tensor, rope: Tensor, cache: Tensor, position: Position) -> Tensor:
        return _cached_attention(qkv, rope, cache, _on_device(position, qkv))

    return on_triton(cached_attention_ref, fused, _obstacle(qkv, cache, head_dim=cache.shape[4]))


def cached_attention(qkv: Tensor, rope: Tensor, cache: Tensor, position: Position) -> Tensor:
    """Turns Q and K of a packed (rows, 3 width), writes K and V to the cache, and attends over all up to `position`."""
    return (_attention if _may_fuse(qkv) else cached_attention_ref)(qkv, rope, cache, position)


def decode_layer_ref_(x: Tensor, w: LayerWeights, rope: Tensor, cache: Tensor, position: Position, eps: float) -> None:
    """Also the route for many rows on a GPU: cuBLAS, with the residual adds in its products, around our attention."""
    qkv = F.linear(F.rms_norm(x, x.shape[1:], w.attention_norm, eps), w.wqkv)
    x.addmm_(cached_attention(qkv, rope, cache, position), w.wo.T)
    normed = F.rms_norm(x, x.shape[1:], w.ffn_norm, eps)
    x.addmm_(F.silu(F.linear(normed, w.w1), inplace=True).mul_(F.linear(normed, w.w3)), w.w2.T)


@kernel_op("decode_layer_", mutates=["x", "cache"])
def _fused_layer_(
    x: Tensor,
    weights: Sequence[Tensor],
    rope: Tensor,
    cache: Tensor,
    position: Tensor,
    eps: float,
    route: int,
    overlap: bool,
) -> None:
    layer_fwd(Plan(Route(route), overlap), x, weights, rope, cache, position, eps)


def _plain_layer(x: Tensor, rope: Tensor, cache: Tensor, position: Position, eps: float, _: bool, *w: Tensor) -> Tensor:
    decode_layer_ref_(x, LayerWeights(*w), rope, cache, position, eps)
    return x


def _fused_layer(
    x: Tensor, rope: Tensor, cache: Tensor, position: Position, eps: float, settled: bool, *w: Tensor
) -> Tensor:
    if (plan := choose_plan(x, max(w[-1].shape), settled)).route == Route.CUBLAS:
        return _plain_layer(x, rope, cache, position, eps, settled, *w)
    _fused_layer_(x, list(w), rope, cache, _on_device(position, x), eps, int(plan.route), plan.overlap)
    return x


@op("decode_layer_", "RW lPT KRHlD * _ _ OI", trial=_in_the_middle)
def _layer(x: Tensor, rope: Tensor, cache: Tensor, position: Position, eps: float, settled: bool, *w: Tensor) -> Ways:
    return on_triton(_plain_layer, _fused_layer, _obstacle(x, cache, *w, head_dim=cache.shape[4]))


def decode_layer_(
    x: Tensor, weights: LayerWeights, rope: Tensor, cache: Tensor, position: Position, eps: float, settled: bool = False
) -> None:
    """Adds the layer's two branches to `x`, in five kernels.

    `settled` promises that an ordinary kernel has run since the weights were last written. A kernel may then load its
    weights before the previous one has finished.
    """
    (_layer if _may_fuse(x) else _plain_layer)(x, rope, cache, position, eps, settled, *weights)


def decode_logits_ref(x: Tensor, norm: Tensor, weight: Tensor, eps: float, settled: bool = False) -> Tensor:
    return F.linear(F.rms_norm(x, x.shape[1:], norm, eps), weight).to(torch.promote_types(x.dtype, torch.float32))


@kernel_op("decode_logits")
def _fused_logits(x: Tensor, norm: Tensor, weight: Tensor, eps: float, route: int, overlap: bool) -> Tensor:
    return logits_fwd(Plan(Route(route), overlap), x, norm, weight, eps)


@_fused_logits.register_fake
def _(x: Tensor, norm: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)


def _logits_by_route(x: Tensor, norm: Tensor, weight: Tensor, eps: float, settled: bool) -> Tensor:
    if (plan := choose_plan(x, x.shape[1], settled)).route == Route.CUBLAS:
        return decode_logits_ref(x, norm, weight, eps)
    return _fused_logits(x, norm, weight, eps, int(plan.route), plan.overlap)


@op("decode_logits", "RW W VW")
def _logits(x: Tensor, norm: Tensor, weight: Tensor, eps: float, settled: bool) -> Ways:
    return on_triton(decode_logits_ref, _logits_by_route, _obstacle(x, norm, weight))


def decode_logits(x: Tensor, norm: Tensor, weight: Tensor, eps: float, settled: bool = False) -> Tensor:
    """The last RMSNorm and the output matrix, in fp32."""
    return (_logits if _may_fuse(x) else decode_logits_ref)(x, norm, weight, eps, settled)
