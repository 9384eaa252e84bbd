"""(N, 3, H, W) images in [-1, 1], with any strides, to contiguous (N, H, W, 3) bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import cdiv, launch


@triton.jit
def _to_uint8_frames_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.tensor,
    row_bytes: tl.tensor,
    strides: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    stride_n, stride_c, stride_h, stride_w = strides
    blocks = tl.cdiv(row_bytes, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    byte = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = byte < row_bytes
    x_ptr += row // height * stride_n + row % height * stride_h
    x = tl.load(x_ptr + (byte // 3).to(tl.int64) * stride_w + (byte % 3).to(tl.int64) * stride_c, inside)
    level = (x.to(tl.float32) + 1) * 127.5
    level = tl.minimum(tl.where(level > 0, level, 0.0), 255.0)  # NaN becomes 0
    # Floats from 2²³ up are whole, so the sum rounds half to even, as torch does, and leaves the level in its low byte.
    tl.store(out_ptr + row * row_bytes + byte, (level + 8388608.0).to(tl.int32, bitcast=True).to(tl.uint8), inside)


def to_uint8_frames_fwd(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    out, block = images.new_empty((count, height, width, 3), dtype=torch.uint8), 1024
    grid = (count * height * cdiv(3 * width, block),)
    launch(
        _to_uint8_frames_kernel,
        grid,
        images.device,
        x_ptr=images,
        out_ptr=out,
        height=height,
        row_bytes=3 * width,
        strides=images.stride(),
        BLOCK=block,
    )
    return out
