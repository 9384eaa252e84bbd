"""Device helpers of the GroupNorm kernels: what a program owns of (N samples, S pixels, C channels), and its tables."""

import triton
import triton.language as tl


@triton.jit
def own_span(
    S: tl.tensor, span: tl.tensor, C: tl.constexpr, BLOCK_C: tl.constexpr, REVERSE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's sample, its part of that sample's pixels (index, first, count) and its channels.

    Passes alternate in direction, so that each starts on what the one before it left in L2.
    """
    program = tl.program_id(0)
    if REVERSE:
        program = tl.num_programs(0) - 1 - program
    c_blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    channels = program % c_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    part = (program // c_blocks).to(tl.int64)  # counted over all samples
    parts = tl.cdiv(S, span)
    first = part % parts * span
    return part // parts, part, first, tl.minimum(S - first, span).to(tl.int32), channels


@triton.jit
def load_channels(ptr: tl.tensor, channels: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + channels, mask=channels < C, other=0.0).to(tl.float32)[None, :]


@triton.jit
def load_pair(ptr: tl.tensor, row: tl.tensor, channels: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both halves of one row of a (rows, 2, C) table."""
    return load_channels(ptr + row * 2 * C, channels, C), load_channels(ptr + row * 2 * C + C, channels, C)


@triton.jit
def store_pair(
    ptr: tl.tensor,
    row: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    C: tl.constexpr,
) -> None:
    tl.store(ptr + row * 2 * C + channels, first, mask=mask)
    tl.store(ptr + row * 2 * C + C + channels, second, mask=mask)


@triton.jit
def span_tile(
    start: tl.tensor, count: tl.tensor, channels: tl.tensor, C: tl.constexpr, BLOCK_S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets from a span's first pixel, and which of them exist."""
    pixels = start + tl.arange(0, BLOCK_S)
    return pixels[:, None] * C + channels[None, :], (pixels < count)[:, None] & (channels < C)[None, :]


@triton.jit
def group_tile(
    parts_ptr: tl.tensor,
    sample: tl.tensor,
    start: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    live: tl.tensor,
    C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Some parts' pairs of sums, for the channels of one group."""
    part = start + tl.arange(0, BLOCK_P)
    mask = (part < parts)[:, None] & live[None, :]
    ptrs = parts_ptr + (sample * parts + part[:, None]) * 2 * C + channels[None, :]
    return tl.load(ptrs, mask=mask, other=0.0), tl.load(ptrs + C, mask=mask, other=0.0), part, mask


@triton.jit
def own_group(C: tl.constexpr, GROUPS: tl.constexpr, BLOCK_G: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sample, and the channels of its group."""
    lanes = tl.arange(0, BLOCK_G)
    program = tl.program_id(0)
    return (program // GROUPS).to(tl.int64), program % GROUPS * (C // GROUPS) + lanes, lanes < C // GROUPS
