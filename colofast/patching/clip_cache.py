"""What a denoiser would work out again at every step of one clip."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class ClipCache:
    """A context, and whatever the patched UNet derives from it and from its weights alone. For sampling only.

    The first step fills it. It cannot see the weights change, so make one for each clip, or call `refresh` before each
    clip. Every tensor keeps its address, so a CUDA graph that was captured after one warm-up step stays valid.
    """

    def __init__(self, context: Tensor) -> None:
        self.context = context.detach().clone()
        self._entries: dict[Hashable, tuple[Tensor, Callable[[], Tensor]]] = {}

    def get(self, key: Hashable, derive: Callable[[], Tensor]) -> Tensor:
        if key not in self._entries:
            self._entries[key] = derive(), derive
        return self._entries[key][0]

    @torch.no_grad()
    def refresh(self, context: Tensor) -> None:
        """Derives everything again, in place, from `context` and the weights as they now are."""
        if context.shape != self.context.shape:
            raise ValueError(f"this cache holds a context of {tuple(self.context.shape)}, not {tuple(context.shape)}")
        self.context.copy_(context)
        for value, derive in self._entries.values():
            value.copy_(derive())
