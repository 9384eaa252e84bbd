"""Clocks and memory."""

import gc
import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.registry import Call
from colofast.sampling.graphs import capturing

SAMPLE_SECONDS = 0.5  # spent on a call that is timed whole, within the counts below
FEWEST_SAMPLES, MOST_SAMPLES = 5, 25


class Timing(NamedTuple):
    ms: float
    p20: float
    p80: float


def _quantiles(milliseconds: Sequence[float]) -> Timing:
    return Timing(*map(float, np.quantile(milliseconds, [0.5, 0.2, 0.8])))


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def as_tensors(result: Any) -> list[Tensor]:
    return [torch.as_tensor(x).detach() for x in (result if isinstance(result, list | tuple) else [result])]


def seconds_of(call: Call, device: torch.device) -> tuple[float, float]:
    """Until the call returns, and until its work is done."""
    wait(device)
    start = time.perf_counter()
    call()
    returned = time.perf_counter()
    wait(device)
    return returned - start, time.perf_counter() - start


def time_whole(call: Call, device: torch.device) -> Timing:
    samples: list[float] = []
    while len(samples) < FEWEST_SAMPLES or (len(samples) < MOST_SAMPLES and sum(samples) < SAMPLE_SECONDS):
        samples.append(seconds_of(call, device)[1])
    return _quantiles([1000 * seconds for seconds in samples])


def capture(call: Call) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The graph of a call that has been warmed up on the current stream, and its result."""
    with capturing(torch.cuda.current_stream()) as graph:
        result = call()
    return graph, result


def time_in_graph(calls: Sequence[Call], device: torch.device, replays: int = 15) -> Timing:
    """GPU time of one call, without the host's. `calls` do the same work on different memory, so that L2 is cold."""
    slow = seconds_of(calls[0], device)[1] > 2e-3
    rounds = 1 if slow else max(8 // len(calls), 1)

    def in_turn() -> None:
        for _ in range(rounds):
            results = [call() for call in calls]  # held together, so that outputs rotate too
            del results

    graph = capture(in_turn)[0]
    events = [torch.cuda.Event(enable_timing=True) for _ in range((FEWEST_SAMPLES if slow else replays) + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    wait(device)
    return _quantiles([a.elapsed_time(b) / (rounds * len(calls)) for a, b in itertools.pairwise(events)])
