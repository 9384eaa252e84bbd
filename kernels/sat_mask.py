"""SAT's variance-guided dropout over (B clips, L tokens, C channels), in segments of SEGMENT tokens.

One kernel scores the segments. A second, one for each rule, turns scores into rates, draws the mask from a seed held
on the device and applies it. The backward pass is that second kernel again, on the gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import Config, cdiv, dense_like, launch, next_power_of_2, precision_key
from colofast.kernels.tables import tuned


@triton.jit
def _sat_scores_kernel(
    x_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    segments: tl.tensor,
    stride_xb: tl.tensor,
    stride_xl: tl.tensor,
    C: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One segment's squared deviations: summed over channels, or, given `peaks_ptr`, kept apart with their largest.

    Only ratios of scores are used, so they are not divided into variances.
    """
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.arange(0, BLOCK_L)[:, None]
    x_ptr += row // segments * stride_xb + row % segments * SEGMENT * stride_xl
    summary = tl.zeros((BLOCK_C,), tl.float32)
    for start in range(0, C, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        mask = (tokens < SEGMENT) & (channels < C)[None, :]
        x = tl.load(x_ptr + tokens.to(tl.int64) * stride_xl + channels[None, :], mask=mask, other=0.0).to(tl.float32)
        # Measured from the first token, a constant channel scores exactly zero; a rounded mean would leave noise.
        x = tl.where(mask, x - tl.sum(tl.where(tokens == 0, x, 0.0), 0)[None, :], 0.0)
        x = tl.where(mask, x - tl.sum(x, 0)[None, :] / SEGMENT, 0.0)
        scores = tl.sum(x * x, 0)
        scores = tl.where(scores < float("inf"), scores, float("inf"))  # a maximum would lose a NaN
        if peaks_ptr is None:
            summary += scores
        else:
            tl.store(scores_ptr + row * C + channels, scores, mask=channels < C)
            summary = tl.maximum(summary, scores)
    if peaks_ptr is None:
        tl.store(scores_ptr + row, tl.sum(summary))
    else:
        tl.store(peaks_ptr + row, tl.max(summary))


@triton.jit
def _largest(ptr: tl.tensor, count: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.load(ptr + index.to(tl.int64) * stride, mask=index < count, other=0.0))
    return tl.max(largest)


@triton.jit
def _rate(score: tl.tensor, largest: tl.tensor, p_max: tl.tensor) -> tl.tensor:
    usable = (largest > 0) & (largest < float("inf"))
    return tl.where(usable, p_max * (largest - score) / tl.where(usable, largest, 1.0), 0.0).to(tl.float32)


@triton.jit
def _uniform(bits: tl.tensor) -> tl.tensor:
    """In (0, 1], so that a rate of 0 never drops and a rate of 1 always does."""
    return ((bits.to(tl.uint32, bitcast=True) >> 8) + 1).to(tl.float32) * (1.0 / (1 << 24))


@triton.jit
def _sat_paper_kernel(
    x_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    L: tl.tensor,
    segments: tl.tensor,
    p_max: tl.tensor,
    stride_xb: tl.tensor,
    stride_xl: tl.tensor,
    C: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Masks one segment of one clip, a whole token at a time. Without `x_ptr`, writes its (B, L, 1) rates instead."""
    program = tl.program_id(0).to(tl.int64)
    clip, segment = program // tl.cdiv(L, SEGMENT), program % tl.cdiv(L, SEGMENT)
    tokens = (segment * SEGMENT + tl.arange(0, BLOCK_L))[:, None]
    live = (tl.arange(0, BLOCK_L) < SEGMENT)[:, None] & (tokens < L)
    scores_ptr += clip * segments
    whole = segment < segments
    rate = _rate(tl.load(scores_ptr + segment, mask=whole, other=0.0), _largest(scores_ptr, segments, 1, 512), p_max)
    rate = tl.where(whole, rate, 0.0)
    if x_ptr is None:
        tl.store(out_ptr + clip * L + tokens, rate, mask=live)
    else:
        keep = _uniform(tl.randint(tl.load(seed_ptr), clip * L + tokens)) > rate
        for start in range(0, C, BLOCK_C):
            channels = start + tl.arange(0, BLOCK_C)[None, :]
            mask = live & (channels < C)
            x = tl.load(x_ptr + clip * stride_xb + tokens * stride_xl + channels, mask=mask & keep, other=0.0)
            tl.store(out_ptr + (clip * L + tokens) * C + channels, x, mask=mask)


@triton.jit
def _sat_released_kernel(
    x_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    B: tl.tensor,
    L: tl.tensor,
    segments: tl.tensor,
    clips: tl.tensor,
    p_max: tl.tensor,
    stride_xb: tl.tensor,
    stride_xl: tl.tensor,
    C: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Masks some channels of one segment in `clips` clips, which share the draws. Without `x_ptr`, writes rates."""
    program = tl.program_id(0).to(tl.int64)
    c_blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    start = (program % c_blocks * BLOCK_C).to(tl.int32)
    segment = program // c_blocks % tl.cdiv(L, SEGMENT)
    first_clip = program // c_blocks // tl.cdiv(L, SEGMENT) * clips
    tokens = (segment * SEGMENT + tl.arange(0, BLOCK_L))[:, None]
    channels = start + tl.arange(0, BLOCK_C)[None, :]
    mask = (tl.arange(0, BLOCK_L) < SEGMENT)[:, None] & (tokens < L) & (channels < C)
    whole = segment < segments
    scored = channels < tl.where(whole, C, 0)
    largest = _largest(peaks_ptr + segment, tl.where(whole, B, 0), segments, 64)  # zero after the last whole segment
    if x_ptr is not None:
        # Philox costs more than the rest of the kernel, so all four of its outputs are used, on adjacent channels.
        counters = tokens * ((C + 3) // 4) + start // 4 + tl.arange(0, BLOCK_C // 4)[None, :]
        bits0, bits1, bits2, bits3 = tl.randint4x(tl.load(seed_ptr), counters)
        draws = _uniform(tl.interleave(tl.interleave(bits0, bits2), tl.interleave(bits1, bits3)))
    for index in tl.range(tl.minimum(clips, B - first_clip).to(tl.int32), num_stages=STAGES):
        clip = first_clip + index
        scores = tl.load(scores_ptr + (clip * segments + segment) * C + channels, mask=scored, other=0.0)
        out = _rate(scores, largest, p_max)
        if x_ptr is not None:
            x = tl.load(x_ptr + clip * stride_xb + tokens * stride_xl + channels, mask=mask)
            out = tl.where(draws > out, x, tl.zeros_like(x))
        tl.store(out_ptr + (clip * L + tokens) * C + channels, out, mask=mask)


def _meta(name: str, x: Tensor, segment: int, **extra: int) -> Config:
    """A tile is one segment by as many channels as `tile` elements allow."""
    config = tuned(f"sat_{name}", precision_key(x.dtype), {"tile": 2048, "num_warps": 2, **extra}, x.device)
    block_l = next_power_of_2(segment)
    block_c = max(min(config.pop("tile") // block_l, next_power_of_2(x.shape[2])), 8)
    return {"C": x.shape[2], "SEGMENT": segment, "BLOCK_L": block_l, "BLOCK_C": block_c, **config}


def sat_scores(x: Tensor, segment: int, released: bool) -> list[Tensor]:
    """[(B, segments) scores], or by the released rule [(B, segments, C) scores, their (B, segments) maxima]."""
    clips, length, channels = x.shape
    segments = length // segment
    summary = x.new_empty((clips, segments), dtype=torch.float32)
    scores, peaks = (summary.new_empty((clips, segments, channels)), summary) if released else (summary, None)
    launch(
        _sat_scores_kernel,
        (clips * segments,),
        x.device,
        x_ptr=x,
        scores_ptr=scores,
        peaks_ptr=peaks,
        segments=segments,
        stride_xb=x.stride(0),
        stride_xl=x.stride(1),
        **_meta("scores", x, segment, num_warps=1),
    )
    return [scores] if peaks is None else [scores, peaks]


def sat_apply(x: Tensor, scores: list[Tensor], seed: Tensor | None, segment: int, p_max: float) -> Tensor:
    """`x` under the mask that `scores` and `seed` stand for; without a seed, that mask's rates."""
    clips, length, channels = x.shape
    released, segments, tiles = len(scores) == 2, length // segment, cdiv(length, segment)
    if seed is None:
        source, out = None, x.new_empty((clips, length, channels if released else 1), dtype=torch.float32)
    else:
        source, out = x, dense_like(x)
    if released:
        meta = _meta("released", x, segment, num_warps=4, clips=8, STAGES=3)
        sharing = meta.pop("clips")
        grid = (cdiv(clips, sharing) * tiles * cdiv(channels, meta["BLOCK_C"]),)
        launch(
            _sat_released_kernel,
            grid,
            x.device,
            x_ptr=source,
            scores_ptr=scores[0],
            peaks_ptr=scores[1],
            seed_ptr=seed,
            out_ptr=out,
            B=clips,
            L=length,
            segments=segments,
            clips=sharing,
            p_max=p_max,
            stride_xb=x.stride(0),
            stride_xl=x.stride(1),
            **meta,
        )
    else:
        launch(
            _sat_paper_kernel,
            (clips * tiles,),
            x.device,
            x_ptr=source,
            scores_ptr=scores[0],
            seed_ptr=seed,
            out_ptr=out,
            L=length,
            segments=segments,
            p_max=p_max,
            stride_xb=x.stride(0),
            stride_xl=x.stride(1),
            **_meta("paper", x, segment),
        )
    return out
