"""What a benchmark case declares.

Each module in `bench/cases` defines `workloads(scale)`. The scales are "gpu", "cpu" (sizes that a CPU finishes) and
"small" (seconds on a CPU, to exercise the harness).
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from bench import cases
from colofast.ops.fp8 import hardware_obstacle
from colofast.tuning.calls import Call, op_call

Scale = Literal["gpu", "cpu", "small"]
Modes = tuple[Literal["forward", "train"], ...]
BOTH: Modes = ("forward", "train")
Providers = Mapping[str, Callable[[], Call]]  # name -> set-up; a rival that cannot run raises in either


@dataclass(frozen=True)
class Workload:
    """One key of the results file.

    `build(device)` gives the providers, "colofast" and "eager" among them. Their calls must compute the same values:
    the first call of each is checked against the first call of "reference", or of "eager" if there is none.
    "reference" is not timed. Where right answers differ, as samples do, "judge" stands in for it: that set-up returns a
    function from a call's outputs to their error.
    """

    case: str
    shape: str
    dtype: torch.dtype
    mode: Literal["forward", "train", "sample"]
    build: Callable[[torch.device], Providers]
    flops: float = 0
    bytes: float = 0  # each input read once and each output written once
    graph: bool = True  # time the calls inside a CUDA graph; False times them whole, by the clock on the host
    headline: bool = False  # runs before the others
    tolerance: float | None = None  # of the relative error, where the dtype's own does not apply

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.case, self.shape, str(self.dtype).removeprefix("torch."), self.mode


def in_a_graph_and_not(workload: Workload, scale: Scale) -> list[Workload]:
    """A patched model's users mostly run it eagerly, where the host's time counts. A CPU has no graphs anyway."""
    eagerly = replace(workload, case=f"{workload.case}_no_graph", graph=False, headline=False)
    return [workload, eagerly] if scale == "gpu" else [workload]


def lacks_fp8() -> bool:
    """Whether this machine's GPU is too old for the fp8 cases."""
    return torch.cuda.is_available() and hardware_obstacle(torch.device("cuda")) is not None


def op_providers(
    inputs: Sequence[Tensor],
    mode: str,
    ours: Callable[..., Any],
    eager: Callable[..., Any],
    **rivals: Callable[..., Any],
) -> dict[str, Callable[[], Call]]:
    """colofast, eager, compiled and further rivals on the same inputs, with eager in fp32 as the reference."""
    is_exact = all(x.dtype == torch.float32 for x in inputs)
    return {
        **({} if is_exact else {"reference": lambda: op_call(eager, [x.float() for x in inputs], mode)}),
        "colofast": lambda: op_call(ours, inputs, mode),
        "eager": lambda: op_call(eager, inputs, mode),
        "compiled": lambda: op_call(torch.compile(eager, dynamic=False), inputs, mode),
        **{name: (lambda rival=rival: op_call(rival, inputs, mode)) for name, rival in rivals.items()},  # type: ignore[misc]
    }


def case_modules() -> list[ModuleType]:
    return [importlib.import_module(f"bench.cases.{module.name}") for module in pkgutil.iter_modules(cases.__path__)]
