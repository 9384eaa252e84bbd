"""NNPACK's Winograd and FFT convolutions, which ship inside torch. They take NCHW, and use AVX2 at most."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.backends.nnpack.is_available():  # asking also starts it
        raise RuntimeError("this build of torch has no NNPACK")
    return torch._nnpack_spatial_convolution(x.contiguous(), weight, bias, [1, 1])


def use_nnpack(model: nn.Module) -> None:
    """For every 3x3 convolution that keeps the size."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    for layer in layers:
        if (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1)):
            layer.forward = partial(conv3x3, weight=layer.weight, bias=layer.bias)
