import re
from functools import partial

import torch

from colofast.kernels.decode_attention import decode_attention
from colofast.kernels.decode_cache import cache_qkv
from colofast.kernels.decode_launch import Plan, Route
from colofast.kernels.decode_linear import layer_fwd, logits_fwd
from colofast.kernels.launch import describe
from tests.aot.harness import Case, meta

SIZES = {"tiny": (128, 512), "B": (768, 2048), "L": (1024, 2816), "XL": (1280, 3584)}  # width, hidden


def run(preset, rows, route, dtype, overlap=False):
    (width, hidden), empty = SIZES[preset], partial(meta, dtype=dtype)
    x, norm, cache = empty(rows, width), empty(width), empty(2, rows, width // 64, 1024, 64)
    rope, position = meta(1025, 32, 2, dtype=torch.float32), meta(dtype=torch.long)
    if route == Route.CUBLAS:
        decode_attention(cache_qkv(empty(rows, 3 * width), rope, cache, position), cache, position)
        return
    plan = Plan(route, overlap and describe(x.device).architecture not in ("sm_80", "sm_89"))
    attention, up = [empty(3 * width, width), empty(width, width)], empty(hidden, width)
    layer_fwd(plan, x, [norm, *attention, norm, up, up, empty(width, hidden)], rope, cache, position, 1e-5)
    logits_fwd(plan, x, norm, empty(16384, width), 1e-5)


def early_accesses(kernel):
    """Under programmatic dependent launch, only weights may be touched before the wait. They alone are evict_first."""
    if not kernel.metadata.launch_pdl:
        return
    before, *after = kernel.asm["ptx"].split("griddepcontrol.wait")
    if len(after) != 1 or re.search(r"\bbra\b", before):
        yield "does not wait exactly once on every path"
    for line in before.splitlines():
        if re.search(r"\b(ld|st|atom|red)\S*\.global|cp\.async", line) and not re.search(r"\bld\S*evict_first", line):
            yield f"runs `{line.strip()}` before it waits"
    if "ld.global.nc" in after[-1]:  # which the assembler is free to move above the wait
        yield "has a non-coherent load"


def other_faults(kernel):
    yield from early_accesses(kernel)
    # One vector load would satisfy the harness, while the weights came a number at a time: 32 loads or more.
    # A 4 x 4 tile of the residual may come that way.
    if len(narrow := re.findall(r"ld\.global(?!\S*\.v[248])\S*\.[bu]16", kernel.asm["ptx"])) > 16:
        yield f"has {len(narrow)} two-byte loads"


def cases(full):
    bf16 = torch.bfloat16
    settings = [("B", 1, Route.MATVEC, bf16, True), ("B", 64, Route.TENSOR_CORES, bf16, True)]
    if full:
        routes = [(1, Route.MATVEC), (2, Route.MATVEC), (4, Route.MATVEC), (256, Route.CUBLAS)]
        routes += [(8, Route.TENSOR_CORES), (64, Route.TENSOR_CORES)]
        settings += [(preset, *route, bf16) for preset in ("B", "XL") for route in routes]
        settings += [("tiny", 2, Route.MATVEC, bf16), ("L", 2, Route.MATVEC, torch.float16)]
        settings += [("B", 4, Route.MATVEC, torch.float32), ("B", 64, Route.CUBLAS, torch.float32)]
    for preset, rows, route, *rest in settings:
        tensor_cores = ("linear",) if route == Route.TENSOR_CORES else False
        name = f"{preset} rows={rows} {route.name} {rest}"
        yield Case(name, partial(run, preset, rows, route, *rest), tensor_cores, other_faults=other_faults)
