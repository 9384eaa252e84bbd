"""The one way into a kernel: an op lists the ways to serve a call, and the choice is made once for each signature.

Checking the arguments and choosing can take longer than a small kernel does, so neither is repeated.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colofast.kernels.launch import next_power_of_2
from colofast.kernels.tables import route
from colofast.ops import native, probes, self_check
from colofast.ops.backend import (
    PLAIN_TENSORS,
    current_backend,
    exceeds,
    is_training,
    transform_obstacle,
    triton_obstacle,
)
from colofast.ops.plans import Plans, Work, giving_no_views, signature
from colofast.ops.plans import forget_plans as forget_plans

Trial = Callable[..., Any]
"""Takes a `Work` and random arguments, and gives the tensors that the check compares."""

_UNCHECKED = "unchecked"


class Way(NamedTuple):
    """How one back end would serve a call."""

    work: Work
    obstacle: str | None = None  # why it cannot, beyond what holds for every op on that back end
    wins: bool = True  # whether it beats the reference, until `colofast tune` has measured that
    otherwise: Work | None = None  # what serves where it does not win, if that is not the reference
    casts: bool = False  # a C++ kernel that takes any dtype, and so has its own obstacles


class Ways(NamedTuple):
    reference: Work
    backends: Mapping[str, Way] = {}  # none for an empty input, which the reference serves even under a forced one
    size: int = 0  # what decides the speed, besides the first tensor's size and width


def beyond(limit: int, value: int, what: str) -> str | None:
    """The obstacle of a size that is past a kernel's limit."""
    return f"it takes {what} up to {limit}, not {value}" if exceeds(value, limit) else None


def on_triton(reference: Work, work: Work, obstacle: str | None = None) -> Ways:
    """The ways of an op that has only a Triton kernel."""
    return Ways(reference, {"triton": Way(work, obstacle)})


def _preferred(x: Tensor) -> str:
    return "triton" if x.is_cuda else "native"


def _obstacle(backend: str, way: Way, tensors: Sequence[Tensor]) -> str | None:
    if backend == "triton":
        for x in tensors:
            if x.is_floating_point() and (obstacle := triton_obstacle(x)):
                return obstacle
    if backend == "native" and not way.casts:
        return way.obstacle or native.obstacle(*tensors)
    return way.obstacle or transform_obstacle()


class Op:
    """Turns a function from positional arguments to their `Ways` into one that does the work.

    The function raises ValueError for arguments that do not suit the op. The first is a tensor.
    """

    def __init__(self, name: str, axes: str, ways: Callable[..., Ways], trial: Trial | None) -> None:
        self.name, self.ways, self.trial, self._axes = name, ways, trial, axes.split()
        self.plans = Plans()

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._choose(arguments)[1](*arguments)
        for observer in _observers:
            observer(self.name, self, arguments)
        key = signature(arguments)
        if work := self.plans.get(key):
            return work(*arguments)
        backend, work = self._choose(arguments)
        if key and backend != _UNCHECKED:
            replays = backend != "torch" and not is_training(*_tensors(arguments))
            work = giving_no_views(work) if replays else work
            self.plans.keep(key, work, replays)
        return work(*arguments)

    def _choose(self, arguments: Sequence[Any]) -> tuple[str, Work]:
        ways, tensors, forced = self.ways(*arguments), _tensors(arguments), current_backend()
        if forced in ways.backends:
            if obstacle := _obstacle(forced, ways.backends[forced], tensors):
                raise ValueError(f"the {forced} back end cannot serve {self.name}: {obstacle}")
            return forced, ways.backends[forced].work
        x = tensors[0]
        way = None if forced == "torch" else ways.backends.get(backend := _preferred(x))
        if way is None or _obstacle(backend, way, tensors):
            return "torch", ways.reference
        wins = way.wins
        if not torch.compiler.is_compiling() and type(x) in PLAIN_TENSORS:  # others may have symbolic sizes
            mode = "train" if is_training(*tensors) else "forward"
            sizes = f"values={next_power_of_2(x.numel())} width={next_power_of_2(x.shape[-1])}"
            sizes += f" size={next_power_of_2(ways.size)}" if ways.size else ""
            wins = route(self.name, f"{str(x.dtype).removeprefix('torch.')} {mode} {sizes}", wins, x.device)
        work = way.work if wins else way.otherwise
        if work is None:
            return "torch", ways.reference
        if backend == "triton" and x.numel() and _checks_kernels():
            verdict = _verdict(self.name, probes.describe(arguments, self._axes), x.device, wins)
            if not verdict:
                return "torch" if verdict is not None else _UNCHECKED, ways.reference
        return backend, work


OPS: dict[str, Op] = {}
_observers: list[Callable[[str, Op, Sequence[Any]], object]] = []


@torch.compiler.assume_constant_result
def _checks_kernels() -> bool:
    return self_check.is_enabled()


@torch.compiler.assume_constant_result
def _verdict(name: str, described: tuple[Any, ...], device: torch.device, wins: bool) -> bool | None:
    """Whether the kernel has proved itself for such a call. None if it has yet to, and a capture prevents that."""

    def works(*arguments: Any) -> tuple[Work, Work]:
        ways, trial = OPS[name].ways(*arguments), OPS[name].trial or (lambda work, *given: work(*given))
        way = ways.backends["triton"]
        return partial(trial, way.work if wins else way.otherwise or way.work), partial(trial, ways.reference)

    return self_check.passes(name if wins else f"{name}-unfused", described, device, works)


def op(name: str, axes: str = "", *, trial: Trial | None = None) -> Callable[[Callable[..., Ways]], Op]:
    """Makes an `Op`.

    Args:
        name: Its public name.
        axes: For an op with a Triton kernel, a word for each argument, as `probes` describes.
        trial: How the check calls the kernel and the reference, where plain random arguments will not do.
    """

    def register(ways: Callable[..., Ways]) -> Op:
        OPS[name] = Op(name, axes, ways, trial)
        return OPS[name]

    return register


def _tensors(arguments: Sequence[Any]) -> list[Tensor]:
    return [x for x in arguments if isinstance(x, Tensor)]


@contextmanager
def observing(observer: Callable[[str, Op, Sequence[Any]], object]) -> Iterator[None]:
    """Calls `observer(name, function, arguments)` ahead of each call of an op. `function(*arguments)` repeats it."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
