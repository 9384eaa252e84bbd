"""TimeStream and value-plus-embedding attention: one formula along different axes.

Inside this file every tensor is (batch, sequence, position, head, dim). Attention within a frame has one position.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from colofast.ops import attention_kernels, attention_libraries, native
from colofast.ops.attention_reference import attention_ref, sdpa, through
from colofast.ops.backend import broadcasts_to, check_alike, choose, compute_dtype, current_backend


def _prefers_fused(q: Tensor) -> bool:
    """Short sequences are bound by memory, where fusing wins, and several positions would cost SDPA copies.

    Long ones are bound by arithmetic, which cuDNN does at least as well. See the `colofast-triton` benchmark rows.
    """
    length = q.shape[1]
    if q.dtype == torch.float32:
        return length <= 32
    return length <= 256 or q.shape[2] > 1


def _checked(
    op: str, axes: tuple[str, ...], qkv: Sequence[Tensor], embed: Tensor | None, lam: Tensor | None
) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
    """The inputs in autocast's dtype, with `lam` as (heads, dim) whenever there is an embedding."""
    packed = len(qkv) == 1
    layout = (*axes, "3", "heads", "dim") if packed else (*axes, "heads", "dim")
    if qkv[0].ndim != len(layout) or (packed and qkv[0].shape[-3] != 3) or not qkv[0].is_floating_point():
        raise ValueError(
            f"{op} takes floating-point tensors shaped ({', '.join(layout)}), "
            f"and got {qkv[0].dtype} {tuple(qkv[0].shape)}"
        )
    qkv = [x.to(compute_dtype(x)) for x in qkv]
    embed = None if embed is None else embed.to(compute_dtype(embed))
    q, k, v = qkv[0].unbind(-3) if packed else qkv
    for attribute in "shape", "dtype", "device":
        check_alike(attribute, q=q, k=k, v=v, embed=embed)
    if embed is None:
        if lam is not None:
            raise ValueError("lam weights embed, so give embed too")
        return qkv, None, None
    if lam is None:
        lam = q.new_ones(())
    if not isinstance(lam, Tensor) or not broadcasts_to(lam.shape, q.shape[-2:]):
        found = tuple(lam.shape) if isinstance(lam, Tensor) else type(lam).__name__
        raise ValueError(f"lam must be a tensor that broadcasts to (heads, dim) = {tuple(q.shape[-2:])}, not {found}")
    check_alike("device", q=q, lam=lam)
    lam = lam if lam.dtype == torch.float32 else lam.to(q.dtype)
    return qkv, embed, lam.expand(q.shape[-2:])


def _attend(op: str, qkv: list[Tensor], embed: Tensor | None, lam: Tensor | None) -> Tensor:
    q, k, v = attention_kernels.unpack(qkv)
    obstacles = {"triton": attention_kernels.triton_attention_obstacle(q), "native": native.obstacle(*qkv, embed, lam)}
    forced = current_backend()
    if forced in attention_libraries.LIBRARIES:
        obstacles[forced] = attention_libraries.obstacle(forced, q)
    chosen = choose(op, obstacles, "triton" if q.is_cuda else "native")
    if chosen == "torch" or (chosen == "native" and q.numel() == 0):
        return attention_ref(q, k, v, embed, lam)
    if chosen == "native":
        return attention_kernels.attend(qkv, embed, lam, chosen)
    if chosen != "triton":
        return attention_ref(q, k, v, embed, lam, attention_libraries.LIBRARIES[chosen])
    if forced == "triton" or _prefers_fused(q):
        return attention_kernels.attend(qkv, embed, lam, chosen)
    return through(sdpa, q, k, v if embed is None else attention_kernels.add_embedding(v, embed, lam))


def _across_frames(qkv: Sequence[Tensor], embed: Tensor | None, lam: Tensor | None) -> Tensor:
    op = "timestream_attention"
    return _attend(op, *_checked(op, ("batch", "frames", "patches"), qkv, embed, lam))


def _across_tokens(qkv: Sequence[Tensor], embed: Tensor | None, lam: Tensor | None) -> Tensor:
    op = "value_embed_attention"
    qkv, embed, lam = _checked(op, ("batch", "tokens"), qkv, embed, lam)
    return _attend(op, [x.unsqueeze(2) for x in qkv], None if embed is None else embed.unsqueeze(2), lam).squeeze(2)


def timestream_attention(
    q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None = None, lam: Tensor | None = None
) -> Tensor:
    """softmax(q kᵀ / sqrt(dim)) (v + lam * embed) across frames, at each patch position.

    q, k, v, embed and the result are (batch, frames, patches, heads, dim). `lam` broadcasts to (heads, dim), and is 1
    when only `embed` is given.
    """
    return _across_frames((q, k, v), embed, lam)


def timestream_attention_packed(qkv: Tensor, embed: Tensor | None = None, lam: Tensor | None = None) -> Tensor:
    """`timestream_attention` of (batch, frames, patches, 3, heads, dim), whose gradient is written packed."""
    return _across_frames((qkv,), embed, lam)


def value_embed_attention(
    q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None = None, lam: Tensor | None = None
) -> Tensor:
    """softmax(q kᵀ / sqrt(dim)) (v + lam * embed) across tokens.

    q, k, v, embed and the result are (batch, tokens, heads, dim). `lam` broadcasts to (heads, dim), and is 1 when only
    `embed` is given.
    """
    return _across_tokens((q, k, v), embed, lam)


def value_embed_attention_packed(qkv: Tensor, embed: Tensor | None = None, lam: Tensor | None = None) -> Tensor:
    """`value_embed_attention` of (batch, tokens, 3, heads, dim), whose gradient is written packed."""
    return _across_tokens((qkv,), embed, lam)
