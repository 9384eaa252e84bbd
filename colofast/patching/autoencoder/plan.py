"""The encoder and decoder of diffusers' `AutoencoderKL`: Stable Diffusion's VAE and its descendants."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from colofast.patching.autoencoder import blocks
from colofast.patching.swap import Decision, Leave, Swap, original_class

_GAIN = "channels-last, with biases and residuals folded into a fused GroupNorm + SiLU"


def plan(module: Any) -> Iterator[Decision]:
    cls = original_class(module)
    if cls.forward not in (blocks.Encoder.forward, blocks.Decoder.forward):
        yield Leave(module, "it is a subclass with its own forward")
    elif not isinstance(module.conv_norm_out, nn.GroupNorm):
        yield Leave(module, f"it normalises with {type(module.conv_norm_out).__name__}, not GroupNorm")
    elif issubclass(cls, blocks.Encoder):
        yield Swap(module, blocks.FusedEncoder, _GAIN)
    else:
        yield Swap(module, blocks.FusedDecoder, f"{_GAIN}, and upsampling folded into its convolution")
