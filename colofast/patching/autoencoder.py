"""The encoder and decoder of diffusers' `AutoencoderKL`: Stable Diffusion's VAE and its descendants."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from colofast.patching.swap import Decision, Leave, Swap, original_class

_HOME = "diffusers.models.autoencoders.vae"
_GAIN = "channels-last, with biases and residuals folded into a fused GroupNorm + SiLU"


def plan(module: Any) -> Iterator[Decision]:
    if not any(cls.__module__ == _HOME and cls.__name__ in ("Encoder", "Decoder") for cls in type(module).__mro__):
        return
    from colofast.patching import autoencoder_blocks as blocks  # imports diffusers, which is now known to be loaded

    cls = original_class(module)
    if cls.forward not in (blocks.Encoder.forward, blocks.Decoder.forward):
        yield Leave(module, "it is a subclass with its own forward")
    elif not isinstance(module.conv_norm_out, nn.GroupNorm):
        yield Leave(module, f"it normalises with {type(module.conv_norm_out).__name__}, not GroupNorm")
    elif issubclass(cls, blocks.Encoder):
        yield Swap(module, blocks.FusedEncoder, _GAIN)
    else:
        yield Swap(module, blocks.FusedDecoder, f"{_GAIN}, and upsampling folded into its convolution")
