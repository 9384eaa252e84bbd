"""Measure colofast beside its rivals and its floors, and save the rows to bench/results/<card>.csv."""

import argparse
import functools
import math
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bench import cpu, results
from bench.measure import Row, floor_ms, measure, warm
from bench.registry import Scale, Workload, case_modules
from bench.rivals.compiling import MAX_AUTOTUNE, with_max_autotune
from bench.workers import default_count, run_jobs


@functools.cache
def workloads_by_key(scale: Scale, max_autotune: bool = False) -> dict[tuple[str, ...], Workload]:
    found = [workload for module in case_modules() for workload in module.workloads(scale)]
    if max_autotune:
        found = [replace(own, build=functools.partial(with_max_autotune, own.build)) for own in found if own.headline]
    return {workload.key: workload for workload in sorted(found, key=lambda workload: not workload.headline)}


def _in_worker(
    stage: Callable[..., Any], chosen: tuple[Scale, bool], device: torch.device, only: list[str], key: Any
) -> Any:
    return stage(workloads_by_key(*chosen)[key], device, only)


def _summary(rows: Sequence[Row]) -> str:
    parts = [f"{row['provider']} {row['ms']:.4g}" if "ms" in row else f"{row['provider']} failed" for row in rows]
    floor = f" | floor {rows[0]['floor_ms']:.4g}" if rows[0]["floor_ms"] else ""
    reason = "".join(f"\n    {row['provider']}: {row['note']}" for row in rows if "note" in row)
    return f"{' '.join(results.key_of(rows[0]))}: {', '.join(parts)}{floor} ms{reason}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions for 'case shape dtype mode'; default: all")
    parser.add_argument(
        "--small", action="store_true", help="tiny sizes, to exercise the harness; saved to a scratch folder"
    )
    parser.add_argument("--providers", nargs="+", default=[], help="only these, such as: colofast eager")
    parser.add_argument(
        "--max-autotune",
        action="store_true",
        help="only the headline cases, with that mode of torch.compile as a rival",
    )
    parser.add_argument("--resume", action="store_true", help="skip what has a result for the present kernels")
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds; headline cases go first")
    parser.add_argument("--workers", type=int, help="processes that compile side by side, for a GPU")
    cpu.add_options(parser)
    parser.add_argument("--results", type=Path, help="the folder to save to")
    parser.add_argument("--list", action="store_true", help="name the workloads and stop")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    cpu.apply_options(options, "bench", arguments)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    scale: Scale = "small" if options.small else "gpu" if device.type == "cuda" else "cpu"
    if scale == "cpu" and not options.list and (reason := cpu.unfairness()):
        parser.error(f"these rows cannot be saved: {reason}")
    # Toy sizes, or a run without its rivals, must not replace the real rows.
    partial_run = options.small or options.providers
    folder = options.results or (Path(tempfile.mkdtemp(prefix="colofast-bench-")) if partial_run else results.FOLDER)
    path = folder / f"{results.card(device)}.csv"

    chosen = scale, options.max_autotune
    workloads = workloads_by_key(*chosen)
    keys = [key for key in workloads if any(re.search(pattern, " ".join(key)) for pattern in options.patterns or [""])]
    if not keys:
        parser.error(f"nothing matches; the cases are {', '.join(sorted({key[0] for key in workloads}))}")
    if options.resume:
        done = results.current_keys(path, MAX_AUTOTUNE if options.max_autotune else "colofast")
        keys = [key for key in keys if key not in done]
    if options.list:
        print("\n".join(map(" ".join, keys)))
        return 0

    timing = functools.partial(measure, once=options.small)
    stages = [functools.partial(_in_worker, stage, chosen, device, options.providers) for stage in (warm, timing)]
    common = results.provenance(device) | {"sources": results.sources_digest()}
    measured = failed = 0
    start = time.monotonic()
    # Autotuning times its candidates as it compiles, so it needs the device to itself.
    count = options.workers or (1 if options.max_autotune else default_count(device))
    # A CPU has no idle cores to compile on, so there a provider's first call does it.
    warming = stages[0] if device.type == "cuda" else None
    for key, warmups, rows in run_jobs(keys, warming, stages[1], device, count, options.budget):
        if isinstance(rows, Exception) or not rows:
            print(f"{' '.join(key)}: {rows or 'none of these providers'}", flush=True)
            failed += bool(rows)
            continue
        for row in rows:
            row |= dict(zip(results.KEY, key, strict=True)) | common
            row["floor_ms"] = floor_ms(workloads[key], common["device"])
            if isinstance(warmups, dict):
                row["warmup_s"] = warmups.get(row["provider"])
        results.replace_rows(path, rows)
        print(f"[{time.monotonic() - start:4.0f} s] {_summary(rows)}", flush=True)
        measured += 1
        failed += any(row["provider"] == "colofast" and "ms" not in row for row in rows)
    print(f"{measured} of {len(keys)} workloads saved to {path}; {failed} failed")
    return int(failed > 0)
