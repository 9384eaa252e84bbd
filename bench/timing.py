"""Clocks and memory."""

import gc
import itertools
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.registry import Call
from colofast.sampling.graphs import capturing

SAMPLE_SECONDS = 0.5  # spent on a call that is timed whole, within the counts below
FEWEST_SAMPLES, MOST_SAMPLES = 5, 25

# On a CPU, providers take turns, and a turn gives one sample.
TURN_SECONDS = 0.01  # a shorter call repeats, and the sample is the median
FEWEST_TURNS = {10.0: 1, 3.0: 2, 1.0: 3, 0.2: 5, 0.03: 9, 0.0: 21}  # from this many seconds in the slowest call
PRECISION = 0.007  # of a median; a ratio of two is then known to 1%
PATIENCE_SECONDS = 3.0  # of turns in all, after which a looser median is accepted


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


def _turn(call: Call) -> float:
    seconds: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or not seconds:
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _is_precise(samples: Sequence[float]) -> bool:
    """Under normal noise, the standard error of a median is 0.93 of the interquartile range, over √n."""
    low, median, high = np.quantile(samples, [0.25, 0.5, 0.75])
    return 0.93 * (high - low) / len(samples) ** 0.5 <= PRECISION * median


def time_in_turns(calls: Mapping[str, Call], once: bool = False) -> dict[str, Timing]:
    """Warm calls on a CPU, in an order that changes, so that drift and the allocator's state reach all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order, shuffle, start = list(calls), random.Random(0).shuffle, time.perf_counter()
    for turns in itertools.count(1) if calls else ():
        shuffle(order)
        for name in order:
            samples[name].append(_turn(calls[name]))
        if once:
            break
        slowest = max(map(min, samples.values()))
        if turns >= next(count for seconds, count in FEWEST_TURNS.items() if slowest >= seconds) and (
            time.perf_counter() - start > PATIENCE_SECONDS or all(map(_is_precise, samples.values()))
        ):
            break
    return {name: _quantiles([1000 * seconds for seconds in own]) for name, own in samples.items()}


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
