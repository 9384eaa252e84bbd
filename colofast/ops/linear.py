"""A linear layer, as a 1x1 convolution on the CPUs where that is faster than torch's own."""

import torch.nn.functional as F
from torch import Tensor

from colofast.ops import native
from colofast.ops.backend import current_backend
from colofast.ops.fused_conv import fused_conv

# torch multiplies through MKL, which leaves much of an AMD core idle. Elsewhere nothing is known to be gained.
HAS_SLOW_MKL = native.INSTRUCTION_SET in ("avx512", "avx2") and native._C.IS_AMD
# Below these, packing the weights or making the call costs more than the kernel gains. Measured on a Zen 5.
MIN_ROWS, MIN_WIDTH, MIN_PRODUCTS = 16, 32, 2**24


def _gains(x: Tensor, weight: Tensor) -> bool:
    (outputs, inputs), values = weight.shape, x.numel()
    is_large = min(inputs, outputs) >= MIN_WIDTH and values >= MIN_ROWS * inputs and values * outputs >= MIN_PRODUCTS
    return HAS_SLOW_MKL and is_large


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear(x, weight, bias)`: x is (..., in), weight (out, in) and bias (out,)."""
    if not (x.is_cpu and weight.ndim == 2 and (_gains(x, weight) or current_backend() == "native")):
        return F.linear(x, weight, bias)
    fits = x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    if not (fits and x.numel() and weight.numel() and native.is_preferred(x, weight, bias)):
        return F.linear(x, weight, bias)
    pixels = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    return fused_conv(pixels, weight[:, :, None, None], bias).permute(0, 2, 3, 1).view(*x.shape[:-1], len(weight))
