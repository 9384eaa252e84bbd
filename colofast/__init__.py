"""Fused kernels and fast modules for endoscopy video generation."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from colofast import models, nn, ops
    from colofast.ops.backend import backend
    from colofast.patching import compare, patch, unpatch
    from colofast.pipelines import load

__version__ = "0.2.0"
__all__ = ["backend", "compare", "load", "models", "nn", "ops", "patch", "unpatch"]

_HOME = {
    "backend": "ops.backend",
    "compare": "patching",
    "load": "pipelines",
    "patch": "patching",
    "unpatch": "patching",
}


def __getattr__(name: str) -> Any:
    # Names resolve on first use, so that `colofast --help` does not wait for torch.
    if name in _HOME:
        return getattr(import_module(f"colofast.{_HOME[name]}"), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"colofast.{name}"):
        return import_module(f"colofast.{name}")
    raise AttributeError(f"module 'colofast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
