"""TimeStream and value-plus-embedding attention: one formula along different axes.

Inside this file every tensor is (batch, sequence, position, head, dim). Attention within a frame has one position.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from colofast.ops import attention_kernels, attention_libraries, native
from colofast.ops.attention_reference import MAX_LIBRARY_BATCH, attention_ref, embedded, sdpa, through
from colofast.ops.backend import broadcasts_to, cast, check_alike, compute_dtype, current_backend, exceeds
from colofast.ops.dispatch import Way, Ways, op

FRAMES, TOKENS = "timestream_attention", "value_embed_attention"
AXES = {FRAMES: ("batch", "frames", "patches"), TOKENS: ("batch", "tokens")}
MIN_PRODUCTS_TO_TRAIN = 2**23  # across tokens; across frames the reference pays for copies at any size

Inputs = tuple[list[Tensor], Tensor | None, Tensor | None]  # q, k and v, or one tensor that packs them; embed; lam


def _prefers_fused(q: Tensor) -> bool:
    """Short sequences are bound by memory, where fusing wins, and several positions would cost SDPA copies.

    Long ones are bound by arithmetic, which cuDNN does at least as well. See the `colofast-triton` benchmark rows.
    """
    length = q.shape[1]
    if q.dtype == torch.float32:
        return not exceeds(length, 32)
    return not exceeds(length, 256) or q.shape[2] > 1


def _in_compute_dtype(qkv: list[Tensor], embed: Tensor | None, lam: Tensor | None) -> Inputs:
    """With `lam` as (heads, dim) whenever there is an embedding."""
    qkv = [cast(x, compute_dtype(x)) for x in qkv]
    if embed is None:
        return qkv, None, None
    q = qkv[0]
    lam = q.new_ones(()) if lam is None else lam if lam.dtype == torch.float32 else cast(lam, q.dtype)
    return qkv, cast(embed, compute_dtype(embed)), lam if lam.shape == q.shape[-2:] else lam.expand(q.shape[-2:])


def _checked(name: str, qkv: list[Tensor], embed: Tensor | None, lam: Tensor | None) -> Tensor:
    """Raise unless these suit the op. Returns q as a back end would get it."""
    packed = len(qkv) == 1
    layout = (*AXES[name], "3", "heads", "dim") if packed else (*AXES[name], "heads", "dim")
    if qkv[0].ndim != len(layout) or (packed and qkv[0].shape[-3] != 3) or not qkv[0].is_floating_point():
        raise ValueError(
            f"{name} takes floating-point tensors shaped ({', '.join(layout)}), "
            f"and got {qkv[0].dtype} {tuple(qkv[0].shape)}"
        )
    q, k, v = attention_kernels.unpack(qkv)
    for attribute in "shape", "device":
        check_alike(attribute, q=q, k=k, v=v, embed=embed)
    if any(x is not None and compute_dtype(x) != compute_dtype(q) for x in (k, v, embed)):
        check_alike("dtype", q=q, k=k, v=v, embed=embed)
    if lam is not None:
        if embed is None:
            raise ValueError("lam weights embed, so give embed too")
        if not isinstance(lam, Tensor) or not broadcasts_to(lam.shape, q.shape[-2:]):
            found = tuple(lam.shape) if isinstance(lam, Tensor) else type(lam).__name__
            raise ValueError(
                f"lam must be a tensor that broadcasts to (heads, dim) = {tuple(q.shape[-2:])}, not {found}"
            )
        check_alike("device", q=q, lam=lam)
    q = q if q.dtype == compute_dtype(q) else q.new_empty((), dtype=compute_dtype(q)).expand(q.shape)
    return q if name == FRAMES else q.unsqueeze(2)


def _attend(backend: str, is_fused: bool, qkv: list[Tensor], embed: Tensor | None, lam: Tensor | None) -> Tensor:
    if is_fused:
        return attention_kernels.attend(qkv, embed, lam, backend)
    q, k, v = attention_kernels.unpack(qkv)
    if backend == "triton":
        return through(sdpa, q, k, v if embed is None else attention_kernels.add_embedding(v, embed, lam))
    return attention_ref(q, k, v, embed, lam, attention_libraries.LIBRARIES.get(backend, sdpa))


def _at_one_position(
    attend: Callable[..., Tensor], qkv: list[Tensor], embed: Tensor | None, lam: Tensor | None
) -> Tensor:
    return attend([x.unsqueeze(2) for x in qkv], None if embed is None else embed.unsqueeze(2), lam).squeeze(2)


def _tokens_through_sdpa(qkv: list[Tensor], embed: Tensor | None, lam: Tensor | None) -> Tensor:
    q, k, v = attention_kernels.unpack(qkv)
    return sdpa(q, k, embedded(v, embed, lam))


def _work(backend: str, is_fused: bool, name: str, packed: bool, first: Tensor) -> Callable[..., Tensor]:
    attend: Callable[..., Tensor] = partial(_attend, backend, is_fused)
    if name == TOKENS:
        fits = first.is_cpu or not exceeds(first.shape[0], MAX_LIBRARY_BATCH)
        is_one_call = backend == "torch" and first.numel() > 0 and fits
        attend = _tokens_through_sdpa if is_one_call else partial(_at_one_position, attend)
    return lambda q, k, v, embed, lam, _: attend(*_in_compute_dtype([q] if packed else [q, k, v], embed, lam))


def _ways(name: str, q: Tensor, k: Any, v: Any, embed: Tensor | None, lam: Tensor | None, packed: bool) -> Ways:
    tensors, forced = (q, k, v, embed, lam), current_backend()
    q = _checked(name, [q] if packed else [q, k, v], embed, lam)
    work = partial(_work, name=name, packed=packed, first=q)
    obstacle = attention_kernels.triton_attention_obstacle(q)
    backends = {"triton": Way(work("triton", True), obstacle, q.is_cuda and _prefers_fused(q), work("triton", False))}
    if q.numel():
        least = MIN_PRODUCTS_TO_TRAIN if name == TOKENS else 0
        wins = q.is_cpu and native.is_worthwhile(q.numel() * q.shape[1], least, *tensors)
        backends["native"] = Way(work("native", True), wins=wins)
    if forced in attention_libraries.LIBRARIES:
        backends[forced] = Way(work(forced, False), attention_libraries.obstacle(forced, q))
    return Ways(work("torch", False), backends, q.shape[1])


_across_frames, _across_tokens = (
    op(name, "nl+HD nl+HD nl+HD nl+HD HD")(partial(_ways, name)) for name in (FRAMES, TOKENS)
)


def timestream_attention(
    q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None = None, lam: Tensor | None = None
) -> Tensor:
    """softmax(q kᵀ / sqrt(dim)) (v + lam * embed) across frames, at each patch position.

    Args:
        q: (batch, frames, patches, heads, dim), with any strides. So is the result.
        k: Like `q`.
        v: Like `q`.
        embed: Like `v`.
        lam: Broadcasts to (heads, dim). It is 1 when only `embed` is given.

    Example:
        >>> q, k, v, embed = torch.randn(4, 1, 16, 64, 4, 32)
        >>> out = ops.timestream_attention(q, k, v, embed, torch.tensor(0.5))
    """
    return _across_frames(q, k, v, embed, lam, False)


def timestream_attention_packed(qkv: Tensor, embed: Tensor | None = None, lam: Tensor | None = None) -> Tensor:
    """`timestream_attention` of (batch, frames, patches, 3, heads, dim), whose gradient is written packed."""
    return _across_frames(qkv, None, None, embed, lam, True)


def value_embed_attention(
    q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None = None, lam: Tensor | None = None
) -> Tensor:
    """softmax(q kᵀ / sqrt(dim)) (v + lam * embed) across tokens.

    Args:
        q: (batch, tokens, heads, dim), with any strides. So is the result.
        k: Like `q`.
        v: Like `q`.
        embed: Like `v`.
        lam: Broadcasts to (heads, dim). It is 1 when only `embed` is given.

    Example:
        >>> q, k, v, embed = torch.randn(4, 1, 64, 4, 32)
        >>> out = ops.value_embed_attention(q, k, v, embed, torch.tensor(0.5))
    """
    return _across_tokens(q, k, v, embed, lam, False)


def value_embed_attention_packed(qkv: Tensor, embed: Tensor | None = None, lam: Tensor | None = None) -> Tensor:
    """`value_embed_attention` of (batch, tokens, 3, heads, dim), whose gradient is written packed."""
    return _across_tokens(qkv, None, None, embed, lam, True)
