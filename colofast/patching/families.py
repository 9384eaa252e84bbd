"""The families that `patch` knows. To add one, write a module with a `plan` (see `swap.Family`) and list it."""

import sys
from collections.abc import Iterator
from importlib import import_module

from torch import nn
from torch.torch_version import TorchVersion

from colofast.patching import kan, near_misses
from colofast.patching.latte import released
from colofast.patching.llamagen import gpt, vq
from colofast.patching.swap import Decision, Family, Leave

OLDEST_DIFFUSERS = "0.33"  # the first whose blocks have `_gradient_checkpointing_func`, which the patches call
# These modules import diffusers, so each is loaded only once one of its classes is met.
_IN_DIFFUSERS = {
    "colofast.patching.autoencoder.blocks": (".vae.Encoder", ".vae.Decoder"),
    "colofast.patching.latte.in_diffusers": (".LatteTransformer3DModel",),
    "colofast.patching.svd.unet": (
        ".UNetSpatioTemporalConditionModel",
        ".TemporalDecoder",
        ".SpatioTemporalResBlock",
        ".TransformerSpatioTemporalModel",
    ),
}


def _plan_diffusers(module: nn.Module) -> Iterator[Decision]:
    names = [f"{cls.__module__}.{cls.__name__}" for cls in type(module).__mro__]
    for family, endings in _IN_DIFFUSERS.items():
        if not any(name.startswith("diffusers.models.") and name.endswith(endings) for name in names):
            continue
        if (version := TorchVersion(sys.modules["diffusers"].__version__)) < OLDEST_DIFFUSERS:
            yield Leave(module, f"it is from diffusers {version}, and colofast knows {OLDEST_DIFFUSERS} and later")
        else:
            yield from import_module(family).plan(module)


FAMILIES: list[Family] = [near_misses.plan, kan.plan, released.plan, gpt.plan, vq.plan, _plan_diffusers]
