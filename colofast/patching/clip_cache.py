"""What a denoiser would work out again at every step of one clip."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Derive = Callable[..., Any]
"""`derive(function, *arguments)` is `function(*arguments)`, for a function of weights and the context alone."""


def afresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """The `Derive` that remembers nothing."""
    return function(*arguments)


@dataclass(frozen=True)
class _Entry:
    value: Tensor
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    autocast: torch.dtype | None


class ClipCache:
    """A context, and whatever the patched UNet derives from it and from its weights alone. For sampling only.

    The first step fills it. It cannot see the weights change, so make one for each clip, or call `refresh` before each
    clip. Every tensor keeps its address, so a CUDA graph that was captured after one warm-up step stays valid.
    After moving or casting the UNet, make a new one.
    """

    def __init__(self, context: Tensor) -> None:
        with _ordinary_tensors():
            self.context = context.clone()
        self._entries: dict[Hashable, _Entry] = {}
        self._own = {id(self.context)}

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A `Derive` that remembers results by the identity of their arguments."""
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if not all(isinstance(x, nn.Parameter) or id(x) in self._own for x in tensors):
            return function(*arguments)  # made during this step, so the next one would not find it
        kind = self.context.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        key = function, autocast, *(id(x) if isinstance(x, Tensor) else x for x in arguments)
        if key not in self._entries:
            with _ordinary_tensors():
                value = function(*arguments)
            if value is None or any(_memory(value) == _memory(x) for x in tensors):
                return value  # a view costs nothing, and `refresh` must never write to a weight
            self._entries[key] = _Entry(value, function, arguments, autocast)
            self._own.add(id(value))
        return self._entries[key].value

    def refresh(self, context: Tensor) -> None:
        """Derives everything again, in place, from `context` and the weights as they now are."""
        if context.shape != self.context.shape:
            raise ValueError(f"this cache holds a context of {tuple(self.context.shape)}, not {tuple(context.shape)}")
        with _ordinary_tensors():
            self.context.copy_(context)
            for entry in self._entries.values():  # in the order they were made, so each after those that it reads
                enabled = entry.autocast is not None
                with torch.autocast(self.context.device.type, entry.autocast, enabled, cache_enabled=False):
                    entry.value.copy_(entry.function(*entry.arguments))


@contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """Inference tensors could not be refreshed outside inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
