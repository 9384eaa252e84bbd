"""Remembering, for each signature of a call, the quickest function that serves it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from colofast.ops.backend import PLAIN_TENSORS, current_backend
from colofast.ops.replay import record

Work = Callable[..., Any]
"""Does the work for any arguments of one signature. It holds no tensor."""

MAX_PLANS = 1024  # of one op; then all are forgotten
_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype})
_AUTOCAST_DEVICES = ("cuda", "cpu")  # on any other, the reference serves
_all_plans: list["Plans"] = []


def is_intercepted() -> bool:
    """Whether something expects to see each operator that runs."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


def signature(arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a plan may depend on. None where more than that matters, and nothing can be remembered."""
    if is_intercepted() or forward_ad._current_level >= 0:
        return None
    parts: list[Any] = [current_backend(), torch.is_grad_enabled()]
    if not _describe(arguments, parts):
        return None
    if torch._C._is_any_autocast_enabled():
        parts += [torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in _AUTOCAST_DEVICES]
    first = arguments[0][0] if type(arguments[0]) is list else arguments[0]
    if first.dtype is torch.float32 and first.is_cuda:
        parts.append(torch.backends.cuda.matmul.fp32_precision)
    return tuple(parts)


def _describe(values: Sequence[Any], parts: list[Any]) -> bool:
    for x in values:
        if (kind := type(x)) in _CONSTANTS:
            parts += kind, x
        # A view such as `z.conj().imag` holds its values with the other sign, until the dispatcher resolves it.
        elif kind in PLAIN_TENSORS and not x.is_neg():
            parts += x.shape, x.stride(), x.dtype, x.device, x.requires_grad
        elif kind is list and _describe(x, parts):
            parts.append(len(x))
        else:
            return False
    return True


def giving_no_views(work: Work) -> Work:
    """`work`, which needs no gradient. Autograd would refuse to let a caller change a view that it made in place."""

    def unviewed(y: Any, arguments: Sequence[Any]) -> Any:
        if type(y) in (list, tuple):
            return type(y)(unviewed(each, arguments) for each in y)
        is_view = isinstance(y, torch.Tensor) and y._is_view() and all(y is not x for x in arguments)
        return y.detach() if is_view else y

    return lambda *arguments: unviewed(work(*arguments), arguments)


class Plans(dict[Any, Work]):
    def __init__(self) -> None:
        _all_plans.append(self)

    def keep(self, key: tuple[Any, ...], work: Work, replays: bool) -> None:
        """With `replays`, the next call of this signature is recorded, and those after it are replayed."""

        def recording(*arguments: Any) -> Any:
            result, self[key] = record(work, arguments)
            return result

        if len(self) >= MAX_PLANS:
            self.clear()
        self[key] = recording if replays else work


def forget_plans() -> None:
    """For when something that they depend on has changed, such as a tuned table."""
    for plans in _all_plans:
        plans.clear()
