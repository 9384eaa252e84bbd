"""How long the benchmarks keep measuring."""

import gc
import itertools
import random
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from colofast.tuning.calls import Call
from colofast.tuning.timing import Timing, quantiles, seconds_of, time_replays, turn

SAMPLE_SECONDS = 0.5  # spent on a call that is timed whole, within the counts below
FEWEST_SAMPLES, MOST_SAMPLES = 5, 25

# On a CPU, providers take turns, and a turn gives one sample.
FEWEST_TURNS = {10.0: 1, 3.0: 2, 1.0: 3, 0.2: 5, 0.03: 9, 0.0: 21}  # from this many seconds in the slowest call
PRECISION = 0.007  # of a median; a ratio of two is then known to 1%
PATIENCE_SECONDS = 3.0  # of turns in all, after which a looser median is accepted


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def time_whole(call: Call, device: torch.device) -> Timing:
    samples: list[float] = []
    while len(samples) < FEWEST_SAMPLES or (len(samples) < MOST_SAMPLES and sum(samples) < SAMPLE_SECONDS):
        samples.append(seconds_of(call, device)[1])
    return quantiles([1000 * seconds for seconds in samples])


def time_in_graph(calls: Sequence[Call], device: torch.device) -> Timing:
    """GPU time of one call, without the host's. `calls` do the same work on different memory, so that L2 is cold."""
    if seconds_of(calls[0], device)[1] > 2e-3:
        return time_replays(calls, device, rounds=1, replays=FEWEST_SAMPLES)
    return time_replays(calls, device, rounds=max(8 // len(calls), 1), replays=15)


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
            samples[name].append(turn(calls[name]))
        if once:
            break
        slowest = max(map(min, samples.values()))
        if turns >= next(count for seconds, count in FEWEST_TURNS.items() if slowest >= seconds) and (
            time.perf_counter() - start > PATIENCE_SECONDS or all(map(_is_precise, samples.values()))
        ):
            break
    return {name: quantiles([1000 * seconds for seconds in own]) for name, own in samples.items()}
