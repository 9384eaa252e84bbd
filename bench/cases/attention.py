"""The two attention ops on packed QKV, as a model's projection leaves it, beside an add followed by each library."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import colofast
from bench.registry import Providers, Scale, Workload, op_providers
from colofast import ops
from colofast.ops.attention_libraries import LIBRARIES, import_obstacle
from colofast.tuning.inputs import attention_inputs

SDPA_BACKENDS = {
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Shape(NamedTuple):
    lead: tuple[int, ...]  # (B, F, P) across frames, or (B, N) across tokens
    dim: int = 64
    heads: int = 16
    embed: bool = True
    single: bool = False  # fp32 on a GPU too

    def __str__(self) -> str:
        lead = ("B={} F={} P={}" if len(self.lead) == 3 else "B={} N={}").format(*self.lead)
        return f"{lead} heads={self.heads} dim={self.dim}" + (" embed" if self.embed else "")


SHAPES: dict[Scale, list[Shape]] = {
    "gpu": [
        Shape((1, 16, 1280), embed=False),
        *(
            Shape(lead)
            for lead in [(1, 16, 1280), (1, 16, 64), (32, 16, 64), (1, 8, 5120), (2, 32, 320), (1, 64, 1280)]
        ),
        Shape((1, 16, 1280), 72),
        Shape((3, 25, 300), 40, 8),  # not tuned for
        Shape((1, 16, 1280), single=True),
        *(Shape(lead) for lead in [(256, 64), (64, 256), (16, 1280), (4, 4096)]),
        *(Shape(lead, 72) for lead in [(64, 256), (16, 1280)]),
        Shape((80, 196), 64, 12),  # not tuned for
        Shape((40, 400), 64, 12, embed=False),
    ],
    "cpu": [
        *(Shape((1, 4, 4), 16, 2), Shape((2, 16, 256), 32, 4), Shape((1, 16, 64)), Shape((1, 16, 1280))),
        *(Shape((1, 8), 16, 2), Shape((16, 64)), Shape((2, 1280))),
    ],
    "small": [Shape((2, 4, 3), 16, 2), Shape((2, 8), 16, 2)],
}


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def plain(qkv: Tensor, embed: Tensor | None = None, lam: Any = None, attention: Callable[..., Tensor] = sdpa) -> Tensor:
    q, k, v = qkv.unbind(-3)
    if embed is not None:
        v = torch.addcmul(v, lam, embed)
    if q.ndim == 4:
        return attention(q, k, v)
    # These are views at batch 1, and the result is left in the library's layout.
    out = attention(*(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)))
    return out.unflatten(0, (len(q), -1)).transpose(1, 2)


def with_sdpa_backend(backend: SDPBackend, *inputs: Any) -> Tensor:
    with sdpa_kernel(backend):
        return plain(*inputs)


def ours(qkv: Tensor, *rest: Tensor) -> Tensor:
    return (ops.timestream_attention_packed if qkv.ndim == 6 else ops.value_embed_attention_packed)(qkv, *rest)


def ours_in_triton(*inputs: Tensor) -> Tensor:
    with colofast.backend("triton"):
        return ours(*inputs)


def build(shape: Shape, dtype: torch.dtype, mode: str, device: torch.device) -> Providers:
    others: dict[str, Callable[..., Tensor]] = {}
    if device.type == "cuda" and not shape.single:
        others = {name: partial(with_sdpa_backend, backend) for name, backend in SDPA_BACKENDS.items()}
        others |= {name: partial(plain, attention=run) for name, run in LIBRARIES.items() if not import_obstacle(name)}
        if shape.lead[1] > 256:  # shows what `auto` passes over
            others["colofast-triton"] = ours_in_triton
    inputs = attention_inputs((*shape.lead, shape.heads, shape.dim), shape.embed, dtype, device)
    return op_providers(inputs, mode, ours, plain, **others)


def workloads(scale: Scale) -> Iterator[Workload]:
    for shape in SHAPES[scale]:
        dtype = torch.float16 if scale == "gpu" and not shape.single else torch.float32
        case = "timestream_attention" if len(shape.lead) == 3 else "value_embed_attention"
        elements = math.prod(shape.lead) * shape.heads * shape.dim
        flops = 4 * elements * shape.lead[1]
        # Forward reads q, k, v and embed and writes the output; backward reads those and dout, and writes 3 or 4.
        for mode, work, tensors in ("forward", 1, 4 + shape.embed), ("train", 3.5, 11 + 3 * shape.embed):
            yield Workload(
                case,
                str(shape),
                dtype,
                mode,  # type: ignore[arg-type]
                partial(build, shape, dtype, mode),
                flops=work * flops,
                bytes=tensors * elements * dtype.itemsize,
            )
