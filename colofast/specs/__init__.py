"""One spec for each model, which is all that loading, saving, training and the commands know of it."""

from colofast.specs import colodiff, depthpilot, endogen, tokenizer
from colofast.specs.spec import BUILT_IN, SPECS, FrozenPart, Importer, ModelSpec, register, spec_named, spec_of

__all__ = ["BUILT_IN", "SPECS", "FrozenPart", "Importer", "ModelSpec", "register", "spec_named", "spec_of"]

for _module in colodiff, depthpilot, endogen, tokenizer:
    register(_module.SPEC)
