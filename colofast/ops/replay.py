"""Repeats an op's C++ calls on new tensors without the views around them, which take longer than a small kernel.

The op runs once on stand-ins while its calls are recorded. If every tensor that they touch is a view of an argument or
of what a kernel filled, the same offsets and strides serve every later call of that signature.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from colofast.ops import native

MAX_SPAN = 2**22  # values in one tensor. Past this, the views are a small part of the call


def _span(x: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _layout(x: Tensor) -> bytes:
    """As `csrc/bindings/views.h` reads it."""
    return array("q", (int(x.storage_offset()) * x.itemsize, *x.shape, *x.stride())).tobytes()


def replay_of(work: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """A quicker `work` for arguments like these, or None if it is large or does more than call kernels on views.

    The first argument is a tensor, and the result is a tensor or a tuple of them.
    """
    if not all(x.numel() and _span(x) < MAX_SPAN for x in arguments if isinstance(x, Tensor)):
        return None
    tensors = [x.new_empty_strided(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in arguments]
    with native.recording() as calls:
        returned = work(*tensors)
    results = (returned,) if isinstance(returned, Tensor) else returned

    slots = {_storage(x): slot for slot, x in enumerate(tensors) if isinstance(x, Tensor)}
    steps = []
    for kernel, inputs, outputs in calls:
        if any(isinstance(x, Tensor) and _storage(x) not in slots for x in inputs):
            return None
        for x in outputs:
            if x is not None and _storage(x) not in slots:
                slots[_storage(x)] = len(tensors)
                tensors.append(next((y for y in results if _storage(y) == _storage(x)), x))
        values = [*inputs, *outputs]
        views = [(n, slots[_storage(x)], _layout(x)) for n, x in enumerate(values) if isinstance(x, Tensor)]
        steps.append((kernel, [None if isinstance(x, Tensor) else x for x in values], views))

    filled = tensors[len(arguments) :]
    if not all(_span(x) < MAX_SPAN and _span(x) * x.itemsize == x.untyped_storage().nbytes() for x in filled):
        return None
    if not all(_storage(y) in slots and tensors[slots[_storage(y)]] is y for y in results):
        return None
    layouts = [(tuple(x.shape), x.stride()) for x in filled]
    chosen, is_single = [slots[_storage(y)] for y in results], isinstance(returned, Tensor)

    def replay(*given: Any) -> Any:
        held = [*given, *[given[0].new_empty_strided(*layout) for layout in layouts]]
        for kernel, constants, views in steps:
            values = constants.copy()
            for position, slot, layout in views:
                values[position] = held[slot].data_ptr(), layout
            native.call(kernel, values)
        return held[chosen[0]] if is_single else tuple([held[slot] for slot in chosen])

    return replay
