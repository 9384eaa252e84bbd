"""Running one case under other settings than the tables': what it looks up, whether it is right, and its time."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from colofast.kernels import tables
from colofast.kernels.tables import Lookup, Settings
from colofast.ops.backend import backend
from colofast.ops.dispatch import forget_plans
from colofast.tuning import timing
from colofast.tuning.calls import FP8_TOLERANCE, TOLERANCE, Call, Case, Cast, as_tensors, relative_error

WORST_VALUE = 5  # tolerances, as a share of the largest value: a norm alone would hide one wrong row among thousands


@contextmanager
def _under(settings: Settings) -> Iterator[list[Lookup]]:
    forget_plans()
    try:
        with tables.trying(settings) as lookups:
            yield lookups
    finally:
        forget_plans()


@contextmanager
def _fresh_memory_is_nan() -> Iterator[None]:
    """Otherwise a kernel that skips some outputs could find the last candidate's right ones still there."""
    before = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*deterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=only_warned)


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    has_fp8 = any(x.dtype == torch.float8_e4m3fn for x in expected)
    tolerance = max(TOLERANCE[dtype], FP8_TOLERANCE * has_fp8)
    pairs = ((a.float(), e.float()) for a, e in zip(actual, expected, strict=True))
    return relative_error(actual, expected) <= tolerance and all(
        (a - e).abs().max() <= WORST_VALUE * tolerance * e.abs().max() for a, e in pairs
    )


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in TOLERANCE else x


def _built(case: Case, cast: Cast) -> Call:
    torch.manual_seed(0)
    return case.build(cast)


def expected_of(case: Case, settings: Settings) -> list[Tensor]:
    """The reference's result in fp32: in half precision it can be further off than the kernel that it judges.

    `settings` are for the routes outside the ops, which no back end governs.
    """
    with backend("torch"), _under(settings):
        return as_tensors(_built(case, _widened)())


class Trial:
    """A case with its inputs made."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self._call, self._dtype, self._device = _built(case, lambda x: x), case.dtype, device

    def survey(self, settings: Settings) -> tuple[list[Lookup], float]:
        """The look-ups of a call, in order, and roughly its seconds."""
        with _under(settings):
            self._call()  # a first use compiles the kernel, and checks it at other sizes
        with _under(settings) as lookups:
            return lookups, timing.seconds_of(self._call, self._device)[1]

    def is_right(self, settings: Settings, expected: Sequence[Tensor]) -> bool:
        with _under(settings), _fresh_memory_is_nan():
            actual = as_tensors(self._call())
        return _agree(actual, expected, self._dtype)

    def ms(self, settings: Settings) -> float:
        """One sample. On a GPU it is taken inside a graph, without the host's time."""
        with _under(settings):
            if self._device.type == "cuda":
                self._call()
                return timing.time_replays([self._call], self._device, rounds=4, replays=5).ms
            return 1000 * timing.turn(self._call)

    def reference_ms(self, settings: Settings) -> float:
        with backend("torch"):
            return self.ms(settings)
