"""Clocks, for the tuner and the benchmarks."""

import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from colofast.sampling.graphs import capturing
from colofast.tuning.calls import Call

TURN_SECONDS = 0.01  # on a CPU, a shorter call repeats, and the sample is the median


class Timing(NamedTuple):
    ms: float
    p20: float
    p80: float


def quantiles(milliseconds: Sequence[float]) -> Timing:
    return Timing(*map(float, np.quantile(milliseconds, [0.5, 0.2, 0.8])))


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_of(call: Call, device: torch.device) -> tuple[float, float]:
    """Until the call returns, and until its work is done."""
    wait(device)
    start = time.perf_counter()
    call()
    returned = time.perf_counter()
    wait(device)
    return returned - start, time.perf_counter() - start


def turn(call: Call) -> float:
    """One sample on a CPU, in seconds."""
    seconds: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or not seconds:
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def capture(call: Call) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The graph of a call that has been warmed up on the current stream, and its result."""
    with capturing(torch.cuda.current_stream()) as graph:
        result = call()
    return graph, result


def time_replays(calls: Sequence[Call], device: torch.device, rounds: int, replays: int) -> Timing:
    """GPU time of one warm call, without the host's, from a graph that makes each of `calls` `rounds` times."""

    def in_turn() -> None:
        for _ in range(rounds):
            results = [call() for call in calls]  # held together, so that outputs rotate too
            del results

    graph = capture(in_turn)[0]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    wait(device)
    return quantiles([a.elapsed_time(b) / (rounds * len(calls)) for a, b in itertools.pairwise(events)])
