"""A linear layer, as a 1x1 convolution on the CPUs where that is faster than torch's own."""

import torch.nn.functional as F
from torch import Tensor

from colofast.ops import native
from colofast.ops.backend import current_backend, is_exporting, is_training
from colofast.ops.fused_conv import fused_conv, wins_as_product

# Below these, packing the weights or making the call is reckoned to cost more than the kernel gains.
MIN_ROWS, MIN_WIDTH, MIN_PRODUCTS = 16, 32, 2**24


def _beats_mkl(x: Tensor, weight: Tensor) -> bool:
    (outputs, inputs), values = weight.shape, x.numel()
    if min(inputs, outputs) < MIN_WIDTH or values < MIN_ROWS * inputs or values * outputs < MIN_PRODUCTS:
        return False
    return wins_as_product(values // inputs, inputs, outputs, is_training(x, weight))


def _uses_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    # In an export, asking for the size would fix the batch.
    if is_exporting() or weight.ndim != 2 or not (current_backend() == "native" or _beats_mkl(x, weight)):
        return False
    fits = x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return fits and native.is_preferred(x, weight, bias) and x.numel() > 0 and weight.numel() > 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through the C++ kernel on the CPUs and at the sizes where that is faster.

    Args:
        x: (..., in).
        weight: (out, in).
        bias: (out,).

    Example:
        >>> y = ops.linear(torch.randn(4, 16), torch.randn(32, 16))
    """
    if not ((native.IS_AMD or current_backend() == "native") and _uses_kernel(x, weight, bias)):
        return F.linear(x, weight, bias)
    pixels = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    return fused_conv(pixels, weight[:, :, None, None], bias).permute(0, 2, 3, 1).view(*x.shape[:-1], len(weight))
