"""Exact rewrites of an autoencoder's layers. Convolutions take channels-last images and leave out the bias."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from colofast import ops
from colofast.kernels.launch import next_power_of_2
from colofast.kernels.tables import route
from colofast.ops import native
from colofast.ops.backend import capability
from colofast.patching.clip_cache import Derive, afresh

_FLASH_HEAD_DIM = 256  # the widest head that SDPA's flash and cuDNN kernels take
_QUERY_BLOCK = 2048  # keeps the scores smaller than the coder's largest activations, at any image size


@torch.compiler.assume_constant_result
def _is_transposed(channels: int, device: torch.device) -> bool:
    return route("transposed_convolution", f"channels={next_power_of_2(channels)}", True, device)


def upsample_conv(x: Tensor, weight: Tensor, derive: Derive = afresh) -> Tensor:
    """Nearest 2x, then a padded 3x3 convolution, by whichever route is faster on the device."""
    if _is_transposed(x.shape[1], x.device):
        return transposed_conv(x, weight, derive)
    # Not `F.interpolate`, whose channels-last kernel refuses 2³¹ elements (pytorch#141831).
    squares = x.movedim(1, -1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)  # (N, H, 2, W, 2, C)
    return F.conv2d(squares.contiguous().flatten(3, 4).flatten(1, 2).movedim(-1, 1), weight, padding=1)


def transposed_conv(x: Tensor, weight: Tensor, derive: Derive = afresh) -> Tensor:
    """`upsample_conv` in 4/9 of the multiplications and without the enlarged input.

    Each input pixel stands for a 2x2 square, so it reaches a 4x4 square of the output through the sum of four shifted
    copies of the kernel. That is a stride-2 transposed convolution.
    """
    return F.conv_transpose2d(x, derive(_spread, weight), stride=2, padding=1)


def _spread(weight: Tensor) -> Tensor:
    flipped = weight.transpose(0, 1).contiguous(memory_format=torch.channels_last).flip(2, 3)
    # Padded apart: CUDA's pooling has a wrong gradient for channels-last input with padding (pytorch#188344).
    return F.avg_pool2d(F.pad(flipped, (1, 1, 1, 1)), 2, stride=1, divisor_override=1)  # (in, out, 4, 4)


def narrow_conv(x: Tensor, weight: Tensor) -> Tensor:
    """A padded 3x3 convolution to a few channels, which would leave most of a convolution kernel's tile empty.

    One matrix product reads each pixel once and gives its share of all nine neighbours; `fold` adds the shares up.
    The result is contiguous.
    """
    taps = weight.flip(2, 3).permute(0, 2, 3, 1).flatten(0, 2)  # (out * 9, in)
    shares = torch.bmm(taps.expand(len(x), -1, -1), x.flatten(2))  # (N, out * 9, H * W)
    return F.fold(shares, x.shape[2:], kernel_size=3, padding=1)


def add_pointwise_conv_(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Adds a 1x1 convolution of `x` to `total`, as the accumulator of its matrix product, which saves two passes."""
    rows = total.permute(0, 2, 3, 1).flatten(0, 2)  # a view, unless `total` has another layout
    rows.addmm_(x.permute(0, 2, 3, 1).flatten(0, 2).to(total.dtype), weight.flatten(1).t().to(total.dtype))
    return rows.unflatten(0, (len(total), *total.shape[2:])).permute(0, 3, 1, 2)


def wide_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention over (N, heads, tokens, dim), for the autoencoder's single head of 512 channels.

    At that width the scores are cheap to store beside the products that make and use them, so inference on a GPU
    takes two cuBLAS calls where SDPA has only its slowest fused kernel. Scores stay fp32: they can overflow fp16.
    """
    if q.is_cpu and native.is_preferred(q, k, v):
        return ops.value_embed_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
    # cuBLAS refuses fp32 scores from fp16 under fp16 accumulation, and from bf16 before compute capability 8.0.
    half = q.dtype in (torch.float16, torch.bfloat16) and not torch.backends.cuda.matmul.allow_fp16_accumulation
    trains = q.requires_grad or k.requires_grad or v.requires_grad
    if not (q.is_cuda and half and capability(q.device) >= (8, 0) and q.shape[-1] > _FLASH_HEAD_DIM) or trains:
        return F.scaled_dot_product_attention(q, k, v)
    keys, values = k.flatten(0, 1).mT, v.flatten(0, 1)
    parts = (q * q.shape[-1] ** -0.5).flatten(0, 1).chunk(math.ceil(q.shape[2] / _QUERY_BLOCK), dim=1)
    blocks = [torch.bmm(queries, keys, out_dtype=torch.float32).softmax(-1).to(v.dtype) @ values for queries in parts]
    return torch.cat(blocks, dim=1).unflatten(0, q.shape[:2])
