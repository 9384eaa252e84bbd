"""One spec for each model, which is all that loading, saving, training and the commands know of it."""

from colofast.specs import colodiff, depthpilot, endogen, tokenizer
from colofast.specs.config import DEFAULT_VAE, Attributes, LabelledConfig, ModelConfig, latent_size
from colofast.specs.spec import BUILT_IN, SPECS, FrozenPart, Importer, ModelSpec, Release, register, spec_named, spec_of

__all__ = [
    "BUILT_IN",
    "DEFAULT_VAE",
    "SPECS",
    "Attributes",
    "FrozenPart",
    "Importer",
    "LabelledConfig",
    "ModelConfig",
    "ModelSpec",
    "Release",
    "latent_size",
    "register",
    "spec_named",
    "spec_of",
]

for _module in colodiff, depthpilot, endogen, tokenizer:
    register(_module.SPEC)
