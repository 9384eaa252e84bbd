"""What the decoding kernels share: the choice of route, and programmatic dependent launch (PDL).

Under PDL a kernel starts while earlier ones still run. It is right as long as these hold:
- Every program calls `await_inputs`, outside any loop (the pipeliner moves loads above a wait in one: triton#11905).
- Before that call it stores nothing and loads only weights, which no decoding kernel writes.
The wait ends when the previous kernel has finished. That one waited too, so all earlier kernels have finished.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from colofast.kernels.launch import Config, next_power_of_2, precision_key
from colofast.kernels.tables import route, tuned

# Reasoned, not measured: `colofast tune --op decode` overrides both for the GPU that it runs on.
MOST_MATVEC_ROWS, MOST_FUSED_ROWS = 4, 128
LONGEST_MATVEC = 4096  # a program holds whole rows of a weight matrix in registers


class Route(IntEnum):
    MATVEC = 0  # fused, on the ordinary cores
    TENSOR_CORES = 1  # fused
    CUBLAS = 2


class Plan(NamedTuple):
    route: Route
    overlap: bool  # PDL


def size_key(rows: int, dtype: torch.dtype) -> str:
    return f"{precision_key(dtype)} rows={next_power_of_2(rows)}"


def choose_plan(x: torch.Tensor, longest: int, may_overlap: bool) -> Plan:
    """How to multiply the rows of `x` by matrices whose inner size is up to `longest`."""
    rows, device = x.shape[0], x.device
    key = size_key(rows, x.dtype)
    wide = Route.TENSOR_CORES if rows <= MOST_FUSED_ROWS and x.dtype != torch.float32 else Route.CUBLAS
    default = Route.MATVEC if rows <= MOST_MATVEC_ROWS else wide
    chosen = Route(tuned("decode_route", key, {"route": default}, device)["route"])
    # PDL, which needs sm_90, is off until the tuner has seen it agree and gain on that card.
    overlap = may_overlap and route("dependent_launch", key, False, device)
    return Plan(wide if chosen == Route.MATVEC and longest > LONGEST_MATVEC else chosen, overlap)


def overlap_options(overlap: bool) -> Config:
    return {"OVERLAP": overlap, "launch_pdl": overlap}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()  # the next kernel may start on its weights
        gdc_wait()
