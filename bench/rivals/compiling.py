"""How the rivals call `torch.compile`: in its default mode, or as one more rival in max-autotune."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from bench.registry import Providers
from colofast.tuning.calls import Call

MAX_AUTOTUNE = "max-autotune"
_mode = ContextVar("mode", default="default")


def compiler_arguments(**options: Any) -> dict[str, Any]:
    """For `torch.compile`, which takes a mode or options but not both."""
    from torch._inductor import list_mode_options

    return {"dynamic": False, "options": options | list_mode_options(_mode.get())}


def with_max_autotune(build: Callable[[torch.device], Providers], device: torch.device) -> Providers:
    providers = build(device)

    def set_up() -> Call:
        token = _mode.set("max-autotune-no-cudagraphs")  # the rivals capture their own graphs
        try:
            return providers["compiled"]()
        finally:
            _mode.reset(token)

    return {**providers, MAX_AUTOTUNE: set_up} if "compiled" in providers else providers
