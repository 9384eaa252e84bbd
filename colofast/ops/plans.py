"""Checking an op's arguments and choosing its back end once for each signature, since that can outlast the work."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from colofast.ops.backend import PLAIN_TENSORS, current_backend, is_training
from colofast.ops.kernel_op import is_intercepted
from colofast.ops.replay import replay_of

Plan = tuple[str, Callable[..., Any]]
"""A back end, and a function that does the work for any arguments of the same signature. It holds no tensor."""

MAX_PLANS = 1024  # of one op; then all are forgotten
_CONSTANTS = frozenset({type(None), bool, int, float, str})


def _signature(arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a plan may depend on. None where more than that matters, and nothing can be remembered."""
    if is_intercepted() or torch._C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return None
    parts: list[Any] = [current_backend(), torch.is_grad_enabled()]
    for x in arguments:
        kind = type(x)
        if kind in PLAIN_TENSORS and not x.is_neg():
            parts += x.shape, x.stride(), x.dtype, x.device, x.requires_grad
        elif kind in _CONSTANTS:
            parts += kind, x
        else:
            return None
    return tuple(parts)


def planned(make_plan: Callable[..., Plan]) -> Callable[..., Any]:
    """Turns a function from positional arguments to their `Plan` into one that carries the plan out."""
    known: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def call(*arguments: Any) -> Any:
        signature = None if torch.compiler.is_compiling() else _signature(arguments)
        if signature is None:
            return make_plan(*arguments)[1](*arguments)
        work = known.get(signature)
        if work is None:
            backend, work = make_plan(*arguments)
            if backend == "native" and not is_training(*(x for x in arguments if isinstance(x, Tensor))):
                work = replay_of(work, arguments) or work
            if len(known) >= MAX_PLANS:
                known.clear()
            known[signature] = work
        return work(*arguments)

    return call
