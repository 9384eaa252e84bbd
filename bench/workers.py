"""Compile on many cores, then time on a quiet machine.

Jobs run in rounds. First the workers warm up jobs side by side; then each job is measured alone, by the worker that
holds its compiled code. Where there is nothing to warm up, one worker takes the jobs in turn. A job that
crashes or hangs costs only its worker.
"""

import gc
import multiprocessing
import os
import resource
import sys
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from bench.timing import release_memory

WARM_SHARE = 0.5  # of the time left, after which a round starts no more jobs
STRAGGLER_SHARE = 0.75  # and after which it gives up on those still compiling
LONGEST_JOB_SECONDS = 900
LONGEST_ROUND_SECONDS = 1200  # so that a run with no budget saves results as it goes
MOST_WORKERS = 14  # they share one GPU's memory
# Frozen weights outlive their compiled code, so on a CPU a worker that has held this much is replaced.
MOST_HELD_BYTES = 6 * 2**30


def default_count(device: torch.device) -> int:
    return min(max((os.cpu_count() or 2) - 2, 1), MOST_WORKERS) if device.type == "cuda" else 1


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _serve(connection: Connection, device: torch.device) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    warnings.simplefilter("ignore")  # SDPA explains at length each back end that declines
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    gc.freeze()  # keeps the collections between jobs short
    while True:
        function, job = connection.recv()
        try:
            result = function(job)
        except Exception:
            result = RuntimeError(traceback.format_exc(limit=-3))
        torch.rand(1, device=device).item()  # raises after a GPU fault or a broken capture, and the worker is replaced
        release_memory()
        connection.send((result, _peak_bytes()))


class _Worker:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.device))
        self.process.start()
        theirs.close()

    def _replace(self) -> None:
        self.process.kill()
        self._start()

    def result(self, until: float) -> Any:
        """What the job returned, or a RuntimeError that says how it failed."""
        try:
            if self.connection.poll(min(max(until - time.monotonic(), 0), LONGEST_JOB_SECONDS)):
                result, peak = self.connection.recv()
                if self.device.type == "cpu" and peak > MOST_HELD_BYTES:
                    self._replace()
                return result
            failure = "ran out of time"
        except (EOFError, ConnectionError):
            failure = "crashed its worker"
        self._replace()
        return RuntimeError(failure)


def _warm_round(
    pending: deque[Any], workers: list[_Worker], warm: Callable[[Any], Any], deadline: float
) -> list[tuple[Any, _Worker, Any]]:
    start = time.monotonic()
    span = min(deadline - start, LONGEST_ROUND_SECONDS)
    last_start, give_up = (start + share * span for share in (WARM_SHARE, STRAGGLER_SHARE))
    order = {job: index for index, job in enumerate(pending)}
    busy: dict[_Worker, Any] = {}
    warmed: list[tuple[Any, _Worker, Any]] = []
    while True:
        for worker in workers:
            if worker not in busy and pending and time.monotonic() < last_start:
                busy[worker] = pending.popleft()
                worker.connection.send((warm, busy[worker]))
        if not busy:
            return sorted(warmed, key=lambda entry: order[entry[0]])
        ready = wait([worker.connection for worker in busy], give_up - time.monotonic())
        for worker in [worker for worker in busy if worker.connection in ready or not ready]:
            job, result = busy.pop(worker), worker.result(time.monotonic())
            if ready:
                warmed.append((job, worker, result))
            else:
                print(f"{job}: still compiling when its time ran out", flush=True)


def run_jobs(
    jobs: Iterable[Any],
    warm: Callable[[Any], Any] | None,
    measure: Callable[[Any], Any],
    device: torch.device,
    count: int,
    seconds: float,
) -> Iterator[tuple[Any, Any, Any]]:
    """Yields (job, what `warm` gave, what `measure` gave), in order, for the jobs that fit in `seconds`."""
    pending, deadline = deque(jobs), time.monotonic() + seconds
    workers = [_Worker(device) for _ in range(min(count if warm else 1, len(pending)))]
    try:
        while pending and time.monotonic() < deadline - 1:
            ready = _warm_round(pending, workers, warm, deadline) if warm else [(pending.popleft(), workers[0], None)]
            for job, worker, warmed in ready:
                if time.monotonic() < deadline:
                    worker.connection.send((measure, job))
                    yield job, warmed, worker.result(deadline)
    finally:
        for worker in workers:
            worker.process.kill()
