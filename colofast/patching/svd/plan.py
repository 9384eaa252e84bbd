"""Which of Stable Video Diffusion's modules are swapped. This imports diffusers, so it is loaded once one is met."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.autoencoders.autoencoder_kl_temporal_decoder import TemporalDecoder
from diffusers.models.resnet import SpatioTemporalResBlock
from diffusers.models.transformers.transformer_temporal import TransformerSpatioTemporalModel
from diffusers.models.unets.unet_spatio_temporal_condition import UNetSpatioTemporalConditionModel

from colofast.patching.diffusers_checks import foreign_forward
from colofast.patching.svd.layers import VideoLayer, objection
from colofast.patching.svd.resnet import FusedResBlock
from colofast.patching.svd.transformer import FusedTransformer
from colofast.patching.svd.unet import FusedTemporalDecoder, FusedUNet
from colofast.patching.swap import Decision, Leave, Patched, Swap

_MODEL_GAIN = "channels-last from end to end, with upsampling folded into its convolution"
_RESNET_GAIN = "fused GroupNorm + SiLU and blend, with no permutes"
_TRANSFORMER_GAIN = "fused norms, attention, GEGLU and blend, with no permutes; a single context token is one vector"
_MODULES: list[tuple[Any, type[Patched], str]] = [
    (UNetSpatioTemporalConditionModel, FusedUNet, _MODEL_GAIN),
    (TemporalDecoder, FusedTemporalDecoder, _MODEL_GAIN),
    (SpatioTemporalResBlock, FusedResBlock, _RESNET_GAIN),
    (TransformerSpatioTemporalModel, FusedTransformer, _TRANSFORMER_GAIN),
]


def plan(module: Any) -> Iterator[Decision]:
    for stock, mixin, gain in _MODULES:
        if not isinstance(module, stock):
            continue
        if reason := foreign_forward(module, stock, mixin):
            yield Leave(module, reason)
        elif issubclass(mixin, VideoLayer) and (reason := objection(module)):
            # A hook or a processor may be gone by the next call, which checks again.
            yield Swap(module, mixin, f"not fused for as long as {reason}")
        else:
            yield Swap(module, mixin, gain)
