"""`sat_mask` on GPT-B's token embeddings."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from bench.registry import BOTH, Call, Providers, Scale, Sweep, Workload, grid, op_call, op_providers
from colofast import ops

Shape = tuple[int, int, int]  # B, L, C
SEGMENT = 8
P_MAX = 1.0  # see make_input
SETTINGS: dict[Scale, list[tuple[Shape, str, Literal["forward", "train"]]]] = {  # shape, rule, mode
    "gpu": [
        ((4, 1024, 768), "paper", "forward"),
        ((64, 1024, 768), "paper", "forward"),
        ((64, 4096, 768), "paper", "forward"),
        ((64, 1024, 768), "paper", "train"),
        ((16, 4096, 768), "released", "forward"),
        ((64, 1024, 768), "released", "train"),
    ],
    "cpu": [
        *((shape, "paper", mode) for shape in ((1, 32, 16), (16, 1024, 768)) for mode in BOTH),
        *(((4, 1024, 768), rule, "train") for rule in ("paper", "released")),
    ],
    "small": [((2, 32, 16), "paper", "forward"), ((2, 32, 16), "released", "train")],
}


def eager(x: Tensor, rule: str) -> Tensor:
    segments = x.unflatten(1, (-1, SEGMENT))  # (B, segments, SEGMENT, C)
    scores = segments.detach().var(2, keepdim=True).float()
    if rule == "paper":
        scores = scores.mean(3, keepdim=True)
        largest, draws = scores.amax(1, keepdim=True), torch.rand((*segments.shape[:3], 1), device=x.device)
    else:
        largest, draws = scores.amax((0, 3), keepdim=True), torch.rand(segments.shape[1:], device=x.device)
    return (segments * (draws > P_MAX * (1 - scores / largest))).flatten(1, 2)


def make_input(shape: Shape, rule: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Providers draw different numbers, so to be comparable each rate must be 0 or 1, which takes the same work.

    15% of the scores are zero, a usual share to drop, and the rest are equal.
    """
    clips, length, channels = shape
    levels = torch.randint(-64, 64, (clips, length // SEGMENT, 1, channels), device=device)
    varies = torch.rand((*levels.shape[:3], 1 if rule == "paper" else channels), device=device) > 0.15
    wave = torch.arange(SEGMENT, device=device)[:, None] % 2
    return (levels.to(dtype) + (varies * wave).to(dtype)).flatten(1, 2)


def ours(x: Tensor, rule: str) -> Tensor:
    return ops.sat_mask(x, segment=SEGMENT, p_max=P_MAX, rule=rule)


def build(shape: Shape, rule: str, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    x = make_input(shape, rule, dtype, device)
    return op_providers([x], mode, partial(ours, rule=rule), partial(eager, rule=rule))


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.bfloat16 if scale == "gpu" else torch.float32
    for shape, rule, mode in SETTINGS[scale]:
        name = "B={} L={} C={} rule={}".format(*shape, rule)
        passes = 5 if mode == "train" else 3  # forward reads twice and writes once; backward reads and writes once
        size = math.prod(shape) * dtype.itemsize
        yield Workload("sat_mask", name, dtype, mode, partial(build, shape, rule, dtype, mode), bytes=passes * size)


def tuning_call(rule: str, device: torch.device) -> Call:
    return op_call(partial(ours, rule=rule), [make_input((64, 1024, 768), rule, torch.bfloat16, device)], "forward")


def sweeps() -> Iterator[Sweep]:
    tiles = [*grid(tile=[2048], num_warps=[1, 2, 4]), {"tile": 1024, "num_warps": 1}, {"tile": 8192, "num_warps": 4}]
    yield Sweep("sat_scores", partial(tuning_call, "paper"), tiles)
    yield Sweep("sat_paper", partial(tuning_call, "paper"), tiles)
    candidates = grid(tile=[2048], num_warps=[1, 2, 4], STAGES=[1, 3], clips=[4, 16])  # clips changes only the grid
    yield Sweep("sat_released", partial(tuning_call, "released"), candidates)
