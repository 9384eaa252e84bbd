"""The four kernels of EndoGen's training step."""

from functools import partial

import torch

from colofast.kernels.linear_cross_entropy import cross_entropy_
from colofast.kernels.rms_norm import rms_norm_bwd, rms_norm_fwd
from colofast.kernels.rope import rope_bwd, rope_fwd
from colofast.kernels.swiglu_mlp import swiglu_bwd, swiglu_fwd
from tests.aot.harness import Case, meta

ROWS = 8192


def norm(width, stream_dtype, dtype, has_branch, rate):
    x, out = meta(ROWS, width, dtype=stream_dtype), meta(ROWS, width, dtype=dtype)
    weight, seed = meta(width, dtype=stream_dtype), meta(1, dtype=torch.int64) if rate else None
    rms_norm_fwd(x, weight, out if has_branch else None, seed, rate, 1e-5, dtype)
    rms_norm_bwd(out, x if has_branch else None, x, weight, seed, rate, 1e-5, dtype if has_branch else None)


def rope(heads, dtype):
    table = meta(1024, 32, 2, dtype=torch.float32)
    rope_bwd(*rope_fwd(meta(8, 1024, 3, heads, 64, dtype=dtype), table), table)


def swiglu(hidden, dtype):
    products = meta(ROWS, 2 * hidden, dtype=dtype)
    swiglu_bwd(products, swiglu_fwd(products))


def loss(vocab, dtype, gradient):
    cross_entropy_(meta(ROWS, vocab, dtype=dtype), meta(ROWS, dtype=torch.int64), gradient)


def cases(full):
    bf16, fp32 = torch.bfloat16, torch.float32
    calls = [(norm, 768, fp32, bf16, True, 0.1), (rope, 12, bf16), (swiglu, 2048, bf16), (loss, 16384, bf16, True)]
    if full:
        dtypes, kinds = [(fp32, bf16), (bf16, bf16), (fp32, fp32)], [(True, 0.1), (True, 0.0), (False, 0.0)]
        calls = [(norm, width, *pair, *kind) for width in (768, 1280, 4096) for pair in dtypes for kind in kinds]
        for dtype in bf16, fp32:
            calls += [(rope, heads, dtype) for heads in (2, 12, 20, 64)] + [(swiglu, 2816, dtype)]
            calls += [(loss, vocab, dtype, gradient) for vocab in (512, 16384) for gradient in (True, False)]
    return [Case(f"{run.__name__} {setting}", partial(run, *setting)) for run, *setting in calls]
