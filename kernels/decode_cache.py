"""RoPE on one position's Q and K, and the write of its K and V to the cache.

A layer's cache is contiguous (2, rows, heads, capacity, dim). `rope` is (positions, dim / 2, 2): cosine, then sine.
"""

import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import cdiv, launch


@triton.jit
def split_pairs(x: tl.tensor) -> tl.tuple:
    """The even and the odd columns."""
    return tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))


@triton.jit
def load_rotation(
    rope_ptr: tl.tensor,
    position: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> tl.tensor:
    # V's columns get a cosine of 1 and a sine of 0.
    turn_ptr = rope_ptr + tl.minimum(tl.maximum(position, 0), CAPACITY - 1) * DIM
    return tl.load(turn_ptr + col % DIM, col < 2 * WIDTH, (1 - col % 2).to(tl.float32))


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    rotation: tl.tensor,
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    position: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    """`qkv` is an fp32 tile of the packed projection, at `row` (R, 1) and `col` (1, N)."""
    even, odd = split_pairs(qkv)
    cos, sin = split_pairs(rotation)
    qkv = tl.interleave(even * cos - odd * sin, odd * cos + even * sin)
    tl.store(q_ptr + row * WIDTH + col, qkv, (row < rows) & (col < WIDTH))
    head = ((col // WIDTH - 1) * rows + row) * (WIDTH // DIM) + col % WIDTH // DIM
    cached_rows = tl.where(position < 0, 0, tl.where(position < CAPACITY, rows, 0))  # the host cannot check it
    cached = (row < cached_rows) & (col >= WIDTH) & (col < 3 * WIDTH)
    tl.store(cache_ptr + (head.to(tl.int64) * CAPACITY + position) * DIM + col % DIM, qkv, cached)


@triton.jit(do_not_specialize_on_alignment=["position_ptr"])
def _cache_qkv_kernel(
    qkv_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    position_ptr: tl.tensor,
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)[:, None]
    col = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    position = tl.load(position_ptr)
    qkv = tl.load(qkv_ptr + row * (3 * WIDTH) + col, col < 3 * WIDTH, 0.0).to(tl.float32)
    rotation = load_rotation(rope_ptr, position, col, WIDTH, DIM, CAPACITY)
    rotate_and_store(qkv, rotation, q_ptr, cache_ptr, position, row, col, rows, WIDTH, DIM, CAPACITY)


def cache_qkv(qkv: Tensor, rope: Tensor, cache: Tensor, position: Tensor) -> Tensor:
    """Q (rows, width) of a packed projection that was made elsewhere. Its K and V go to the cache."""
    _, rows, heads, capacity, dim = cache.shape
    q, block = qkv.new_empty((rows, heads * dim)), 1024
    launch(
        _cache_qkv_kernel,
        (rows, cdiv(qkv.shape[1], block)),
        qkv.device,
        qkv_ptr=qkv,
        rope_ptr=rope,
        position_ptr=position,
        q_ptr=q,
        cache_ptr=cache,
        rows=rows,
        WIDTH=heads * dim,
        DIM=dim,
        CAPACITY=capacity,
        BLOCK_N=block,
    )
    return q
