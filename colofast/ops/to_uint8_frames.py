"""A decoder's output as video frames."""

import torch
from torch import Tensor

from colofast.ops.backend import HAS_TRITON
from colofast.ops.dispatch import Ways, on_triton, op
from colofast.ops.kernel_op import kernel_op

if HAS_TRITON:
    from colofast.kernels.to_uint8_frames import to_uint8_frames_fwd


def to_uint8_frames_ref(images: Tensor) -> Tensor:
    levels = (images.to(torch.promote_types(images.dtype, torch.float32)) + 1).mul_(127.5)
    return levels.nan_to_num_(0).clamp_(0, 255).round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous()


@kernel_op("to_uint8_frames")
def _forward(images: Tensor) -> Tensor:
    return to_uint8_frames_fwd(images)


@_forward.register_fake
def _(images: Tensor) -> Tensor:
    return images.new_empty((images.shape[0], *images.shape[2:], 3), dtype=torch.uint8)


@op("to_uint8_frames", "nChw")
def _apply(images: Tensor) -> Ways:
    if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
        raise ValueError(
            f"images must be floating point and shaped (N, 3, H, W), and got {images.dtype} {tuple(images.shape)}"
        )
    return on_triton(to_uint8_frames_ref, _forward)


def to_uint8_frames(images: Tensor) -> Tensor:
    """Images as contiguous uint8 (N, H, W, 3), rounded to nearest and clamped. NaN becomes 0.

    Args:
        images: (N, 3, H, W) in [-1, 1].

    Example:
        >>> ops.to_uint8_frames(torch.ones(1, 3, 1, 1)).tolist()
        [[[[255, 255, 255]]]]
    """
    return _apply(images.detach())
