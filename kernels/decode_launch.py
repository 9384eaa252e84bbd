"""What the decoding kernels share: the choice of route, and programmatic dependent launch (PDL).

Under PDL a kernel starts while earlier ones still run. It is right as long as these hold:
- Every program calls `await_inputs`, outside any loop (the pipeliner moves loads above a wait in one: triton#11905).
- Before that call it stores nothing and loads only weights, which no decoding kernel writes.
The wait ends when the previous kernel has finished. That one waited too, so all earlier kernels have finished.
"""

from enum import IntEnum

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from colofast.kernels.launch import Config, precision_key, tuned

# Reasoned, not measured: `python -m bench.tune decode_route` overrides both for the GPU that it runs on.
MOST_MATVEC_ROWS, MOST_FUSED_ROWS = 4, 128
LONGEST_MATVEC = 4096  # a program holds whole rows of a weight matrix in registers


class Route(IntEnum):
    MATVEC = 0  # fused, on the ordinary cores
    TENSOR_CORES = 1  # fused
    CUBLAS = 2


def choose_route(rows: int, longest: int, dtype: torch.dtype, device: torch.device) -> Route:
    """How to multiply `rows` vectors by matrices whose inner size is up to `longest`."""
    default = Route.TENSOR_CORES if rows <= MOST_FUSED_ROWS and dtype != torch.float32 else Route.CUBLAS
    config = {"route": int(Route.MATVEC if rows <= MOST_MATVEC_ROWS else default)}
    route = Route(tuned("decode_route", size_key(rows, dtype), config, device)["route"])
    return default if route == Route.MATVEC and longest > LONGEST_MATVEC else route


def size_key(rows: int, dtype: torch.dtype) -> str:
    return f"{precision_key(dtype)} rows={triton.next_power_of_2(rows)}"


def overlap_pays(rows: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Off until the tuner has seen it work, and gain, on this architecture. It needs sm_90 or later."""
    return bool(tuned("decode_overlap", size_key(rows, dtype), {"overlap": 0}, device)["overlap"])


def overlap_options(overlap: bool) -> Config:
    return {"OVERLAP": overlap, "launch_pdl": overlap}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()  # the next kernel may start on its weights
        gdc_wait()
