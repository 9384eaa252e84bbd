"""Measure what a GPU's host does: its CPU time, the kernels that it launches, and the memory that it allocates.

It runs on the null GPU of tests/null_gpu, so it needs no card, and none of its figures is a time on a GPU. A real
driver adds a few microseconds to each launch, and a real cuDNN its workspace. Rows go to bench/results/host.csv.
"""

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from bench import results
from bench.registry import Call, Workload
from bench.timing import release_memory
from tests.null_gpu import marked, pinv_on_the_cpu
from tests.null_gpu.library import environment, obstacle

Row = dict[str, Any]
FIGURES = ("host_cpu_us", "kernels_launched", "kernels_replayed", "synchronizations", "peak_mib")
COLUMNS = (*results.KEY, "provider", *FIGURES, "device", "torch", "triton", "commit")
WARM_UP_CALLS = 4  # to compile, plan and capture
TURN_SECONDS = 0.02  # a shorter call repeats
HEADER = """\
| Case | Mode | Rival | Host CPU µs, ours | Rival's | Ratio | Launches, ours | Rival's | Peak MiB, ours | Rival's |
|---|---|---|--:|--:|--:|--:|--:|--:|--:|"""


def settle_memory() -> None:
    """So that no provider pays for cuBLAS's workspaces, or gains from gradients that autograd's thread still holds."""
    torch.nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda")).sum().backward()


def count(call: Call) -> Row:
    """The counts of a warm call. The peak is above what was held before the first, so it has a graph's memory."""
    settle_memory()
    with marked("warm-up") as warm_up:
        for _ in range(WARM_UP_CALLS):
            call()
    with marked("warm") as warm:
        call()
    return {
        "kernels_launched": warm.kernels,
        "kernels_replayed": warm.replayed_kernels,
        "synchronizations": warm.synchronizations,
        "peak_mib": round(1024 * (warm_up.peak_gib - warm_up.held_gib)),
    }


def turn(call: Call) -> float:
    """CPU seconds for one call, on all threads: the backward pass has its own."""
    calls, start, end = 0, time.process_time(), time.perf_counter() + TURN_SECONDS
    while not calls or time.perf_counter() < end:
        call()
        calls += 1
    return (time.process_time() - start) / calls


def host_microseconds(calls: Mapping[str, Call], turns: int) -> dict[str, float]:
    """Medians. The providers take turns, so that drift reaches them alike."""
    samples = [{name: turn(call) for name, call in calls.items()} for _ in range(turns)]
    return {name: round(1e6 * statistics.median(sample[name] for sample in samples), 1) for name in calls}


def measure(workload: Workload, turns: int, device: torch.device) -> list[Row]:
    """Our row, then the rival's."""
    with pinv_on_the_cpu():
        providers = workload.build(device)
        rival = "eager" if "eager" in providers else list(providers)[-1]
        calls = {name: providers[name]() for name in ("colofast", rival)}
    key = dict(zip(results.KEY, workload.key, strict=True))
    key["shape"] += " sm={}{}".format(*torch.cuda.get_device_capability())
    rows = {name: {**key, "provider": name, **count(call)} for name, call in calls.items()}
    for name, microseconds in host_microseconds(calls, turns).items():
        rows[name]["host_cpu_us"] = str(microseconds)  # a float would be saved to four digits
    return list(rows.values())


def table_line(ours: Row, rival: Row) -> str:
    times = [float(row["host_cpu_us"]) for row in (ours, rival)]
    cells = [ours["case"], ours["mode"], rival["provider"], *(f"{time:,.0f}" for time in times)]
    cells.append(f"{times[0] / times[1]:.2f}x")
    cells += [f"{row[figure]:,}" for figure in ("kernels_launched", "peak_mib") for row in (ours, rival)]
    return f"| {' | '.join(cells)} |"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench.host", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions for 'case shape dtype mode'; default: all")
    parser.add_argument("--sm", type=int, default=90, help="the null GPU's architecture")
    parser.add_argument("--turns", type=int, default=9, help="samples of each provider")
    parser.add_argument("--results", type=Path, default=results.FOLDER, help="the folder to save to")
    options = parser.parse_args(arguments)
    if not os.environ.get("COLOFAST_NULL_GPU"):
        if reason := obstacle():
            parser.error(reason)
        os.execve(sys.executable, [sys.executable, "-m", "bench.host", *arguments], environment(options.sm))

    from bench.host_cases import workloads  # it takes seconds, so only the process that measures imports it

    pattern, device = "|".join(options.patterns), torch.device("cuda")
    chosen = [workload for workload in workloads() if re.search(pattern, " ".join(workload.key))]
    if not chosen:
        parser.error(f"nothing matches; the cases are {', '.join(sorted({each.case for each in workloads()}))}")
    print(HEADER)
    for workload in chosen:
        rows = [row | results.provenance(device) for row in measure(workload, options.turns, device)]
        results.replace_in(options.results / "host.csv", COLUMNS, rows)
        print(table_line(*rows), flush=True)
        release_memory()


if __name__ == "__main__":
    main(sys.argv[1:])
