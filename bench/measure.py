"""Measuring one workload: every provider is checked against the reference, then timed."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from bench.registry import Call, Providers, Workload
from bench.timing import as_tensors, release_memory, seconds_of, time_in_graph, time_whole, wait

Row = dict[str, Any]
Judge = Callable[[Sequence[Tensor]], float]  # a call's outputs -> their error
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
MOST_INPUT_SETS = 16
# (half-precision FLOP/s, bytes/s), from a large matrix product and a large copy on that card.
CEILINGS = {"H100": (798e12, 3.0e12), "H200": (788e12, 4.3e12)}


def floor_ms(workload: Workload, device_name: str) -> float | None:
    rates = next((rates for card, rates in CEILINGS.items() if card in device_name), None)
    if rates is None or not (workload.flops or workload.bytes):
        return None
    return 1000 * max(workload.flops / rates[0], workload.bytes / rates[1])


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest ‖a - e‖ / ‖e‖ over the outputs; NaN if any is."""
    pairs = ((a.float().reshape(e.shape), e.float()) for a, e in zip(actual, expected, strict=True))
    return torch.tensor([((a - e).norm() / e.norm().clamp_min(1e-30)).item() for a, e in pairs]).max().item()


def _build(workload: Workload, device: torch.device, seed: int = 0) -> Providers:
    torch.manual_seed(seed)
    return workload.build(device)


def _judge(providers: Providers) -> Judge:
    if "judge" in providers:
        return cast(Judge, providers["judge"]())
    expected = [x.clone() for x in as_tensors(providers.get("reference", providers["eager"])()())]
    return lambda outputs: relative_error(outputs, expected)


def _timed_names(providers: Providers, only: Collection[str]) -> list[str]:
    names = [name for name in providers if name not in ("reference", "judge") and (not only or name in only)]
    return sorted(names, key=lambda name: name != "colofast")


def _run_when_memory_allows(set_up: Callable[[], Call]) -> None:
    for _ in range(3):  # other workers are warming up on the same GPU
        with contextlib.suppress(torch.OutOfMemoryError):
            set_up()()
            return
        release_memory()
        time.sleep(3)
    set_up()()


def warm(workload: Workload, device: torch.device, only: Collection[str]) -> dict[str, float]:
    """Compile what the workload needs. Returns the seconds that each provider's first call took."""
    providers, seconds = _build(workload, device), {}
    for name in (name for name in _timed_names(providers, only) if name != "eager"):
        start = time.perf_counter()
        with contextlib.suppress(Exception):  # `measure` meets the same failure, and reports it
            _run_when_memory_allows(providers[name])
            wait(device)
            seconds[name] = time.perf_counter() - start
        torch.cuda.empty_cache()
    return seconds


def _measure_provider(
    workload: Workload, set_ups: Sequence[Callable[[], Call]], judge: Judge, device: torch.device
) -> Row:
    on_gpu = device.type == "cuda"
    call = set_ups[0]()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated() if on_gpu else 0
    result = as_tensors(call())
    first_peak = torch.cuda.max_memory_allocated() - held if on_gpu else 0
    row: Row = {"error": judge(result)}
    del result
    if not row["error"] <= (workload.tolerance or TOLERANCE[workload.dtype]):
        return row | {"note": f"its output is {row['error']:.2g} from the reference"}

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    call()
    if on_gpu:  # a pipeline allocates when it captures its graphs, which is in its first call
        row["peak_mib"] = max(torch.cuda.max_memory_allocated() - held, 0 if workload.graph else first_peak) / 2**20
    if not (on_gpu and workload.graph):
        return row | time_whole(call, device)._asdict()

    row["host_us"] = 1e6 * min(seconds_of(call, device)[0] for _ in range(3))
    calls = [call, *(set_up() for set_up in set_ups[1:])]
    for other in calls[1:]:
        other()
    return row | time_in_graph(calls, device)._asdict()


def measure(workload: Workload, device: torch.device, only: Collection[str]) -> list[Row]:
    input_sets = 1
    if device.type == "cuda" and workload.graph and workload.bytes:
        cache = torch.cuda.get_device_properties(device).L2_cache_size
        input_sets = min(math.ceil(5 * cache / workload.bytes), MOST_INPUT_SETS)
    builds = [_build(workload, device, seed) for seed in range(input_sets)]
    judge = _judge(builds[0])

    rows = []
    for name in _timed_names(builds[0], only):
        if not workload.graph:
            release_memory()
        try:
            row = _measure_provider(workload, [providers[name] for providers in builds], judge, device)
        except Exception as error:
            row = {"note": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
        rows.append({"provider": name, **row})
    return rows
