"""Measuring one workload: every provider is checked against the reference, then timed."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._inductor import config as inductor_config

from bench.registry import Providers, Workload
from bench.timing import release_memory, time_in_graph, time_in_turns, time_whole
from colofast.tuning.calls import TOLERANCE, Call, as_tensors, relative_error
from colofast.tuning.timing import seconds_of, wait

Row = dict[str, Any]
Judge = Callable[[Sequence[Tensor]], float]  # a call's outputs -> their error
MOST_INPUT_SETS = 16
# On a CPU, providers are timed together unless eager's call takes this long. Then drift matters less than memory does.
LONG_CALL_SECONDS = 3.0
OWN_THREADS = ("nnpack",)  # its threads spin after a call, and would slow whichever provider came next
# (half-precision FLOP/s, bytes/s), from a large matrix product and a large copy on that card.
CEILINGS = {"H100": (798e12, 3.0e12), "H200": (788e12, 4.3e12)}


def floor_ms(workload: Workload, device_name: str) -> float | None:
    rates = next((rates for card, rates in CEILINGS.items() if card in device_name), None)
    if rates is None or not (workload.flops or workload.bytes):
        return None
    return 1000 * max(workload.flops / rates[0], workload.bytes / rates[1])


def _build(workload: Workload, device: torch.device, seed: int = 0) -> Providers:
    torch.manual_seed(seed)
    return workload.build(device)


@contextlib.contextmanager
def compiler_settings(workload: Workload, device: torch.device) -> Iterator[None]:
    """On a CPU, `torch.compile` freezes the weights for inference: it folds and packs a copy of them, once.

    Dynamo reads the setting as it traces the first call, so the `options` of `torch.compile` come too late.
    """
    with inductor_config.patch(freezing=device.type == "cpu" and workload.mode != "train"):
        yield


def _judge_against(result: Any) -> Judge:
    expected = [x.clone() for x in as_tensors(result)]
    return lambda outputs: relative_error(outputs, expected)


def _judge(providers: Providers) -> Judge:
    if "judge" in providers:
        return cast(Judge, providers["judge"]())
    return _judge_against(providers.get("reference", providers["eager"])()())


def _verdict(workload: Workload, error: float) -> Row:
    """A row with a note gets no time."""
    is_right = error <= (workload.tolerance or TOLERANCE[workload.dtype])
    return {"error": error} | ({} if is_right else {"note": f"its output is {error:.2g} from the reference"})


def _failure(error: Exception) -> Row:
    return {"note": f"{type(error).__name__}: {error}".splitlines()[0][:200]}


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
    """Compile what a GPU workload needs. Returns the seconds that each provider's first call took."""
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
    call = set_ups[0]()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    result = as_tensors(call())
    first_peak = torch.cuda.max_memory_allocated() - held
    row = _verdict(workload, judge(result))
    del result
    if "note" in row:
        return row

    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    call()
    # A pipeline allocates when it captures its graphs, which is in its first call.
    row["peak_mib"] = max(torch.cuda.max_memory_allocated() - held, 0 if workload.graph else first_peak) / 2**20
    if not workload.graph:
        return row | time_whole(call, device)._asdict()

    row["host_us"] = 1e6 * min(seconds_of(call, device)[0] for _ in range(3))
    calls = [call, *(set_up() for set_up in set_ups[1:])]
    for other in calls[1:]:
        other()
    return row | time_in_graph(calls, device)._asdict()


def _measure_on_gpu(workload: Workload, device: torch.device, only: Collection[str]) -> list[Row]:
    input_sets = 1
    if workload.graph and workload.bytes:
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
            row = _failure(error)
        rows.append({"provider": name, **row})
    return rows


def _measure_on_cpu(workload: Workload, device: torch.device, only: Collection[str], once: bool) -> list[Row]:
    """Each provider is set up once. Its first call compiles it and is checked, and eager's serves as the reference."""
    providers = _build(workload, device)
    rows: dict[str, Row] = {name: {"provider": name} for name in _timed_names(providers, only)}
    eager_is_reference = "eager" in rows and not providers.keys() & {"reference", "judge"}
    judge = None if eager_is_reference or not rows else _judge(providers)

    def checked(name: str) -> dict[str, Call]:
        nonlocal judge
        try:
            call = providers[name]()
            start = time.perf_counter()
            result = call()
            rows[name]["warmup_s"] = time.perf_counter() - start
            judge = judge or _judge_against(result)
            rows[name] |= _verdict(workload, judge(as_tensors(result)))
        except Exception as error:
            if judge is None:  # without a reference, nothing can be checked
                raise
            rows[name] |= _failure(error)
        return {} if "note" in rows[name] else {name: call}

    def record(calls: dict[str, Call]) -> None:
        for name, timing in time_in_turns(calls, once).items():
            rows[name] |= timing._asdict()

    together: dict[str, Call] = {}
    for name in sorted((name for name in rows if name not in OWN_THREADS), key=lambda name: name != "eager"):
        together |= checked(name)
        if rows.get("eager", {}).get("warmup_s", 0) >= LONG_CALL_SECONDS:
            record(together)
            together.clear()
            release_memory()
    record(together)
    for name in rows.keys() & OWN_THREADS:
        record(checked(name))
    return list(rows.values())


def measure(workload: Workload, device: torch.device, only: Collection[str], once: bool = False) -> list[Row]:
    """With `once`, a CPU takes a single sample, for a rehearsal."""
    if device.type == "cuda":
        return _measure_on_gpu(workload, device, only)
    try:
        with compiler_settings(workload, device):
            return _measure_on_cpu(workload, device, only, once)
    finally:
        torch.compiler.reset()  # or a later call of the same function would try this workload's guards too
