"""Attention along the second axis of (batch, sequence, position, head, dim), through SDPA or another library."""

import torch
from torch import Tensor

from colofast.ops.attention_libraries import Attention
from colofast.ops.backend import add_product, cast, exceeds, is_exporting
from colofast.ops.sdpa import differentiable_sdpa

MAX_LIBRARY_BATCH = 65535  # library kernels put the batch on a grid axis of this size
SHORT_ON_CPU = 64  # up to this length, SDPA trained 1.5 to 9 times faster in fp32 than in bf16 on a Zen 5


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cpu and q.dtype == torch.bfloat16 and not exceeds(q.shape[1], SHORT_ON_CPU):
        with torch.autocast("cpu", enabled=False):
            return sdpa(q.float(), k.float(), v.float()).to(q.dtype)
    return differentiable_sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def through(library: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Run an attention that takes (sequences, length, heads, dim)."""
    if q.numel() == 0:
        return q + k + v  # empty, and joined to the graph
    batch, _, positions = q.shape[:3]
    # One clip's sequences are a view, where those of several need copies. But an export would fix a loop's length.
    if q.is_cpu and not is_exporting() and 1 < batch <= positions:
        clips = zip(*(x.transpose(1, 2) for x in (q, k, v)), strict=True)
        return torch.stack([library(*clip).transpose(0, 1) for clip in clips])
    sequences = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    if not exceeds(batch * positions, MAX_LIBRARY_BATCH):
        out = library(*sequences)
    else:
        out = torch.cat([library(*part) for part in zip(*(x.split(MAX_LIBRARY_BATCH) for x in sequences), strict=True)])
    return out.unflatten(0, (batch, positions)).transpose(1, 2)


def embedded(v: Tensor, embed: Tensor | None, lam: Tensor | None) -> Tensor:
    return v if embed is None or lam is None else add_product(v, cast(lam, v.dtype), embed)


def attention_ref(
    q: Tensor, k: Tensor, v: Tensor, embed: Tensor | None, lam: Tensor | None, library: Attention = sdpa
) -> Tensor:
    """softmax(q kᵀ / sqrt(dim)) (v + lam * embed) along the sequence axis."""
    return through(library, q, k, embedded(v, embed, lam))
