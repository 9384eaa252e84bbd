"""TimeStream and value-plus-embedding attention: one formula along different axes.

Inside this file every tensor is (batch, sequence, position, head, dim). Attention within a frame has one position.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.ops import attention_libraries, attention_triton
from colofast.ops.backend import broadcasts_to, check_alike, choose, compute_dtype, current_backend

MAX_LIBRARY_BATCH = 65535  # library kernels put the batch on a grid axis of this size
SHORT_ON_CPU = 64  # up to this length, SDPA trained 1.5 to 9 times faster in fp32 than in bf16 on a Zen 5
Library = attention_libraries.Attention


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cpu and q.dtype == torch.bfloat16 and q.shape[1] <= SHORT_ON_CPU:
        with torch.autocast("cpu", enabled=False):
            return _sdpa(q.float(), k.float(), v.float()).to(q.dtype)
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def _through(library: Library, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Run an attention that takes (sequences, length, heads, dim)."""
    if q.numel() == 0:
        return q + k + v  # empty, and joined to the graph
    batch, _, positions = q.shape[:3]
    if q.is_cpu and 1 < batch <= positions:  # one clip's sequences are a view, where those of several need copies
        clips = zip(*(x.transpose(1, 2) for x in (q, k, v)), strict=True)
        return torch.stack([library(*clip).transpose(0, 1) for clip in clips])
    sequences = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    if batch * positions <= MAX_LIBRARY_BATCH:
        out = library(*sequences)
    else:
        out = torch.cat([library(*part) for part in zip(*(x.split(MAX_LIBRARY_BATCH) for x in sequences), strict=True)])
    return out.unflatten(0, (batch, positions)).transpose(1, 2)


def attention_ref(
    q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None, lam: Tensor | None, library: Library = _sdpa
) -> Tensor:
    """softmax(q kᵀ / sqrt(dim)) (v + lam * embed) along the sequence axis."""
    if embed is not None and lam is not None:
        v = torch.addcmul(v, lam.to(v.dtype), embed)
    return _through(library, q, k, v)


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
    q, k, v = attention_triton.unpack(qkv)
    obstacles = {"triton": attention_triton.obstacle(q)}
    forced = current_backend()
    if forced in attention_libraries.LIBRARIES:
        obstacles[forced] = attention_libraries.obstacle(forced, q)
    chosen = choose(op, obstacles, "triton" if q.is_cuda else "torch")
    if chosen == "torch":
        return attention_ref(q, k, v, embed, lam)
    if chosen != "triton":
        return attention_ref(q, k, v, embed, lam, attention_libraries.LIBRARIES[chosen])
    if forced == "triton" or _prefers_fused(q):
        return attention_triton.attend(qkv, embed, lam)
    return _through(_sdpa, q, k, v if embed is None else attention_triton.add_embedding(v, embed, lam))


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
