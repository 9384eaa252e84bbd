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


def cases(full):
    half, autocast, single = (torch.float16,) * 2, (torch.float32, torch.bfloat16), (torch.float32,) * 2
    settings = [(1024, *half, True), (1152, *autocast, True)]
    if full:
        widths = (384, 768, 1024, 1152, 4096)
        settings = [(w, *dtypes, b) for w in widths for dtypes in (half, autocast, single) for b in (True, False)]
    return [Case(str(setting), partial(run, *setting)) for setting in settings]
