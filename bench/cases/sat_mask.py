"""`sat_mask` on GPT-B's token embeddings."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from bench.registry import BOTH, Providers, Scale, Workload, op_providers
from colofast import ops
from colofast.tuning.inputs import SAT_P_MAX, SAT_SEGMENT, sat_inputs

Shape = tuple[int, int, int]  # B, L, C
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
    segments = x.unflatten(1, (-1, SAT_SEGMENT))  # (B, segments, SAT_SEGMENT, C)
    scores = segments.detach().var(2, keepdim=True).float()
    if rule == "paper":
        scores = scores.mean(3, keepdim=True)
        largest, draws = scores.amax(1, keepdim=True), torch.rand((*segments.shape[:3], 1), device=x.device)
    else:
        largest, draws = scores.amax((0, 3), keepdim=True), torch.rand(segments.shape[1:], device=x.device)
    return (segments * (draws > SAT_P_MAX * (1 - scores / largest))).flatten(1, 2)


def ours(x: Tensor, rule: str) -> Tensor:
    return ops.sat_mask(x, segment=SAT_SEGMENT, p_max=SAT_P_MAX, rule=rule)


def build(shape: Shape, rule: str, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    return op_providers(
        sat_inputs(shape, rule, dtype, device), mode, partial(ours, rule=rule), partial(eager, rule=rule)
    )


def workloads(scale: Scale) -> Iterator[Workload]:
    dtype = torch.bfloat16 if scale == "gpu" else torch.float32
    for shape, rule, mode in SETTINGS[scale]:
        name = "B={} L={} C={} rule={}".format(*shape, rule)
        passes = 5 if mode == "train" else 3  # forward reads twice and writes once; backward reads and writes once
        size = math.prod(shape) * dtype.itemsize
        yield Workload("sat_mask", name, dtype, mode, partial(build, shape, rule, dtype, mode), bytes=passes * size)
