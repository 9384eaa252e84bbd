"""The four ops of EndoGen's training step, forward and backward, at GPT-B's sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Providers, Scale, Workload, op_providers
from bench.rivals import liger
from bench.rivals.endogen_decoder import rotate
from colofast import ops
from colofast.models.endogen.transformer import rope_table
from colofast.ops.linear_cross_entropy import linear_cross_entropy_ref
from colofast.ops.swiglu_mlp import swiglu_mlp_ref
from colofast.specs.endogen import HEAD_DIM
from colofast.tuning.inputs import with_weights


class Size(NamedTuple):
    clips: int
    grid_size: int
    width: int
    hidden: int
    vocab: int

    @property
    def rows(self) -> int:
        return self.clips * self.grid_size**2


SIZES: dict[Scale, Size] = {
    "gpu": Size(16, 32, 768, 2048, 16384),
    "cpu": Size(1, 16, 768, 2048, 16384),
    "small": Size(2, 2, 64, 32, 50),
}
# The shapes of the inputs, our op, the same in plain PyTorch, and the same with Liger's kernel.
Subject = tuple[list[tuple[int, ...]], Callable[..., Any], Callable[..., Any], Callable[..., Any]]


def rms_norm(size: Size, device: torch.device) -> Subject:
    def eager(x: Tensor, weight: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        x = x + branch
        return x, F.rms_norm(x, weight.shape, weight, 1e-5)

    return [(size.rows, size.width), (size.width,), (size.rows, size.width)], ops.rms_norm, eager, liger.rms_norm


def rope(size: Size, device: torch.device) -> Subject:
    table = rope_table(size.grid_size, HEAD_DIM)[1:].to(device)

    def eager(qkv: Tensor) -> tuple[Tensor, ...]:
        q, k, v = qkv.unbind(2)
        return rotate(q, table[:, None]), rotate(k, table[:, None]), v

    shape = size.clips, len(table), 3, size.width // HEAD_DIM, HEAD_DIM
    return [shape], partial(ops.rope, table=table), eager, partial(liger.rope, table=table)


def swiglu_mlp(size: Size, device: torch.device) -> Subject:
    inner = size.hidden, size.width
    return [(size.rows, size.width), inner, inner, inner[::-1]], ops.swiglu_mlp, swiglu_mlp_ref, liger.swiglu_mlp


def linear_cross_entropy(size: Size, device: torch.device) -> Subject:
    targets = torch.randint(size.vocab, (size.rows,), device=device)
    ways = ops.linear_cross_entropy, linear_cross_entropy_ref, liger.linear_cross_entropy
    ours, eager, with_liger = (partial(way, targets=targets) for way in ways)
    return [(size.rows, size.width), (size.vocab, size.width)], ours, eager, with_liger


def build(op: Callable[..., Subject], size: Size, dtype: torch.dtype, device: torch.device) -> Providers:
    shapes, ours, eager, with_liger = op(size, device)
    return op_providers(with_weights(shapes, dtype, device), "train", ours, eager, **liger.as_rival(with_liger, device))


def workloads(scale: Scale) -> Iterator[Workload]:
    size, dtype = SIZES[scale], torch.bfloat16 if scale == "gpu" else torch.float32
    values = size.rows * size.width
    for op, extra, flops, tensors in [
        (rms_norm, "", 0, 9),  # forward reads two and writes two; backward reads three and writes two
        (rope, "", 0, 12),
        (swiglu_mlp, f" hidden={size.hidden}", 18 * values * size.hidden, 0),
        (linear_cross_entropy, f" vocab={size.vocab}", 6 * values * size.vocab, 0),
    ]:
        yield Workload(
            op.__name__,
            f"rows={size.rows} width={size.width}{extra}",
            dtype,
            "train",
            partial(build, op, size, dtype),
            flops=flops,
            bytes=tensors * values * dtype.itemsize,
        )
