"""Prior distribution alignment, h + γ (z - mean(h)) / sqrt(var(h) + eps), over contiguous (N frames, S values).

Each direction takes two kernels over the same spans: the first leaves two sums for each span, and every program of
the second merges its own frame's, which are few enough to fit one tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import Config, cdiv, describe, launch, precision_key
from colofast.kernels.tables import tuned

MAX_PARTS = 128  # spans in a frame


@triton.jit
def _span(S: tl.tensor, span: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's frame, the offset of its first value, and how many values it has."""
    parts = tl.cdiv(S, span)
    frame = (tl.program_id(0) // parts).to(tl.int64)
    first = tl.program_id(0) % parts * span
    return frame, frame * S + first, tl.minimum(S - first, span)


@triton.jit
def _store_pair(ptr: tl.tensor, row: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    tl.store(ptr + 2 * row.to(tl.int64), first)
    tl.store(ptr + 2 * row.to(tl.int64) + 1, second)


@triton.jit
def _frame_parts(
    parts_ptr: tl.tensor, frame: tl.tensor, S: tl.tensor, span: tl.tensor, BLOCK_P: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The pair that each span of a frame left, and the spans' lengths. All are zero past the last span."""
    parts, part = tl.cdiv(S, span), tl.arange(0, BLOCK_P)
    live = part < parts
    ptrs = parts_ptr + 2 * (frame * parts + part)
    counts = tl.where(live, tl.minimum(S - part * span, span), 0).to(tl.float32)
    return tl.load(ptrs, live, 0.0), tl.load(ptrs + 1, live, 0.0), counts


@triton.jit
def _pda_moments_kernel(
    h_ptr: tl.tensor, parts_ptr: tl.tensor, S: tl.tensor, span: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One span's mean and sum of squared deviations, by Welford's update in each lane."""
    _, first, count = _span(S, span)
    lanes = tl.arange(0, BLOCK)
    means = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for step in range(tl.cdiv(count, BLOCK)):
        offsets = step * BLOCK + lanes
        h = tl.load(h_ptr + first + offsets, offsets < count, 0.0).to(tl.float32)
        delta = tl.where(offsets < count, h - means, 0.0)
        means += delta * (1.0 / (step + 1))
        squares += delta * (h - means)
    seen = ((count + BLOCK - 1 - lanes) // BLOCK).to(tl.float32)
    mean = tl.sum(means * seen, 0) / count
    means -= mean
    _store_pair(parts_ptr, tl.program_id(0), mean, tl.sum(squares + seen * means * means, 0))


@triton.jit
def _pda_fwd_kernel(
    h_ptr: tl.tensor,
    z_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    S: tl.tensor,
    span: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    frame, first, count = _span(S, span)
    means, squares, counts = _frame_parts(parts_ptr, frame, S, span, BLOCK_P)
    mean = tl.sum(means * counts, 0) / S
    means -= mean
    rstd = (1 / tl.sqrt(tl.sum(squares + counts * means * means, 0) / S + eps)).to(tl.float32)
    if first == frame * S:
        _store_pair(stats_ptr, frame, mean, rstd)
    scale = tl.load(gamma_ptr).to(tl.float32) * rstd
    for start in range(0, count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        h = tl.load(h_ptr + first + offsets, offsets < count).to(tl.float32)
        z = tl.load(z_ptr + first + offsets, offsets < count).to(tl.float32)
        tl.store(out_ptr + first + offsets, h + scale * (z - mean), offsets < count)


@triton.jit
def _pda_bwd_depth_kernel(
    dout_ptr: tl.tensor,
    z_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    S: tl.tensor,
    span: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """dz, and one span's sums of dout and of dout * aligned. The second is its share of dγ."""
    frame, first, count = _span(S, span)
    mean, rstd = tl.load(stats_ptr + 2 * frame), tl.load(stats_ptr + 2 * frame + 1)
    scale = tl.load(gamma_ptr).to(tl.float32) * rstd
    level = tl.zeros((BLOCK,), tl.float32)
    slope = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        dout = tl.load(dout_ptr + first + offsets, offsets < count, 0.0).to(tl.float32)
        z = tl.load(z_ptr + first + offsets, offsets < count, 0.0).to(tl.float32)
        tl.store(dz_ptr + first + offsets, dout * scale, offsets < count)
        level += dout
        slope += dout * (z - mean)
    _store_pair(parts_ptr, tl.program_id(0), tl.sum(level, 0), tl.sum(slope, 0) * rstd)


@triton.jit
def _pda_bwd_hidden_kernel(
    dout_ptr: tl.tensor,
    h_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    dh_ptr: tl.tensor,
    S: tl.tensor,
    span: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """dh: dout itself, less what reaches h through its mean and its variance."""
    frame, first, count = _span(S, span)
    mean, rstd = tl.load(stats_ptr + 2 * frame), tl.load(stats_ptr + 2 * frame + 1)
    scale = tl.load(gamma_ptr).to(tl.float32) * rstd / S
    levels, slopes, _ = _frame_parts(parts_ptr, frame, S, span, BLOCK_P)
    level, slope = tl.sum(levels, 0) * scale, tl.sum(slopes, 0) * scale * rstd
    for start in range(0, count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        dout = tl.load(dout_ptr + first + offsets, offsets < count).to(tl.float32)
        h = tl.load(h_ptr + first + offsets, offsets < count).to(tl.float32)
        tl.store(dh_ptr + first + offsets, dout - (level + slope * (h - mean)), offsets < count)


def _divide(name: str, h: Tensor) -> tuple[int, Tensor, Config]:
    """The values in a span, an fp32 table with a pair for each span, and the kernels' configuration."""
    frames, size = h.shape
    config = tuned(name, precision_key(h.dtype), {"BLOCK": 1024, "num_warps": 4, "programs_per_sm": 8}, h.device)
    programs = config.pop("programs_per_sm") * describe(h.device).multiprocessors
    parts = min(cdiv(programs, max(frames, 1)), MAX_PARTS)
    span = cdiv(size, parts * config["BLOCK"]) * config["BLOCK"]
    return span, h.new_empty((frames * cdiv(size, span), 2), dtype=torch.float32), config


def pda_fwd(h: Tensor, z: Tensor, gamma: Tensor, eps: float) -> list[Tensor]:
    """[out, each frame's (mean, rstd) in fp32]."""
    frames, size = h.shape
    span, parts, config = _divide("pda_fwd", h)
    out, stats, grid = torch.empty_like(h), h.new_empty((frames, 2), dtype=torch.float32), (parts.shape[0],)
    launch(_pda_moments_kernel, grid, h.device, h_ptr=h, parts_ptr=parts, S=size, span=span, **config)
    launch(
        _pda_fwd_kernel,
        grid,
        h.device,
        h_ptr=h,
        z_ptr=z,
        gamma_ptr=gamma,
        parts_ptr=parts,
        out_ptr=out,
        stats_ptr=stats,
        S=size,
        span=span,
        eps=eps,
        BLOCK_P=MAX_PARTS,
        **config,
    )
    return [out, stats]


def pda_bwd(dout: Tensor, h: Tensor | None, z: Tensor, gamma: Tensor, stats: Tensor) -> list[Tensor]:
    """[dz, dγ in fp32], followed by dh if `h` is given."""
    size = dout.shape[1]
    span, parts, config = _divide("pda_bwd", dout)
    dz, grid = torch.empty_like(z), (parts.shape[0],)
    launch(
        _pda_bwd_depth_kernel,
        grid,
        z.device,
        dout_ptr=dout,
        z_ptr=z,
        gamma_ptr=gamma,
        stats_ptr=stats,
        dz_ptr=dz,
        parts_ptr=parts,
        S=size,
        span=span,
        **config,
    )
    if h is None:
        return [dz, parts[:, 1].sum()]
    dh = torch.empty_like(h)
    launch(
        _pda_bwd_hidden_kernel,
        grid,
        z.device,
        dout_ptr=dout,
        h_ptr=h,
        gamma_ptr=gamma,
        stats_ptr=stats,
        parts_ptr=parts,
        dh_ptr=dh,
        S=size,
        span=span,
        BLOCK_P=MAX_PARTS,
        **config,
    )
    return [dz, parts[:, 1].sum(), dh]
