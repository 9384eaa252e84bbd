"""The four ops of EndoGen's training step, forward and backward, at GPT-B's sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.registry import Call, Providers, Scale, Sweep, Workload, grid, op_call, op_providers
from bench.rivals.endogen_decoder import rotate
from colofast import ops
from colofast.models.endogen.transformer import rope_table
from colofast.ops.linear_cross_entropy import linear_cross_entropy_ref
from colofast.ops.swiglu_mlp import swiglu_mlp_ref
from colofast.specs.endogen import HEAD_DIM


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
# The shapes of the inputs, our op, and the same in plain PyTorch.
Subject = tuple[list[tuple[int, ...]], Callable[..., Any], Callable[..., Any]]


def rms_norm(size: Size, device: torch.device) -> Subject:
    def eager(x: Tensor, weight: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        x = x + branch
        return x, F.rms_norm(x, weight.shape, weight, 1e-5)

    return [(size.rows, size.width), (size.width,), (size.rows, size.width)], ops.rms_norm, eager


def rope(size: Size, device: torch.device) -> Subject:
    table = rope_table(size.grid_size, HEAD_DIM)[1:].to(device)

    def eager(qkv: Tensor) -> tuple[Tensor, ...]:
        q, k, v = qkv.unbind(2)
        return rotate(q, table[:, None]), rotate(k, table[:, None]), v

    return [(size.clips, len(table), 3, size.width // HEAD_DIM, HEAD_DIM)], partial(ops.rope, table=table), eager


def swiglu_mlp(size: Size, device: torch.device) -> Subject:
    inner = size.hidden, size.width
    return [(size.rows, size.width), inner, inner, inner[::-1]], ops.swiglu_mlp, swiglu_mlp_ref


def linear_cross_entropy(size: Size, device: torch.device) -> Subject:
    targets = torch.randint(size.vocab, (size.rows,), device=device)
    ours, eager = (partial(op, targets=targets) for op in (ops.linear_cross_entropy, linear_cross_entropy_ref))
    return [(size.rows, size.width), (size.vocab, size.width)], ours, eager


def prepare(op: Callable[..., Subject], size: Size, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    (first, *rest), ours, eager = op(size, device)
    others = [torch.randn(shape, device=device) * shape[-1] ** -0.5 for shape in rest]
    return [x.to(dtype) for x in (torch.randn(first, device=device), *others)], ours, eager


def build(op: Callable[..., Subject], size: Size, dtype: torch.dtype, device: torch.device) -> Providers:
    inputs, ours, eager = prepare(op, size, dtype, device)
    return op_providers(inputs, "train", ours, eager)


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


def tuning_call(op: Callable[..., Subject], device: torch.device) -> Call:
    inputs, ours, _ = prepare(op, SIZES["gpu"], torch.bfloat16, device)
    if op is rms_norm:  # as in training: an fp32 stream, and dropout
        inputs[:2], ours = [x.float() for x in inputs[:2]], partial(ours, dropout=0.1)
    return op_call(torch.autocast(device.type, torch.bfloat16, cache_enabled=False)(ours), inputs, "train")


def sweeps() -> Iterator[Sweep]:
    norm, mlp = partial(tuning_call, rms_norm), partial(tuning_call, swiglu_mlp)
    yield Sweep("rms_norm_fwd", norm, grid(num_warps=[2, 4, 8]))
    yield Sweep("rms_norm_bwd", norm, grid(num_warps=[4, 8], STAGES=[1, 3], programs_per_sm=[4, 8]))
    yield Sweep("rope", partial(tuning_call, rope), grid(num_warps=[1, 2, 4]))
    for kernel in "swiglu_fwd", "swiglu_bwd":
        yield Sweep(kernel, mlp, grid(BLOCK=[1024, 2048], num_warps=[4, 8]))
    yield Sweep("cross_entropy", partial(tuning_call, linear_cross_entropy), grid(num_warps=[8, 16, 32]))
