"""Time each kernel's candidates on this GPU, and write the best to kernels/configs/<architecture>.json."""

import argparse
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton

from bench.measure import relative_error
from bench.registry import Sweep, case_modules
from bench.timing import as_tensors, time_in_graph
from bench.workers import default_count, run_jobs
from colofast.files import staged
from colofast.kernels import launch, tables

DEVICE = torch.device("cuda")
NOISE = 0.01  # a candidate must beat the present configuration by this share
TOLERANCE = 2e-2
SAMPLED_VALUES = 4099
Job = tuple[int, int]  # sweep, candidate; candidate -1 is the present configuration


class Trial(NamedTuple):
    config: launch.Config | None  # None: the present one
    keys: list[str]
    ms: float
    spills: int
    sample: list[np.ndarray]  # of the outputs


@functools.cache
def _sweeps() -> list[Sweep]:
    return [sweep for module in case_modules() for sweep in getattr(module, "sweeps", list)()]


@contextmanager
def _trying(kernel: str, config: launch.Config | None) -> Iterator[tuple[list[str], list[Any]]]:
    """Serve `config` for every key of `kernel`. Yields the keys asked for and the compiled kernels launched."""
    keys: list[str] = []
    compiled: list[Any] = []
    table, real_run = tables.config_table(launch.describe(DEVICE).architecture), triton.JITFunction.run

    class Entries:
        def get(self, key: str, default: launch.Config) -> launch.Config:
            keys.append(key)
            return table.get(kernel, {}).get(key, default) if config is None else config

    def run(*args: Any, **kwargs: Any) -> Any:
        compiled.append(real_run(*args, **kwargs))
        return compiled[-1]

    entries = table | {kernel: Entries()}
    with (
        mock.patch.object(tables, "config_table", lambda _: entries),
        mock.patch.object(triton.JITFunction, "run", run),
    ):
        yield keys, compiled


def _try(timed: bool, job: Job) -> Trial:
    sweep = _sweeps()[job[0]]
    config = None if job[1] < 0 else sweep.candidates[job[1]]
    torch.manual_seed(0)
    with _trying(sweep.kernel, config) as (keys, compiled):
        call = sweep.build(DEVICE)
        outputs = [x.flatten() for x in as_tensors(call())]
        sample = [x[:: len(x) // SAMPLED_VALUES | 1].float().cpu().numpy() for x in outputs]
        spills = sum(kernel.n_spills for kernel in compiled)
        ms = time_in_graph([call], DEVICE, replays=5).ms if timed else math.nan
    return Trial(config, sorted(set(keys)), ms, spills, sample)


def ranked(present: Trial, trials: Sequence[Trial]) -> list[Trial]:
    """Fastest first, of those that give the present results and spill no more registers."""
    expected = as_tensors(present.sample)
    sound = [
        t for t in trials if t.spills <= present.spills and relative_error(as_tensors(t.sample), expected) < TOLERANCE
    ]
    return sorted(sound, key=lambda trial: trial.ms * (1 if trial.config is None else 1 + NOISE))


def _record(path: Path, kernel: str, trials: Sequence[Trial], expected: int) -> None:
    present = next((trial for trial in trials if trial.config is None), None)
    order = ranked(present, trials) if present else []
    if present is None or not order:
        print(f"{kernel}: the present configuration failed", flush=True)
        return
    shown = "; ".join(f"{trial.ms:.4f} {json.dumps(trial.config)}" for trial in order[:3])
    print(f"{kernel} {present.keys}: {present.ms:.4f} ms now; {len(order)} of {expected} usable: {shown}", flush=True)
    if order[0].config is not None:
        table = json.loads(path.read_text()) if path.exists() else {}
        table.setdefault(kernel, {}).update(dict.fromkeys(order[0].keys, order[0].config))
        # One line for each configuration.
        text = re.sub(
            r"\{[^{}]*\}", lambda m: json.dumps(json.loads(m[0])), json.dumps(table, indent=2, sort_keys=True)
        )
        with staged(path, overwrite=True) as scratch:
            scratch.write_text(text + "\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.tune", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for kernel names")
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")
    path = tables.CONFIG_FOLDER / f"{launch.describe(DEVICE).architecture}.json"
    chosen = {index: sweep for index, sweep in enumerate(_sweeps()) if re.search(options.pattern, sweep.kernel)}
    jobs = [(index, candidate) for index, sweep in chosen.items() for candidate in range(-1, len(sweep.candidates))]

    warm, measure = functools.partial(_try, False), functools.partial(_try, True)
    outcomes = run_jobs(jobs, warm, measure, DEVICE, default_count(DEVICE), options.budget)
    for index, group in itertools.groupby(outcomes, lambda outcome: outcome[0][0]):
        trials = [trial for _, _, trial in group]
        if failures := [trial for trial in trials if not isinstance(trial, Trial)]:
            print(f"{chosen[index].kernel}: {len(failures)} failed, first with {str(failures[0])[-300:]}")
        _record(path, chosen[index].kernel, [t for t in trials if t not in failures], len(chosen[index].candidates) + 1)


if __name__ == "__main__":
    main()
