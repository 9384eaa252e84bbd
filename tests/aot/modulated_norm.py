import itertools
from functools import partial

import torch

from colofast.kernels.modulated_norm import modulated_norm_bwd, modulated_norm_fwd
from tests.aot.harness import Case, meta


def run(width, residual_dtype, dtype, has_branch):
    x, out = meta(16, 1280, width, dtype=residual_dtype), meta(16, 1280, width, dtype=dtype)
    modulation = meta(16, width, dtype=dtype)
    branch, gate, dresidual = (out, modulation, x) if has_branch else (None, None, None)
    modulated_norm_fwd(x, modulation, modulation, branch, gate, 1e-6, dtype)
    modulated_norm_bwd(out, dresidual, x, modulation, branch, gate, 1e-6)


def run_with_code(width, has_branch, dtype):
    x, modulation = meta(16, 1280, width), meta(16, width)
    branch, gate = (x, modulation) if has_branch else (None, None)
    code, repeat = (modulation, 1280) if has_branch else (meta(1280, width), 1)
    modulated_norm_fwd(x, modulation, modulation, branch, gate, 1e-6, dtype, code, repeat)


def cases(full):
    half, autocast, single = (torch.float16,) * 2, (torch.float32, torch.bfloat16), (torch.float32,) * 2
    settings = [(1024, *half, True), (1152, *autocast, True)]
    if full:
        widths = (384, 768, 1024, 1152, 4096)
        settings = [(w, *dtypes, b) for w in widths for dtypes in (half, autocast, single) for b in (True, False)]
    yield from (Case(str(setting), partial(run, *setting)) for setting in settings)
    for width, has_branch in itertools.product((384, 1024, 1152, 4096), (True, False)) if full else [(1024, True)]:
        for dtype, oldest in (torch.float16, 80), (torch.float8_e4m3fn, 89):
            name = f"code, {width}, {has_branch}, {dtype}"
            yield Case(name, partial(run_with_code, width, has_branch, dtype), oldest=oldest)
