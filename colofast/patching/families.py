"""The families that `patch` knows. To add one, write a module with a `plan` (see `swap.Family`) and list it."""

from collections.abc import Iterator

from torch import nn

from colofast.patching import autoencoder, kan, latte
from colofast.patching.swap import Decision, Family

_DIFFUSERS_LATTE = "diffusers.models.transformers.latte_transformer_3d"
_SVD = (
    "UNetSpatioTemporalConditionModel",
    "TemporalDecoder",
    "SpatioTemporalResBlock",
    "TransformerSpatioTemporalModel",
)


def _plan_diffusers_latte(module: nn.Module) -> Iterator[Decision]:
    if any(cls.__module__ == _DIFFUSERS_LATTE for cls in type(module).__mro__):
        from colofast.patching import diffusers_latte  # imports diffusers, which is now known to be loaded

        yield from diffusers_latte.plan(module)


def _plan_svd(module: nn.Module) -> Iterator[Decision]:
    if any(cls.__name__ in _SVD and cls.__module__.startswith("diffusers.") for cls in type(module).__mro__):
        from colofast.patching import svd_plan

        yield from svd_plan.plan(module)


FAMILIES: list[Family] = [
    autoencoder.plan,
    kan.plan,
    latte.plan,
    _plan_diffusers_latte,
    _plan_svd,
]
